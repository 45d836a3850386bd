"""From a TOSA module to the object files that have the C interface."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import BinaryIO

from tosakit.compiler import cpu
from tosakit.compiler.backend import planning
from tosakit.compiler.backend.c.entries import Entries
from tosakit.compiler.backend.c.hardening import hardened
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.c.snapshots import Snapshots
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.layout.library import Library
from tosakit.compiler.cpu.llvm.native import Assembler
from tosakit.compiler.tosa.core.filled import filled_variables
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_MOST_WEIGHT_BYTES = 1900 << 20  # code reaches its data by 32-bit offsets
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

    def write_weights(self, file: BinaryIO) -> None:
        """As many bytes as `room` has."""
        start = self.room.contents.index(_WEIGHTS_MARK)
        file.write(self.room.contents[:start])
        self.lowered.weights.write(file)
        file.write(self.room.contents[start + self.lowered.weights.size :])


def compile_objects(module: Module, name: str, options: BuildOptions, dump: planning.Dump | None = None) -> Objects:
    signatures, module = tuple(module.signatures), module.clone()
    if not signatures:
        raise UsageError("the module has no public function to compile")
    plan = planning.plan_in_place(module, options)
    _check_all_is_ours(plan)
    target = plan.options.target
    with Assembler(target) as assembler:

        def assemble(text: str, *, for_any_cpu: bool = False) -> None:
            assembler.add(hardened(text, target), for_any_cpu=for_any_cpu)

        lowered = cpu.LoweredModule(plan, Library(target, f"{name}.", assemble))
        if lowered.weights.size > _MOST_WEIGHT_BYTES:
            raise UnsupportedError("a library holds at most 1.9 GB of weights; quantize the model, or emit a .vmfb")
        snapshots = Snapshots(name, lowered, filled_variables(module)) if plan.variables else None
        interface = Interface(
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
            snapshot_bytes=snapshots.most_bytes if snapshots else 0,
        )
        seal = zlib.crc32(interface.to_bytes(), lowered.weights.size) | 1 << 32
        entries = Entries(interface, lowered, seal)
        lowered.finish(entries.into_kernels())
        public = [(entries.public, entries.assembly())]
        public += [(snapshots.public, snapshots.assembly(seal))] if snapshots else []
        for _, text in public:
            assemble(text, for_any_cpu=True)
        assemble(f"@{name}.description = hidden constant {_bytes(interface.to_bytes())}")
        assemble(_room_for(entries.weights, lowered.weights.size, target.alignment))
        symbols = [
            *lowered.library.symbols,
            *(names for names, _ in public),
            [f"{name}.description"],
            [entries.weights],
        ]
        *code, room = map(ObjectFile, symbols, assembler.objects())
    if dump:
        planning.dump_legalized(dump, module)
        planning.dump_image(dump, lowered)
    return Objects(interface, [symbol for names, _ in public for symbol in names], code, room, lowered, module)


def _check_all_is_ours(plan: cpu.Plan) -> None:
    for function in (function for function in plan.functions if not function.is_whole):
        left = [repr(op) for op in function.left] or [f"the results {function.function.results}"]
        more = f", and {len(left) - _MOST_OPS_NAMED} more" * (len(left) > _MOST_OPS_NAMED)
        raise UnsupportedError(
            f"tosakit has no kernel for {', '.join(left[:_MOST_OPS_NAMED])}{more}, and a library has no IREE to "
            "leave that to; rewrite it with a pass, or emit a .vmfb"
        )


def _bytes(contents: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in contents)
    return f'[{len(contents)} x i8] c"{escaped}"'


def _room_for(symbol: str, size: int, alignment: int) -> str:
    rest = f"[{size - len(_WEIGHTS_MARK)} x i8]"
    kind = f"<{{[{len(_WEIGHTS_MARK)} x i8], {rest}}}>"
    return (
        f"@{symbol} = hidden constant {kind} <{{{_bytes(_WEIGHTS_MARK)}, {rest} zeroinitializer}}>, align {alignment}"
    )
