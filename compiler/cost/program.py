"""The cost of a compiled program, launch by launch, traced back to the TOSA ops behind each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from tosakit.compiler.cost import arithmetic
from tosakit.compiler.cost.launches import Launch, read_launches
from tosakit.compiler.cost.rows import Row, Tally, row_of
from tosakit.compiler.cost.schedule import Schedule, schedule_of
from tosakit.compiler.module import Module, new_context
from tosakit.compiler.tosa import Op

_MOVERS = arithmetic.VIEWS | arithmetic.REARRANGEMENTS


@dataclass(frozen=True)
class Step:
    """One row of a program. `times` is how often one call launches it."""

    row: Row
    is_dispatch: bool
    is_integer: bool
    times: int


@dataclass(frozen=True)
class Movement:
    """The bytes copied for an op that computes nothing. Zero means that no dispatch or copy exists for its sake."""

    layer: str
    op: str
    output: str
    bytes_moved: int


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    movements: tuple[Movement, ...]
    tally: Tally


def program_of(module: Module, lower: Callable[[Module], Sequence[bytes]]) -> Program:
    """`lower` compiles a module as far as each of `launches.PHASES`, printing it with `launches.FLAGS`."""
    schedule = schedule_of(module)
    ops = list(module.walk())
    context = new_context()
    dispatches, stream = (ir.Module.parse(text, context) for text in lower(_numbered(module)))
    found = read_launches(dispatches, stream, schedule.entry.symbol)
    launches = [(launch, [ops[i] for i in launch.ties if i < len(ops)]) for launch in found.items]

    owners = _owners(schedule, found.items, ops)
    steps = []
    for position, (launch, tied) in enumerate(launches):
        times = max((schedule.times[op] for op in tied), default=1)
        steps.append(_step(launch, owners[position], tied, times))
    inputs = sum(tensor.size * tensor.dtype.itemsize for tensor in schedule.entry.arguments)
    assumptions = tuple(dict.fromkeys(schedule.assumptions))
    tally = Tally(tuple(step.row for step in steps), found.constant_bytes, inputs + found.allocated_bytes, assumptions)
    return Program(tuple(steps), _movements(schedule, launches, steps), tally)


def _numbered(module: Module) -> Module:
    """A copy in which each op's location has that op's own number, which IREE carries into its dispatches."""
    copy = module.clone()
    with copy.mlir.context:
        for index, op in enumerate(copy.walk()):
            op.mlir.location = replace(op.origin, index=index).location()
    return copy


def _owners(schedule: Schedule, launches: Sequence[Launch], ops: Sequence[Op]) -> dict[int, list[Op]]:
    """The ops whose arithmetic each launch does. An op that became several launches counts in its main one."""
    best: dict[Op, tuple[int, float, int]] = {}
    for position, launch in enumerate(launches):
        for index, tie in launch.ties.items():
            if launch.is_dispatch and index < len(ops):
                claim = (tie, float(launch.traffic.weights_read), position)
                best[ops[index]] = max(claim, best.get(ops[index], claim))
    owner = {op: claim[-1] for op, claim in best.items()}
    # IREE names a softmax that it has recognised after the last op alone, so the rest go where their results go.
    for op in reversed(schedule.times):
        if op not in owner and (later := [owner[u] for result in op.results for u in result.users if u in owner]):
            owner[op] = min(later)
    owned: dict[int, list[Op]] = defaultdict(list)
    constant = {op for op in ops if op.name in ("tosa.const", "tosa.const_shape")}
    for op in schedule.times:
        if op.operands and all(operand.producer in constant for operand in op.operands) and op not in best:
            constant.add(op)  # IREE evaluates it once, on loading
        elif op in owner:
            owned[owner[op]].append(op)
    return owned


def _step(launch: Launch, owned: Sequence[Op], tied: Sequence[Op], times: int) -> Step:
    main = max(owned, key=lambda op: arithmetic.flops(op) or 0, default=None)
    if main is None or not arithmetic.flops(main):
        main = next(iter(tied), main)
    layer = main.origin.layer if main else ""
    is_integer = main is not None and bool(main.operands) and main.operands[0].dtype.kind != "f"
    row = row_of(owned, launch.traffic, times, layer, launch.name, launch.output)
    return Step(row, launch.is_dispatch, is_integer, times)


def _movements(
    schedule: Schedule, launches: Sequence[tuple[Launch, Sequence[Op]]], steps: Sequence[Step]
) -> tuple[Movement, ...]:
    moved = {op: 0 for op in schedule.times if op.name in _MOVERS}
    others = []
    for (launch, tied), step in zip(launches, steps, strict=True):
        computes = any(op.name not in _MOVERS for op in tied) if launch.computes is None else launch.computes
        if computes or launch.name == "fill":
            continue
        causes = [op for op in tied if op in moved]
        if cause := max(causes, key=lambda op: op.name not in arithmetic.VIEWS, default=None):
            moved[cause] += step.row.bytes_written
        else:
            others.append(Movement(step.row.layer, "copy", launch.output, step.row.bytes_written))
    return (*(Movement(op.origin.layer, op.name, repr(op.result), count) for op, count in moved.items()), *others)
