"""From a TOSA module to a .wasm: the C library's own objects, linked by IREE's linker."""

from __future__ import annotations

import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from tosakit.compiler.backend import planning
from tosakit.compiler.backend.c.interface import Interface, check_name
from tosakit.compiler.backend.c.objects import Objects, compile_objects
from tosakit.compiler.backend.js import relaxed
from tosakit.compiler.backend.js.description import Description
from tosakit.compiler.backend.js.rewriting import rewritten
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.targets import wasm
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import CompileError, FileError, UnsupportedError, UsageError
from tosakit.runtime.base.terminal import size

[_TARGET] = wasm.RECORDS
_MOST_MEMORY_BYTES = 2 << 30  # kernels' indices are signed
_STACK_BYTES = 256 << 10
_CAUSE_LENGTH = 300


@dataclass(frozen=True)
class Wasm:
    """`pieces` make up the file. `memory_bytes` is what an instance touches."""

    interface: Interface
    pieces: list[bytes]
    memory_bytes: int


def for_wasm(name: str, options: BuildOptions) -> BuildOptions:
    """The options that a .wasm is built with, once they are checked."""
    check_name(name)
    if options.target not in ("host", _TARGET.name) or not options.uses_our_kernels or options.tune_seconds:
        raise UsageError(
            "WebAssembly has tosakit's own kernels for every CPU; leave out --target, --backend and --tune"
        )
    if options.threads not in (None, 1):
        raise UsageError("WebAssembly runs on one thread; leave out --threads, and load an instance in each worker")
    return replace(options, target=_TARGET.name, threads=1)


def compile_wasm(module: Module, name: str, options: BuildOptions, dump: planning.Dump | None = None) -> Wasm:
    if any(signature.padding for signature in module.signatures):
        raise UnsupportedError(
            "an earlier tosakit padded this module with zeros; load its source model again with pad="
        )
    objects = compile_objects(module, name, for_wasm(name, options), dump)
    description = Description(objects.interface)
    memory_bytes = sum(len(each.contents) for each in (*objects.code, objects.room)) + description.size
    if wasm.FIRST_ADDRESS + _STACK_BYTES + memory_bytes >= _MOST_MEMORY_BYTES:
        raise UnsupportedError(
            f"WebAssembly allows {size(_MOST_MEMORY_BYTES)} of memory, and the model takes {size(memory_bytes)}; "
            "quantize it, or compile it for smaller inputs"
        )
    return Wasm(objects.interface, rewritten(_link(objects), description.sections()), memory_bytes)


def _link(objects: Objects) -> bytes:
    names = [f"code{number}.o" for number in range(len(objects.code))]
    command = [find_tool("iree-lld"), "-flavor", "wasm", *names, "weights.o", "-o", "model.wasm", "--no-entry"]
    command += ["--strip-all", "--compress-relocations", "--no-stack-first", f"--global-base={wasm.FIRST_ADDRESS}"]
    command += ["-z", f"stack-size={_STACK_BYTES}", *(f"--export={symbol}" for symbol in objects.public)]
    command += [f"--export-if-defined={symbol}" for symbol in relaxed.MARKS]
    try:
        with tempfile.TemporaryDirectory(prefix="tosakit-") as folder:
            for name, each in zip(names, objects.code, strict=True):
                Path(folder, name).write_bytes(each.contents)
            with open(Path(folder, "weights.o"), "wb") as file:
                objects.write_weights(file)
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                cause = " ".join(done.stderr.decode(errors="replace").split())[:_CAUSE_LENGTH]
                raise CompileError(f"the WebAssembly linker failed (status {done.returncode}): {cause}")
            return Path(folder, "model.wasm").read_bytes()
    except OSError as error:
        raise FileError(f"cannot link in {tempfile.gettempdir()}: {error.strerror or error}") from error
