"""Compiling LLVM IR in other processes, on every core, while this one goes on writing more."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

from tosakit.compiler.cpu.codegen.target import Target
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import CompileError

_WORKER = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 8
_CAUSE_LENGTH = 300


class Assembler(contextlib.AbstractContextManager["Assembler"]):
    """LLVM's crashes and its memory are not ours. Leaving the context ends the workers."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._threads = ThreadPoolExecutor(min(host.thread_count(None), _MOST_WORKERS), "tosakit LLVM")
        self._workers: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        self._objects: list[Future[bytes]] = []

    def add(self, text: str, *, for_any_cpu: bool = False, as_text: bool = False) -> None:
        """With `as_text` its object is a listing, in assembly language."""
        target = self._target
        features = (*target.assumed_features, *(() if for_any_cpu else target.checked_features))  # the last wins
        flags = ",".join(name if name.startswith("-") else f"+{name}" for name in features)
        relocation = "pic" if target.is_position_independent else "static"
        request = text, target.triple, target.baseline_cpu, flags, target.abi, relocation, as_text, *target.llvm_options
        self._objects.append(self._threads.submit(self._ask, request))

    def objects(self) -> list[bytes]:
        """Waits for one for each text, in order."""
        return [each.result() for each in self._objects]

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker, _log in list(self._workers.values()):
            worker.kill()
        self._threads.shutdown()
        for worker, log in self._workers.values():
            with contextlib.suppress(BrokenPipeError), worker, log:
                worker.kill()

    def _ask(self, request: tuple[object, ...]) -> bytes:
        if threading.get_ident() not in self._workers:
            self._workers[threading.get_ident()] = _start_worker()
        worker, log = self._workers[threading.get_ident()]
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            return bytes(pickle.load(worker.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            status = worker.wait()
            log.seek(0)
            cause = " ".join(log.read().decode(errors="replace").split())[-_CAUSE_LENGTH:]
            raise CompileError(f"LLVM failed on our kernels (status {status}): {cause}; try --backend iree") from None


def _start_worker() -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    """It finds llvmlite where this process did, and not the script's neighbours, such as code.py."""
    log = tempfile.TemporaryFile()  # noqa: SIM115
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-S", str(_WORKER)]
    return subprocess.Popen(command, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log), log
