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
from tosakit.building.compile import Recipe
from tosakit.compiler.backend.c import archive, sources
from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.boards import BOARDS, gcc_flags
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.c.library import compile_library
from tosakit.compiler.cpu import target_for
from tosakit.compiler.cpu.targets.systems import system_of
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.models.sources import Source
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import host, progress
from tosakit.runtime.base.errors import RunError, UnsupportedError, UsageError
from tosakit.runtime.base.files import open_file
from tosakit.runtime.memory import byte_count

_INIT, _COUNT = -1, -2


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
        command, self._log = build(Path(folder.name)), Path(folder.name, "log")
        with open(self._log, "wb") as log:
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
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

    def _send(self, number: int, arrays: Sequence[Array]) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # the answer's absence says more
            self._child.stdin.write(b"".join(array.tobytes() for array in (np.int32(number), *arrays)))
            self._child.stdin.flush()

    def _request(self, number: int, arrays: Sequence[Array]) -> None:
        self._send(number, arrays)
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
            status, said = self._child.wait(), self._log.read_text(errors="replace").splitlines()
            cause = "".join(f": {line[:300]}" for line in said[-1:] if "warning:" not in line)
            raise RunError(f"the program around the library ended with status {status}{cause}")
        return data


class LinkedLibrary(PipedProgram):
    def __init__(self, path: Path, signature: str | None) -> None:
        with open_file(path) as file:
            self.interface = interface = Interface.read(file.read(), str(path))
        if interface.callbacks:
            raise UnsupportedError(f"{path} calls functions of yours; link its self-test with them, and run that")
        compiler, emulator = _tools_for(interface, path)
        super().__init__(
            interface, signature, lambda folder: [*emulator, str(_link(path, interface, folder, compiler))]
        )

    def instructions(self) -> int:
        """Of the last call, on an emulated board."""
        self._send(_COUNT, [])
        return int.from_bytes(self._read(8), "little")


def build_library(source: Source, recipe: Recipe) -> LinkedLibrary:
    if recipe.callbacks:
        raise UsageError(f"a library for {recipe.options.target} cannot call Python's callbacks; leave out the target")
    module = recipe.optimize(source.load())
    with progress.step("Compiling kernels"):
        library = compile_library(module, "model", recipe.options, recipe.dump)
    with tempfile.TemporaryDirectory(prefix="tosakit-") as folder:
        with open(path := Path(folder, "libmodel.a"), "wb") as file:
            library.write(file)
        return LinkedLibrary(path, None)


def _tools_for(interface: Interface, path: Path) -> tuple[list[str], list[str]]:
    """The start of the command that links a program, and of the one that runs it."""
    if board := BOARDS.get(interface.target):
        gcc = tool("arm-none-eabi-gcc", "gcc-arm-none-eabi libnewlib-arm-none-eabi")
        startup = ["-nostartfiles", "--specs=rdimon.specs", "-T", "board.ld", "startup.c"]
        return [gcc, *gcc_flags(interface), *startup], [tool("qemu-system-arm", "qemu-system-arm"), *board.qemu_flags]
    is_foreign = interface.architecture != host.architecture()
    is_for_linux = interface.target == "host" or system_of(target_for(interface.target)) == "linux"
    if not is_for_linux or (is_foreign and interface.architecture not in TOOLCHAINS):
        raise UnsupportedError(f"{path} is for {interface.target}; run its self-test on such a machine")
    if is_foreign:
        toolchain = TOOLCHAINS[interface.architecture]
        return [toolchain.compiler()], toolchain.emulator(interface.features)
    return [tool("cc", "gcc")], []


def _link(path: Path, interface: Interface, folder: Path, compiler: list[str]) -> Path:
    is_bare = interface.target in BOARDS
    templates = {f"{interface.name}.h": "header", "runner.c": "runner"}
    templates |= {name: f"emulator/{name}" for name in ("board.ld", "startup.c") if is_bare}
    for name, template in templates.items():
        (folder / name).write_bytes(sources.render(template, interface).encode())
    command = [*compiler, "runner.c", str(path.absolute()), "-lm", *["-lpthread"] * (not is_bare), "-o", "runner"]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RunError(f"cannot link {path}: {done.stderr.strip()[-400:]}")
    return folder / "runner"


def _end(child: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    child.kill()
    child.communicate()
    folder.cleanup()
