"""The one executable of a module: the stages' functions as LLVM bitcode, and a thin export for each dispatch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from llvmlite import binding as llvm

from tosakit.compiler.cpu.codegen import crew, launcher
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame
from tosakit.compiler.cpu.codegen.launcher import Callee
from tosakit.compiler.cpu.machine import Machine

_NO_PIPELINE = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_ATTRIBUTES = 'noinline nounwind "no-builtins"'  # or copy loops become calls to a slow memcpy
_LINKED = 'hal.import.bitcode = true, sym_visibility = "private"'
_BINDING = "memref<1xi8, strided<[1], offset: ?>>"  # IREE packs tensors into shared buffers, hence the offset
_PARAMETERS = "!llvm.ptr, i64, i64, i64"  # the slots, this worker, and how many there are of each
_METADATA = "memref<i8>, index, index, index"


def definition(frame: Frame) -> str:
    """A stage's function, from just after its name."""
    pointers = "".join(f"ptr noalias {pointer}, " for pointer in frame.parameters)
    return f"({pointers}i64 %first, i64 %stop) {_ATTRIBUTES} {frame.code}"


@dataclass(frozen=True)
class Export:
    """`slots` says what each binding is to the launcher. A small arena is on the stack, and has no binding."""

    slots: Sequence[int]
    workers: int = 1
    stack_bytes: int = 0


class Library:
    symbol = "tosakit_kernels"

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._callees: list[Callee] = []
        self._numbers: dict[str, int] = {}
        self._declarations: set[str] = set()
        self._exports: dict[str, Export] = {}

    def __bool__(self) -> bool:
        return bool(self._exports)

    def function(self, name: str, frame: Frame) -> int:
        """The function's number. Stages that come out as the same code share one."""
        text = definition(frame)
        if text not in self._numbers:
            self._numbers[text] = len(self._callees)
            self._callees.append(Callee(f"{name}_code{len(self._callees)}", len(frame.parameters)))
            self._declarations |= frame.code.declarations
        return self._numbers[text]

    def export(self, name: str, export: Export) -> str:
        symbol = f"{name}_{len(self._exports)}"
        self._exports[symbol] = export
        return symbol

    def assembly(self) -> str:
        functions = [
            f"define internal void @{self._callees[number].symbol}{text}" for text, number in self._numbers.items()
        ]
        declarations = set(self._declarations)
        for is_parallel in self._launchers:
            head, code = launcher.launcher(self.machine, self._callees, is_parallel)
            functions.append(f"{head} {code}")
            declarations |= code.declarations
        if True in self._launchers:
            functions.append(crew.assembly(self.machine))
        return "\n".join([*sorted(declarations), *functions])

    def add_to(self, module: ir.Module) -> None:
        bitcode = np.frombuffer(llvm.parse_assembly(self.assembly(), llvm.create_context()).as_bitcode(), np.int8)
        data = f'dense<"0x{bitcode.tobytes().hex()}"> : vector<{bitcode.size}xi8>'
        objects = f'hal.executable.objects = [#hal.executable.object<{{path = "kernels.bc", data = {data}}}>]'
        lines = [f"stream.executable private @{self.symbol} {{"]
        exports = self._exports | ({crew.ATTACH_EXPORT: Export((0, 1))} if True in self._launchers else {})
        for symbol, export in exports.items():
            lines += [
                f"stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{",
                f"%workers = arith.constant {export.workers} : index",
                "%one = arith.constant 1 : index",
                "stream.return %workers, %one, %one : index, index, index }",
            ]
        lines.append("builtin.module {")
        for callee in sorted({_callee(symbol, export.workers) for symbol, export in exports.items()}):
            lines.append(f"llvm.func @{callee}({_PARAMETERS}) attributes {{{_LINKED}, {objects}}}")
        lines += [_entry(symbol, export) for symbol, export in exports.items()]
        lines += ["}}", crew.attach_function(self.symbol) if crew.ATTACH_EXPORT in exports else ""]
        for operation in ir.Module.parse("\n".join(lines)).body.operations:
            operation.operation.clone(ip=ir.InsertionPoint(module.body))

    @property
    def _launchers(self) -> list[bool]:
        return sorted({export.workers > 1 for export in self._exports.values()})


def _callee(export: str, workers: int) -> str:
    return crew.ATTACH if export == crew.ATTACH_EXPORT else crew.SHARE if workers > 1 else launcher.symbol(False)


def _entry(symbol: str, export: Export) -> str:
    """Puts the address of each binding in its slot, and calls the launcher."""
    slots, workers = export.slots, export.workers
    arguments = ", ".join(f"%binding{slot}: !stream.binding" for slot in slots)
    lines = [
        f"func.func @{symbol}({arguments}) attributes {{{_NO_PIPELINE}}} {{",
        "%zero = arith.constant 0 : index",
        f"%count = arith.constant {max(slots) + 1} : i64",
        "%slots = llvm.alloca %count x i64 : (i64) -> !llvm.ptr",
    ]
    for slot in slots:
        lines += [
            f"%memory{slot} = stream.binding.subspan %binding{slot}[%zero] : !stream.binding -> {_BINDING}",
            f"%parts{slot}:4 = memref.extract_strided_metadata %memory{slot} : {_BINDING} -> {_METADATA}",
            f"%start{slot} = memref.extract_aligned_pointer_as_index %parts{slot}#0 : memref<i8> -> index",
            f"%sum{slot} = arith.addi %start{slot}, %parts{slot}#1 : index",
            f"%address{slot} = arith.index_cast %sum{slot} : index to i64",
            f"%slot{slot} = llvm.getelementptr %slots[{slot}] : (!llvm.ptr) -> !llvm.ptr, i64",
            f"llvm.store %address{slot}, %slot{slot} : i64, !llvm.ptr",
        ]
    if export.stack_bytes:
        lines += [
            f"%size = arith.constant {export.stack_bytes} : i64",
            f"%arena = llvm.alloca %size x i8 {{alignment = {CACHE_LINE} : i64}} : (i64) -> !llvm.ptr",
            f"%arena_slot = llvm.getelementptr %slots[{launcher.ARENA}] : (!llvm.ptr) -> !llvm.ptr, i64",
            "llvm.store %arena, %arena_slot : !llvm.ptr, !llvm.ptr",
        ]
    lines += [
        "%workgroup = stream.dispatch.workgroup.id[0] : index",
        "%worker = arith.index_cast %workgroup : index to i64",
        f"%workers = arith.constant {workers} : i64",
        f"llvm.call @{_callee(symbol, workers)}(%slots, %worker, %count, %workers) : ({_PARAMETERS}) -> ()",
    ]
    return "\n".join([*lines, "return }"])
