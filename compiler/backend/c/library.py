"""From a TOSA module to a static library."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import BinaryIO

from tosakit.compiler import cpu
from tosakit.compiler.backend import planning
from tosakit.compiler.backend.c.archive import Member, write_archive
from tosakit.compiler.backend.c.entries import Entries
from tosakit.compiler.backend.c.hardening import hardened
from tosakit.compiler.backend.c.interface import Interface, check_name
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.codegen.constants import ConstantPool
from tosakit.compiler.cpu.layout.library import Library
from tosakit.compiler.cpu.llvm.native import Assembler
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_MOST_WEIGHT_BYTES = 1900 << 20  # code reaches its data by 32-bit offsets
_MOST_OPS_NAMED = 5
_WEIGHTS_MARK = b"weights go here."


@dataclass(frozen=True)
class StaticLibrary:
    """`module` keeps the weights, which are packed only as they are written."""

    interface: Interface
    members: list[Member]
    module: Module

    def write(self, file: BinaryIO) -> None:
        write_archive(file, self.members)


def compile_library(
    module: Module, name: str, options: BuildOptions, dump: planning.Dump | None = None
) -> StaticLibrary:
    check_options(name, options)
    signatures, module = tuple(module.signatures), module.clone()
    if not signatures:
        raise UsageError("the module has no public function to compile")
    plan = planning.plan_in_place(module, options)
    _check_all_is_ours(plan)
    target = plan.options.target
    with Assembler(target) as assembler:

        def assemble(text: str, *, for_any_cpu: bool = False) -> None:
            assembler.add(hardened(text, target.architecture), for_any_cpu=for_any_cpu)

        lowered = cpu.LoweredModule(plan, Library(target, f"{name}.", assemble))
        if lowered.weights.size > _MOST_WEIGHT_BYTES:
            raise UnsupportedError("a C library holds at most 1.9 GB of weights; quantize the model, or emit a .vmfb")
        facts = (
            target.architecture,
            target.checked_features,
            plan.workers,
            lowered.memory_bytes,
            tuple(lowered.failures),
        )
        interface = Interface(name, signatures, bool(plan.variables), options.target, *facts)
        about, description = f"{name}.description", interface.to_bytes()
        entries = Entries(interface, lowered, seal=zlib.crc32(description, lowered.weights.size) | 1 << 32)
        lowered.finish(entries.into_kernels())
        for text in (entries.assembly(), f"@{about} = hidden constant {_bytes(description)}"):
            assemble(text, for_any_cpu=True)
        assemble(_room_for(entries.weights, lowered.weights))
        *objects, room = assembler.objects()
    if dump:
        planning.dump_legalized(dump, module)
        planning.dump_image(dump, lowered)
    symbols = [*lowered.library.symbols, entries.public, [about]]
    members = [Member.of(f"code{i}.o", *each) for i, each in enumerate(zip(symbols, objects, strict=True))]
    return StaticLibrary(interface, [*members, _with_weights(room, entries.weights, lowered.weights)], module)


def check_options(name: str, options: BuildOptions) -> None:
    check_name(name)
    if not options.uses_our_kernels:
        raise UsageError("a C library holds tosakit's own CPU kernels; leave out --backend, and choose a CPU's target")
    architecture = cpu.target_for(options.target).architecture
    if architecture == "x86_64" != host.architecture():
        raise UnsupportedError(f"a C library for {architecture} cannot be made on {host.architecture()}; emit a .vmfb")


def _check_all_is_ours(plan: cpu.Plan) -> None:
    for function in (function for function in plan.functions if not function.is_whole):
        left = [repr(op) for op in function.left] or [f"the results {function.function.results}"]
        more = f", and {len(left) - _MOST_OPS_NAMED} more" * (len(left) > _MOST_OPS_NAMED)
        raise UnsupportedError(
            f"tosakit has no kernel for {', '.join(left[:_MOST_OPS_NAMED])}{more}, and a C library has no IREE to "
            "leave that to; rewrite it with a pass, or emit a .vmfb"
        )


def _bytes(contents: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in contents)
    return f'[{len(contents)} x i8] c"{escaped}"'


def _room_for(symbol: str, weights: ConstantPool) -> str:
    rest = f"[{weights.size - len(_WEIGHTS_MARK)} x i8]"
    kind = f"<{{[{len(_WEIGHTS_MARK)} x i8], {rest}}}>"
    return f"@{symbol} = hidden constant {kind} <{{{_bytes(_WEIGHTS_MARK)}, {rest} zeroinitializer}}>, align 64"


def _with_weights(empty: bytes, symbol: str, weights: ConstantPool) -> Member:
    start = empty.index(_WEIGHTS_MARK)
    before, after = empty[:start], empty[start + weights.size :]

    def write(file: BinaryIO) -> None:
        file.write(before)
        weights.write(file)
        file.write(after)

    return Member("weights.o", [symbol], len(empty), write)
