"""Which ops one call of a module runs, and how often."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tosakit.compiler.cost import arithmetic
from tosakit.compiler.tosa import Block, Op, Tensor
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.compiler.tosa.core.traits import ALIASES, CONSTANTS, TERMINATORS
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base.errors import UnsupportedError

_NOT_WORK = (*CONSTANTS, *TERMINATORS)


@dataclass
class Schedule:
    """`times` has the ops in program order. `assumptions` say what was taken for each loop and conditional."""

    entry: Function
    times: Counter[Op] = field(default_factory=Counter)
    assumptions: list[str] = field(default_factory=list)


def schedule_of(module: Module) -> Schedule:
    """Of the module's first exported function."""
    functions = {function.symbol: function for function in module.functions}
    entry = next((function for function in functions.values() if function.is_public), None)
    if entry is None:
        raise UnsupportedError("the module exports no function, so there is nothing to count")
    schedule = Schedule(entry)

    def visit(block: Block, times: int, callers: tuple[str, ...]) -> None:
        for op in block.ops:
            # A layer reads compact weights as they are stored.
            if op.name in _NOT_WORK or (op.results and compact.storage_of(op.result)):
                continue
            for region, repeats in _regions_run(op, schedule.assumptions):
                visit(region, times * repeats, callers)
            if op.name == "func.call":
                callee = op.attrs["callee"]
                if callee in callers or callee not in functions:
                    raise UnsupportedError(f"cannot count the call of {callee!r}, which is recursive or has no body")
                visit(functions[callee], times, (*callers, callee))
            schedule.times[op] += times

    visit(entry, 1, (entry.symbol,))
    return schedule


def behind_views(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one shares."""
    while (producer := tensor.producer) is not None and producer.name in ALIASES:
        tensor = producer.operands[0]
    return tensor


def behind_regions(tensor: Tensor) -> Tensor:
    """As `behind_views`, and out of each region that is handed the tensor and does not change it."""
    tensor = behind_views(tensor)
    if tensor.producer is not None:
        return tensor
    parent, position = Op(tensor.mlir.owner.owner), tensor.mlir.arg_number
    if parent.name == "tosa.cond_if":
        return behind_regions(parent.operands[position + 1])
    if parent.name == "tosa.while_loop":
        body = parent.regions[1]
        if behind_views(_yielded(body)[position]) == body.arguments[position]:
            return behind_regions(parent.operands[position])
    return tensor


def _regions_run(op: Op, assumptions: list[str]) -> list[tuple[Block, int]]:
    if op.name == "tosa.while_loop":
        condition, body = op.regions
        trips = _trip_count(op, _yielded(condition)[0])
        if trips is None:
            trips = 1
            assumptions.append(f"The loop of {op.origin} is counted as 1 trip: its trip count depends on the data.")
        else:
            assumptions.append(f"The loop of {op.origin} is counted as {trips} trips, as its counter says.")
        return [(condition, trips + 1), (body, trips)]
    if op.name == "tosa.cond_if":
        assumptions.append(f"The conditional of {op.origin} is counted as its branch with more FLOPs.")
        costlier = max(op.regions, key=lambda branch: sum(arithmetic.flops(inner) or 0 for inner in branch.walk()))
        return [(costlier, 1)]
    return [(region, 1) for region in op.regions]


def _yielded(block: Block) -> list[Tensor]:
    return block.ops[-1].operands


def _trip_count(loop: Op, condition: Tensor) -> int | None:
    """For a condition that compares counters with constants."""
    match behind_views(condition).producer:
        case Op("tosa.logical_and", parts):
            counts = [_trip_count(loop, part) for part in parts]
            return None if None in counts else min(count or 0 for count in counts)
        case Op("tosa.greater" | "tosa.greater_equal" as name, [larger, smaller]):
            high, low = _progression(loop, larger), _progression(loop, smaller)
            if high is None or low is None or low[1] <= high[1]:
                return None
            gap, closing = high[0] - low[0] + (name == "tosa.greater_equal"), low[1] - high[1]
            return max(-(-gap // closing), 0)
    return None


def _progression(loop: Op, tensor: Tensor) -> tuple[int, int] | None:
    """The first value and the step of an integer that the loop's condition looks at."""
    if (fixed := _integer(tensor)) is not None:
        return fixed, 0
    condition, body = loop.regions
    if (tensor := behind_views(tensor)) not in condition.arguments:
        return None
    position = condition.arguments.index(tensor)
    first, counter = _integer(loop.operands[position]), body.arguments[position]
    match behind_views(_yielded(body)[position]).producer:
        case Op("tosa.add", [a, b]) if behind_views(a) == counter:
            step = _integer(b)
        case Op("tosa.add", [a, b]) if behind_views(b) == counter:
            step = _integer(a)
        case Op("tosa.sub", [a, b]) if behind_views(a) == counter:
            step = (decrement := _integer(b)) and -decrement
        case _:
            step = None
    return None if first is None or step is None else (first, step)


def _integer(tensor: Tensor) -> int | None:
    value = behind_regions(tensor).constant
    return int(value.item()) if value is not None and value.size == 1 and value.dtype.kind == "i" else None
