"""Values that outlive their block: state, what a loop carries, and what passes into and out of a branch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from iree.compiler import ir

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.cut import behind
from tosakit.compiler.tosa.core.traits import ACCESSES, ALIASES
from tosakit.passes import Module, Op, Tensor, tosa
from tosakit.passes.quantization.grids import Array, Grid
from tosakit.passes.quantization.pairs import Borders


@dataclass(eq=False)
class Store:
    """`writes` are operands, by op and position, and `reads` the tensors in which they come back. All have one grid."""

    writes: list[tuple[Op, int]] = field(default_factory=list)
    reads: list[Tensor] = field(default_factory=list)
    variable: str = ""
    initial: Array | None = None

    @property
    def sources(self) -> list[Tensor]:
        return [op.operands[position] for op, position in self.writes]

    @property
    def accesses(self) -> list[Op]:
        ops = (*(op for op, _ in self.writes), *(x.producer for x in self.reads))
        return [op for op in ops if op and op.name in ACCESSES]

    def cycle(self) -> set[Op]:
        """The ops on the way from an old value to the next one."""
        reads = set(self.reads)
        before, found = behind(self.sources, reads), set[Op]()
        pending = list(reads)
        while pending:
            for user in pending.pop().users:
                if user in before and user not in found:
                    found.add(user)
                    pending += user.results
        return found

    def accumulates(self) -> bool:
        """Whether it is a running total."""
        pending, met = [(x, False) for x in self.sources], set[tuple[Tensor, bool]]()
        while pending:
            met.add(step := pending.pop())
            x, is_added_to = step
            if is_added_to and x in self.reads:
                return True
            if (op := x.producer) and op.name in (
                *ALIASES,
                "tosa.add",
                "tosa.cast",
                "tosa.custom",
                "tosa.select",
                "tosa.sub",
            ):
                is_added_to |= op.name in ("tosa.add", "tosa.sub")
                pending += [(y, is_added_to) for y in op.operands if (y, is_added_to) not in met]
        return False

    def use_integers(self, module: Module, grid: Grid, borders: Borders) -> None:
        """Within a module pass."""
        for op, position in self.writes:
            with ir.InsertionPoint(op.mlir):
                op.mlir.operands[position] = borders.quantize(op.operands[position], grid, op.origin.layer).mlir
        for x in self.reads:
            borders.receive(x, grid, self.writes[0][0].origin.layer)
        for op in tosa.Block(module.mlir.body).ops if self.initial is not None else ():
            if op.name == "tosa.variable" and op.attrs["sym_name"] == self.variable:
                assert self.initial is not None
                op.mlir.attributes["type"] = ir.TypeAttr.get(types.element_type(grid.dtype))
                op.mlir.attributes["initial_value"] = types.to_elements(grid.integers(self.initial))


def stores_of(module: Module) -> list[Store]:
    stores, variables = list[Store](), defaultdict[str, Store](Store)
    for op in module.walk():
        if op.name == "tosa.variable_read":
            variables[op.attrs["name"]].reads.append(op.result)
        elif op.name == "tosa.variable_write":
            variables[op.attrs["name"]].writes.append((op, 0))
        elif op.name in ("tosa.cond_if", "tosa.while_loop"):
            stores += _carried(op)
    for name, initial in module.variables.items():
        variables[name].variable, variables[name].initial = name, initial
    return [each for each in (*stores, *variables.values()) if each.reads and each.writes]


def _carried(op: Op) -> Iterator[Store]:
    first, second = op.regions
    ends = [first.ops[-1], second.ops[-1]]
    for at, arguments in enumerate(zip(first.arguments, second.arguments, strict=True)):
        if op.name == "tosa.while_loop":
            yield Store([(op, at), (ends[1], at)], [*arguments, op.results[at]])
        else:
            yield Store([(op, at + 1)], list(arguments))
    for at, result in enumerate(op.results if op.name == "tosa.cond_if" else ()):
        yield Store([(end, at) for end in ends], [result])
