"""Running iree-compile in a child, so that its crashes and its memory are not ours."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from tosakit.compiler.backend.iree import placeholder
from tosakit.compiler.cpu.codegen.constants import ConstantPool
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.llvm.native import Assembler
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core.attributes import unescape
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.manifest import Manifest
from tosakit.runtime.base.errors import CompileError, FileError

_INPUT, _OUTPUT, _LOG = "input.mlirbc", "output.vmfb", "log.txt"
_LINKER = "link.py"
# IREE works while our kernels are compiled, so its linker waits for the end of its input.
_LINK = """import glob, subprocess, sys
sys.stdin.read()
sys.exit(subprocess.call([{linker!a}, *sys.argv[1:], *sorted(glob.glob("*.kernels.o"))]))
"""
_REPRODUCE = """import os, subprocess, sys
folder = os.path.dirname(os.path.abspath(__file__))
sys.exit(subprocess.call({command!a}, cwd=folder, env=os.environ | {settings!a}, stdin=subprocess.DEVNULL))
"""
_CAUSE_LENGTH = 300
_ORIGIN = re.compile(r'"((?:[^"\\]|\\.)*)"\("([^"#]*)#(\d+)"')

_keeps_failures = ContextVar("keeps failures", default=True)


class Job:
    """One run of the compiler, whose input and output are files, so that weights are never piped or doubled."""

    def __init__(self, folder: Path, resources: ExitStack) -> None:
        self._folder, self._resources = folder, resources
        self._assembler: Assembler | None = None
        self._flags: Sequence[str] = ()
        self._manifest: Manifest | None = None
        self._weights: tuple[ConstantPool, Module] | None = None

    def linking_for(self, target: Target) -> Assembler:
        """What this compiles is linked into the module's executable."""
        self._assembler = assembler = self._resources.enter_context(Assembler(target))
        return assembler

    def write(
        self,
        module: Module,
        flags: Sequence[str],
        manifest: Manifest | None = None,
        weights: ConstantPool | None = None,
    ) -> None:
        self._flags, self._manifest = flags, manifest
        self._weights = (weights, module) if weights else None  # in whose memory they lie
        with open(self._folder / _INPUT, "wb") as file:
            module.mlir.operation.write_bytecode(file)

    def run(self) -> Path:
        """Compile what was written, and return the output's path."""
        command = [find_tool("iree-compile"), _INPUT, "-o", _OUTPUT, *self._flags]
        settings = os.environ | _settings()
        (self._folder / _LINKER).write_text(_LINK.format(linker=find_tool("iree-lld")))
        with open(self._folder / _LOG, "wb") as log:
            child = subprocess.Popen(
                command, cwd=self._folder, env=settings, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
            assert child.stdin
            try:
                with child.stdin:
                    for number, code in enumerate(self._assembler.objects() if self._assembler else ()):
                        (self._folder / f"{number:05}.kernels.o").write_bytes(code)
                status = child.wait()
            finally:
                child.kill()
                child.wait()
        if _signal_of(status) == "SIGINT":  # Ctrl-C reached the child first
            raise KeyboardInterrupt
        if status != 0:
            raise self._failure(status, command)
        with open(self._folder / _OUTPUT, "r+b") as file:
            if self._weights:
                placeholder.fill_in(file, self._weights[0])
                self._weights = None
            if self._manifest:
                self._manifest.append_to(file)
        return self._folder / _OUTPUT

    def _failure(self, status: int, command: Sequence[str]) -> Exception:
        with open(self._folder / _LOG, errors="replace") as file:
            log = file.read(1 << 20)
        if _signal_of(status) == "SIGXFSZ" or "No space left on device" in log or "File too large" in log:
            return _no_room(self._folder, "the disk is full")
        if not _keeps_failures.get():
            return CompileError(_explain(log, status))
        kept = Path(tempfile.mkdtemp(prefix="tosakit-failure-"))
        for path in [
            self._folder / _INPUT,
            self._folder / _LINKER,
            self._folder / _LOG,
            *self._folder.glob("*.kernels.o"),
        ]:
            shutil.move(path, kept / path.name)
        (kept / "reproduce.py").write_text(_REPRODUCE.format(command=list(command), settings=_settings()))
        again = _command_line([sys.executable, str(kept / "reproduce.py")])
        return CompileError(f"{_explain(log, status)}\nTo see it again, run: {again}")


@contextmanager
def job() -> Iterator[Job]:
    try:
        with (
            tempfile.TemporaryDirectory(prefix="tosakit-", ignore_cleanup_errors=True) as folder,
            ExitStack() as resources,
        ):
            yield Job(Path(folder).absolute(), resources)
    except OSError as error:
        raise _no_room(Path(tempfile.tempdir or "."), error.strerror or str(error)) from error


@contextmanager
def trials() -> Iterator[None]:
    """Within this, a compilation that fails leaves no folder to reproduce it from, since nobody would be told."""
    token = _keeps_failures.set(False)
    try:
        yield
    finally:
        _keeps_failures.reset(token)


def iree_compile(module: Module, flags: Sequence[str]) -> bytes:
    with job() as compilation:
        compilation.write(module, flags)
        return compilation.run().read_bytes()


def _settings() -> dict[str, str]:
    """IREE runs its linker through the system's shell and quotes nothing, so it gets no path that may hold a space."""
    linker = _command_line([sys.executable, "-I", "-S", _LINKER])
    temporary = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), ".")
    return temporary | {"IREE_LLVM_EMBEDDED_LINKER_PATH": linker, "LLVM_DISABLE_SYMBOLIZATION": "1"}


def _command_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _signal_of(status: int) -> str:
    """The name of the signal that ended a child. Windows has none that do."""
    return signal.Signals(-status).name if status < 0 else ""


def _no_room(folder: Path, cause: str) -> FileError:
    return FileError(f"cannot compile in {folder}: {cause}; free some space, or set TMPDIR to another folder")


def _explain(log: str, status: int) -> str:
    """The layer and the first error of a log that may run to thousands of lines."""
    if _signal_of(status) == "SIGKILL":
        return "IREE's compiler was killed, most likely for want of memory"
    where, marker, rest = log.partition("error: ")
    if not marker:
        assertion = re.search(r"(Assertion `.*' failed|LLVM ERROR: .*)", log)
        how = _signal_of(status) or f"exit status {status}"
        cause = assertion[1] if assertion else log.strip().partition("\n")[0] if status > 0 else ""
        return f"IREE's compiler crashed ({how})" + (cause and f": {cause[:_CAUSE_LENGTH]}")
    cause = re.sub(r"^loc\(.*?\): ", "", rest.partition("\n")[0])
    found = _ORIGIN.search(where.rpartition("\n")[2] + rest)
    subject = Origin(_unescape(found[1]), _unescape(found[2]), int(found[3])) if found else "the module"
    return f"IREE cannot compile {subject}: {cause[:_CAUSE_LENGTH]}"


def _unescape(literal: str) -> str:
    return unescape(literal.encode()).decode(errors="replace")
