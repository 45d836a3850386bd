"""The cost of a compiled program, launch by launch, traced back to the TOSA ops behind each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tosakit.compiler.cost import arithmetic
from tosakit.compiler.cost.launches import Launch, Launches
from tosakit.compiler.cost.rows import Row, Tally, by_op, row_of
from tosakit.compiler.cost.schedule import Schedule, schedule_of
from tosakit.compiler.cost.traffic import Precision, traffic_of
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import ALIASES, MOVES


@dataclass(frozen=True)
class DispatchRow(Row):
    """`op` is the dispatch's name, `layers` are all that it works for, and `layer` is the one with the most FLOPs."""

    layers: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Step:
    """One row of a program. `times` is how often one call launches it, and `shares` divides its FLOPs by layer."""

    row: DispatchRow
    is_dispatch: bool
    is_integer: bool
    times: int
    shares: dict[str, float]
    phase: int | None = None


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
    dispatches: int

    @property
    def kernels(self) -> int:
        """More than `dispatches`, if kernels share them."""
        return sum(step.is_dispatch for step in self.steps)


def program_of(module: Module, find: Callable[[Module, str], Launches]) -> Program:
    """`find` gives the launches of a function in a copy of the module, which it may edit."""
    schedule = schedule_of(module)
    ops = list(module.walk())
    found = find(_numbered(module), schedule.entry.symbol)
    launches = [(launch, [ops[i] for i in launch.ties if i < len(ops)]) for launch in found.items]

    owners = _owners(schedule, found.items, ops)
    times = _times(schedule, launches)
    steps = [_step(launch, owners[i], tied, times[i]) for i, (launch, tied) in enumerate(launches)]
    inputs = sum(tensor.size * tensor.dtype.itemsize for tensor in schedule.entry.arguments)
    notes = list(dict.fromkeys(schedule.assumptions))
    if (kernels := sum(step.is_dispatch for step in steps)) > found.dispatches:
        notes.append(f"Kernels share dispatches: these {kernels} run in {found.dispatches}.")
    weights = by_op(module, Precision()).parameter_bytes if found.constant_bytes is None else found.constant_bytes
    tally = Tally(tuple(step.row for step in steps), weights, inputs + found.allocated_bytes, tuple(notes))
    return Program(tuple(steps), _movements(schedule, ops, launches, steps), tally, found.dispatches)


def _numbered(module: Module) -> Module:
    """A copy in which each op's location has that op's own number, which IREE carries into its dispatches."""
    copy = module.clone()
    with copy.mlir.context:
        for index, op in enumerate(copy.walk()):
            op.mlir.location = replace(op.origin, index=index).location()
    return copy


def _times(schedule: Schedule, launches: Sequence[tuple[Launch, Sequence[Op]]]) -> list[int]:
    """How often one call launches each. A fill or a copy may be named after a constant, or after the loop around it."""

    def own_count(launch: Launch, tied: Sequence[Op]) -> int | None:
        counts = [schedule.times[op] for op in tied if op.operands and op.results]
        return max(counts, default=None) if launch.block >= 0 else 1

    own = [own_count(launch, tied) for launch, tied in launches]
    known = [(launch, count) for (launch, _), count in zip(launches, own, strict=True) if count is not None]
    by_block = {launch.block: count for launch, count in known if launch.is_dispatch}
    return [
        count if launch.is_dispatch and count is not None else by_block.get(launch.block, 1 if count is None else count)
        for (launch, _), count in zip(launches, own, strict=True)
    ]


def _owners(schedule: Schedule, launches: Sequence[Launch], ops: Sequence[Op]) -> dict[int, dict[Op, int]]:
    """The ops whose arithmetic each launch does, and how often. One that became several launches is in its main one."""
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
    owned: dict[int, dict[Op, int]] = defaultdict(dict)
    constant = {op for op in ops if op.name in ("tosa.const", "tosa.const_shape")}
    for op in schedule.times:
        if op.operands and all(operand.producer in constant for operand in op.operands) and op not in best:
            constant.add(op)  # IREE evaluates it once, on loading
        elif op in owner:
            owned[owner[op]][op] = schedule.times[op]
    return owned


def _step(launch: Launch, owned: Mapping[Op, int], tied: Sequence[Op], times: int) -> Step:
    flops = {op: runs * (arithmetic.flops(op) or 0) for op, runs in owned.items()}
    by_layer: Counter[str] = Counter()
    for op, count in flops.items():
        by_layer[op.origin.layer] += count
    by_layer = +by_layer or Counter(op.origin.layer for op in [*tied, *owned][:1])
    main = max(flops, key=flops.__getitem__, default=None)
    is_integer = main is not None and bool(main.operands) and main.operands[0].dtype.kind != "f"
    traffic = launch.traffic
    if launch.work:
        is_integer |= launch.work.rounds_inputs
        # Packing may widen the weights, and leaves out the biases and tables.
        traffic = replace(
            traffic, weights_read=max(traffic.weights_read, traffic_of([*owned], Precision()).weights_read)
        )
    row = row_of(owned, traffic, times, max(by_layer, key=by_layer.__getitem__, default=""), launch.name, launch.output)
    shares = {layer: count / by_layer.total() for layer, count in by_layer.items()}
    return Step(
        DispatchRow(**vars(row), layers=tuple(shares)), launch.is_dispatch, is_integer, times, shares, launch.phase
    )


def _movements(
    schedule: Schedule, ops: Sequence[Op], launches: Sequence[tuple[Launch, Sequence[Op]]], steps: Sequence[Step]
) -> tuple[Movement, ...]:
    moved = {op: 0 for op in schedule.times if op.name in MOVES}

    def copies(launch: Launch, tied: Sequence[Op], step: Step) -> Iterator[tuple[Sequence[Op], int]]:
        if (gathers := [op for op in tied if op.name == "tosa.gather"]) and launch.is_dispatch and not step.row.flops:
            yield gathers, step.row.bytes_written
        elif launch.work:
            yield from ((ops[index : index + 1], size * step.times) for index, size in launch.work.copies)
        elif not launch.computes and launch.name != "fill":
            yield tied, step.row.bytes_written

    others = []
    for (launch, tied), step in zip(launches, steps, strict=True):
        for suspects, size in copies(launch, tied, step):
            causes = [op for op in suspects if op in moved]
            if cause := max(causes, key=lambda op: op.name not in ALIASES, default=None):
                moved[cause] += size
            else:
                layer = suspects[0].origin.layer if suspects else step.row.layer
                others.append(Movement(layer, "copy", launch.output, size))
    return (*(Movement(op.origin.layer, op.name, repr(op.result), count) for op, count in moved.items()), *others)
