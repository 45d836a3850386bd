"""From a TOSA module to the object files that have the C interface."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from tosakit.compiler import cpu
from tosakit.compiler.backend import planning
from tosakit.compiler.backend.c.entries import Entries
from tosakit.compiler.backend.c.footprint import Footprint, footprint_of
from tosakit.compiler.backend.c.hardening import hardened
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.c.snapshots import Snapshots
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.layout.library import Library
from tosakit.compiler.cpu.llvm.native import Assembler
from tosakit.compiler.cpu.targets.cortex_m import CortexM
from tosakit.compiler.tosa.core.filled import filled_variables
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_MOST_BYTES = 1900 << 20  # code reaches its data by 32-bit offsets
_MOST_OPS_NAMED = 5
_WEIGHTS_MARK = b"weights go here."


@dataclass(frozen=True)
class ObjectFile:
    symbols: list[str]  # that it defines for the others
    contents: bytes


@dataclass(frozen=True)
class Objects:
    """`room` has a gap for the weights. They are packed only as they are written, and `module` keeps them till then."""

    interface: Interface
    public: list[str]
    code: list[ObjectFile]
    room: ObjectFile
    lowered: cpu.LoweredModule
    module: Module
    footprint: Footprint | None  # on a microcontroller

    def write_weights(self, file: BinaryIO) -> None:
        """As many bytes as `room` has."""
        start = self.room.contents.index(_WEIGHTS_MARK)
        file.write(self.room.contents[:start])
        self.lowered.weights.write(file)
        file.write(self.room.contents[start + self.lowered.weights.size :])


def compile_objects(
    module: Module,
    name: str,
    options: BuildOptions,
    dump: planning.Dump | None = None,
    callbacks: Sequence[Signature] = (),
) -> Objects:
    """`callbacks` are the functions that the module's `tosakit.callback` ops stand for."""
    signatures, module = tuple(module.signatures), module.clone()
    if not signatures:
        raise UsageError("the module has no public function to compile")
    plan = planning.plan_in_place(module, options)
    _check_all_is_ours(plan)
    target = plan.options.target
    with Assembler(target) as assembler, Assembler(target) as lister:

        def assemble(text: str, *, for_any_cpu: bool = False) -> None:
            assembler.add(text := hardened(text, target), for_any_cpu=for_any_cpu)
            if target.is_microcontroller and "define " in text:
                lister.add(text, for_any_cpu=for_any_cpu, as_text=True)

        lowered = cpu.LoweredModule(plan, Library(target, f"{name}.", assemble))
        if max(lowered.weights.size, lowered.memory_bytes * (target.pointer_bytes == 4)) > _MOST_BYTES:
            raise UnsupportedError(
                "a library holds at most 1.9 GB of weights, and on a 32-bit target as much memory; "
                "quantize the model, or emit a .vmfb"
            )
        snapshots = Snapshots(name, lowered, filled_variables(module)) if plan.variables else None
        interface = _interface(name, signatures, options, lowered)
        interface = replace(interface, snapshot_bytes=snapshots.most_bytes if snapshots else 0, callbacks=(*callbacks,))
        seal = zlib.crc32(interface.to_bytes(), lowered.weights.size) | 1 << 32
        entries = Entries(interface, lowered, seal)
        lowered.finish(entries.into_kernels())
        assemble(entries.assembly(), for_any_cpu=True)
        assemble(_room_for(entries.weights, lowered.weights.size, target.alignment))
        symbols = [*lowered.library.symbols, [*entries.public, *entries.callbacks], [entries.weights]]
        *code, room = map(ObjectFile, symbols, assembler.objects())
        if snapshots:  # an object of its own, which a program links only if it takes snapshots
            assemble(snapshots.assembly(seal), for_any_cpu=True)
        footprint, listing = None, b"".join(lister.objects()).decode()
        if isinstance(target, CortexM):
            footprint = footprint_of(lowered, signatures, [each.contents for each in (*code, room)], listing)
            sizes = {"flash_bytes": footprint.flash, "ram_bytes": footprint.ram, "stack_bytes": footprint.stack}
            interface = replace(interface, float_abi=target.float_abi, **sizes)  # type: ignore[arg-type]
        assemble(f"@{name}.description = hidden constant {_bytes(interface.to_bytes())}")
        others = [*([snapshots.public] if snapshots else []), [f"{name}.description"]]
        code += map(ObjectFile, others, assembler.objects()[len(symbols) :])
    if target.is_microcontroller:
        *code, room = map(_without_stack_note, (*code, room))
    if dump:
        planning.dump_legalized(dump, module)
        planning.dump_lowered(dump, lowered)
    if dump and listing:
        dump("kernels.s", listing)
    public = [*entries.public, *(snapshots.public if snapshots else [])]
    return Objects(interface, public, code, room, lowered, module, footprint)


def _interface(
    name: str, signatures: tuple[Signature, ...], options: BuildOptions, lowered: cpu.LoweredModule
) -> Interface:
    plan, target = lowered.plan, lowered.plan.options.target
    return Interface(
        name=name,
        signatures=signatures,
        stateful=bool(plan.variables),
        target=options.target,
        architecture=target.architecture,
        features=target.checked_features,
        threads=plan.workers,
        memory_bytes=lowered.memory_bytes,
        failures=tuple(lowered.failures),
        alignment=target.alignment,
    )


def _check_all_is_ours(plan: cpu.Plan) -> None:
    for function in (function for function in plan.functions if not function.is_whole):
        left = [repr(op) for op in function.left] or [f"the results {function.function.results}"]
        more = f", and {len(left) - _MOST_OPS_NAMED} more" * (len(left) > _MOST_OPS_NAMED)
        raise UnsupportedError(
            f"tosakit has no kernel for {', '.join(left[:_MOST_OPS_NAMED])}{more}, and a library has no IREE to "
            "leave that to; rewrite it with a pass, or emit a .vmfb"
        )


def _without_stack_note(file: ObjectFile) -> ObjectFile:
    """LLVM always writes one. A toolchain for bare metal writes none, and its linker warns about a mixture."""
    return replace(file, contents=file.contents.replace(b".note.GNU-stack\0", b".comment".ljust(16, b"\0")))


def _bytes(contents: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in contents)
    return f'[{len(contents)} x i8] c"{escaped}"'


def _room_for(symbol: str, size: int, alignment: int) -> str:
    rest = f"[{size - len(_WEIGHTS_MARK)} x i8]"
    kind = f"<{{[{len(_WEIGHTS_MARK)} x i8], {rest}}}>"
    return (
        f"@{symbol} = hidden constant {kind} <{{{_bytes(_WEIGHTS_MARK)}, {rest} zeroinitializer}}>, align {alignment}"
    )
