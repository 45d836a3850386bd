"""What our own back end will launch, from its plan."""

from __future__ import annotations

from collections.abc import Sequence

from tosakit.compiler.cost.launches import NAMED, REDUCES, Launch, Launches
from tosakit.compiler.cost.traffic import Precision, Traffic, traffic_of
from tosakit.compiler.cpu.plan.accounting import work_of
from tosakit.compiler.cpu.plan.records import Plan
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.graph import ops_within


def read_plan(plan: Plan, symbol: str) -> Launches:
    """An item for each phase, and one for all that is left to IREE."""
    [function] = [each for each in plan.functions if each.function.symbol == symbol]
    numbers = {phase: number for number, phase in enumerate(plan.phases)}
    items, block = [], 0
    for instruction in (each for launch in function.launches for each in launch.program):
        if isinstance(instruction, Phase):
            items.append(_kernel(instruction, numbers[instruction], block))
        else:
            block += 1
    if function.left:
        items.append(_left_to_iree(function.left))
    results = sum(x.size * x.dtype.itemsize for x in function.function.results)
    arena = max((launch.arena_bytes for launch in function.launches), default=0)
    return Launches(items, len(function.launches) + bool(function.left), None, arena + results)


def _kernel(phase: Phase, number: int, block: int) -> Launch:
    work = work_of(phase)
    ties = {index: NAMED for index, _ in work.copies} | dict.fromkeys(work.ops, REDUCES)
    traffic = Traffic(work.packed_weight_bytes, work.bytes_read, work.bytes_written)
    known = {index: tie for index, tie in ties.items() if index >= 0}
    return Launch(f"{phase.name}_{number}", True, traffic, known, work.output, True, work, block, number)


def _left_to_iree(left: Sequence[Op]) -> Launch:
    ops = [each for op in left for each in ops_within(op)]
    ties = {op.origin.index: REDUCES for op in ops if op.origin.index >= 0}
    output = ", ".join(repr(x) for x in left[-1].results)
    return Launch("left_to_iree", True, traffic_of(left, Precision()), ties, output, True, block=-1)
