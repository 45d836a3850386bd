"""Replacing the ops that have kernels with dispatches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from tosakit.compiler.cpu.codegen.library import Library
from tosakit.compiler.cpu.codegen.pool import POOL_BYTES, Pool
from tosakit.compiler.cpu.fusion.stages import fuse, has_effects, operands_within
from tosakit.compiler.cpu.kernels.gather import tie_embeddings
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.cpu.plan import flow
from tosakit.compiler.cpu.plan.accounting import work_of
from tosakit.compiler.cpu.plan.dispatch import build_dispatch
from tosakit.compiler.cpu.plan.schedule import MAX_BINDINGS, Phase, schedule
from tosakit.compiler.cpu.plan.tuning import Tuner
from tosakit.compiler.cpu.plan.work import Work
from tosakit.compiler.tosa import Block, Op, Tensor

_MIN_PARALLEL_CYCLES = 30_000  # less does not pay for moving the data between cores


@dataclass(frozen=True)
class Launch:
    """A dispatch that has been put in the module."""

    symbol: str
    stages: list[str]
    workers: int
    work: list[Work]


class Lowering:
    """With `merge`, kernels that follow each other share a dispatch. The old ops stay until `finish`."""

    def __init__(self, options: Options, merge: bool, tuner: Tuner | None = None) -> None:
        self.launches: list[Launch] = []
        self.pools: list[Pool] = []
        self._options, self._merge, self._tuner = options, merge, tuner
        self._library = Library(options.machine)
        self._values: dict[Tensor, ir.Value] = {}
        self._replaced: list[Op] = []
        self._readers: dict[Pool, list[ir.Operation]] = defaultdict(list)

    def lower_block(self, block: Block) -> None:
        old = block.ops
        *steps, terminator = fuse(block, self._options)
        assert isinstance(terminator, Op)
        tie_embeddings([step for step in steps if isinstance(step, Stage)])
        uses = Counter(x for step in (*steps, terminator) for x in {*_reads(step), *_writes(step)})
        for stages, ops in _rounds(steps):
            phases = schedule(stages, uses, self._options)
            if self._tuner:
                self._tuner.tune(phases)
            with ir.InsertionPoint(terminator.mlir):
                for batch in self._batches(phases, uses):
                    self._launch(batch, uses)
            for op in ops:
                op.mlir.move_before(terminator.mlir)
                for region in op.regions:
                    self.lower_block(region)
        kept = {terminator, *(step for step in steps if isinstance(step, Op))}
        self._replaced += [op for op in old if op not in kept]

    def finish(self, module: ir.Module) -> None:
        for tensor, value in self._values.items():
            tensor.mlir.replace_all_uses_with(value)
        for pool, readers in self._readers.items():
            flow.attach_weights(module, pool, readers)
        _erase(self._replaced)
        if self._library:
            self._library.add_to(module)

    def _batches(self, phases: Sequence[Phase], uses: Counter[Tensor]) -> Iterator[list[Phase]]:
        batch: list[Phase] = []
        bound: Counter[Tensor] = Counter()  # touches of the tensors that come from outside, or are needed there
        written: set[Tensor] = set()
        weight_bytes = 0
        for phase in phases:
            touched = Counter(x for stage in phase.stages for x in stage.tensors)
            outputs = {x for stage in phase.stages for x in stage.outputs}
            added = sum(stage.weight_bytes for stage in phase.stages)
            written |= outputs
            bound = Counter({x: n for x, n in (bound + touched).items() if n < uses[x] or x not in written})
            if batch and (not self._merge or len(bound) > MAX_BINDINGS or weight_bytes + added > POOL_BYTES):
                yield batch
                batch, bound, written, weight_bytes = [], touched, outputs, 0
            batch.append(phase)
            weight_bytes += added
        if batch:
            yield batch

    def _launch(self, phases: list[Phase], uses: Counter[Tensor]) -> None:
        stages = [stage for phase in phases for stage in phase.stages]
        touched = Counter(x for stage in stages for x in stage.tensors)
        written = {x for stage in stages for x in stage.outputs}
        outputs = [x for x, count in touched.items() if x in written and count < uses[x]]
        inputs = [x for x in touched if x not in written or x in self._values]
        is_parallel = sum(phase.cycles for phase in phases if len(phase.tasks) > 1) >= _MIN_PARALLEL_CYCLES
        workers = min(self._options.threads, max(len(phase.tasks) for phase in phases)) if is_parallel else 1
        dispatch = build_dispatch(self._library, self.pools, phases, inputs, outputs, workers)
        locations = [op.mlir.location for stage in stages for op in stage.ops]
        with ir.Location.fused(locations) if locations else ir.Location.unknown():
            op, values = flow.launch(dispatch, [self._values.get(x) or x.mlir for x in inputs])
        self._readers[dispatch.pool].append(op)
        self._values.update(zip(outputs, values, strict=True))
        work = list(map(work_of, phases))
        self.launches.append(Launch(dispatch.symbol, [stage.name for stage in stages], workers, work))


def _reads(step: Stage | Op) -> list[Tensor]:
    return list(operands_within(step)) if isinstance(step, Op) else step.inputs


def _writes(step: Stage | Op) -> list[Tensor]:
    return step.results if isinstance(step, Op) else step.outputs


def _rounds(steps: Sequence[Stage | Op]) -> list[tuple[list[Stage], list[Op]]]:
    """Stages and IREE's ops by turns, in as few turns as their dependencies allow."""
    rounds: list[tuple[list[Stage], list[Op]]] = []
    ready: dict[Tensor, int] = {}  # stages have the even turns, ops the odd ones
    last_effect = 0
    for step in steps:
        is_op = isinstance(step, Op)
        turn = max((ready.get(x, 0) for x in (*_reads(step), *_writes(step))), default=0)
        if isinstance(step, Op) and has_effects(step):
            turn = last_effect = max(turn, last_effect)
        turn += turn % 2 != is_op
        ready.update(dict.fromkeys(_writes(step), turn))
        rounds += [([], []) for _ in range(turn // 2 + 1 - len(rounds))]
        if isinstance(step, Op):
            rounds[turn // 2][1].append(step)
        else:
            rounds[turn // 2][0].append(step)
    return rounds


def _erase(ops: list[Op]) -> None:
    """Users first. Those in inner blocks come before the ops around them in the list, so it may take two sweeps."""
    while ops:
        used = []
        for op in reversed(ops):
            if any(next(iter(result.uses), None) is not None for result in op.mlir.results):
                used.append(op)
            else:
                op.mlir.erase()
        assert len(used) < len(ops), f"{used[0]} was replaced, but is still used"
        ops = used[::-1]
