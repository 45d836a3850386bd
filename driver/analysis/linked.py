"""A C library, linked into a small program and called through pipes: here, or for another CPU under qemu."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tosakit.analysis.toolchains import TOOLCHAINS, tool
from tosakit.compiler.backend.c import archive, sources
from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.cpu import target_for
from tosakit.compiler.cpu.targets.systems import system_of
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import RunError, UnsupportedError, UsageError
from tosakit.runtime.base.files import open_file
from tosakit.runtime.memory import byte_count

_INIT = -1


def archive_at(path: str | os.PathLike[str]) -> Path | None:
    """The library that `path` is, or that is alone in that folder. None for another kind of file."""
    if os.path.isdir(path):
        found = sorted(Path(path).glob("lib*.a"))
        if len(found) != 1:
            raise UsageError(f"{os.fspath(path)} holds {len(found)} libraries; name one lib*.a, or a .vmfb")
        return found[0]
    with open_file(path) as file:
        return Path(path) if file.read(len(archive.MAGIC)) == archive.MAGIC else None


class PipedProgram:
    """One signature of a library, in a program that speaks the protocol of the template `runner`.

    `build` makes that program in a folder, and returns the command that starts it.
    """

    def __init__(self, interface: Interface, signature: str | None, build: Callable[[Path], list[str]]) -> None:
        by_name = sizes.by_name(interface.signatures)
        if signature is not None and signature not in by_name:
            raise UsageError(f"the library has no signature {signature!r}; it has {list(by_name)}")
        self._interface, self.stateful = interface, interface.stateful
        self._sizes = by_name[interface.signatures[0].name if signature is None else signature]
        self.inputs, self.outputs = self._sizes[0].inputs, self._sizes[0].outputs
        folder = tempfile.TemporaryDirectory(prefix="tosakit-")
        self._child = subprocess.Popen(build(Path(folder.name)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _end, self._child, folder)
        self.reset()

    def __call__(self, *arrays: Array) -> list[Array]:
        return sizes.in_pieces(self._sizes, arrays, self._call)

    def _call(self, arrays: Sequence[Array]) -> list[Array]:
        fit = sizes.pick(self._sizes, tuple(array.shape for array in arrays))
        return fit.cut(self._invoke(fit.signature, fit.padded(arrays)))

    def reset(self) -> None:
        self._request(_INIT, [])

    def _invoke(self, signature: Signature, arrays: Sequence[Array]) -> list[Array]:
        self._request(self._interface.signatures.index(signature), arrays)
        return [np.frombuffer(self._read(byte_count(y)), y.dtype).reshape(y.shape) for y in signature.plain.outputs]

    def _request(self, number: int, arrays: Sequence[Array]) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # the answer's absence says more
            self._child.stdin.write(b"".join(array.tobytes() for array in (np.int32(number), *arrays)))
            self._child.stdin.flush()
        [status] = np.frombuffer(self._read(4), np.int32)
        if status == codes.LACKS_FEATURE:
            raise UnsupportedError(f"the library needs a CPU with {', '.join(self._interface.features)}")
        if status:
            failures = dict(enumerate(self._interface.failures, codes.FIRST_FAILURE))
            failures[codes.NEEDS_RESET] = "an earlier call failed, so the state is lost; call reset()"
            raise RunError(failures.get(status, f"the library returned {status}"))

    def _read(self, size: int) -> bytes:
        assert self._child.stdout
        if len(data := self._child.stdout.read(size)) < size:
            raise RunError(f"the program around the library ended with status {self._child.wait()}")
        return data


class LinkedLibrary(PipedProgram):
    def __init__(self, path: Path, signature: str | None) -> None:
        with open_file(path) as file:
            interface = Interface.read(file.read(), str(path))
        is_foreign = interface.architecture != host.architecture()
        is_for_linux = interface.target == "host" or system_of(target_for(interface.target)) == "linux"
        if not is_for_linux or (is_foreign and interface.architecture not in TOOLCHAINS):
            raise UnsupportedError(f"{path} is for {interface.target}; run its self-test on such a machine")
        if is_foreign:
            toolchain = TOOLCHAINS[interface.architecture]
            compiler, prefix = toolchain.compiler(), toolchain.emulator(interface.features)
        else:
            compiler, prefix = tool("cc", "gcc"), []
        super().__init__(interface, signature, lambda folder: [*prefix, str(_link(path, interface, folder, compiler))])


def _link(path: Path, interface: Interface, folder: Path, compiler: str) -> Path:
    for name, template in ((f"{interface.name}.h", "header"), ("runner.c", "runner")):
        (folder / name).write_bytes(sources.render(template, interface).encode())
    command = [compiler, "runner.c", str(path.absolute()), "-lm", "-lpthread", "-o", "runner"]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RunError(f"cannot link {path}: {done.stderr.strip()[:300]}")
    return folder / "runner"


def _end(child: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    child.kill()
    child.communicate()
    folder.cleanup()
