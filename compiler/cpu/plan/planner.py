"""Making the plan of a module. That writes no code and edits no MLIR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tosakit.compiler.cpu.codegen.expression import is_supported
from tosakit.compiler.cpu.fusion.stages import fuse, has_effects
from tosakit.compiler.cpu.fusion.statements import Control, Move, Statement, Storage, in_line, reads_of, writes_of
from tosakit.compiler.cpu.kernels.gather import tie_embeddings
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.cpu.plan.least_memory import plan_least_memory
from tosakit.compiler.cpu.plan.memory import Layout, assign_memory, bytes_of
from tosakit.compiler.cpu.plan.padding import mark_padded_rows
from tosakit.compiler.cpu.plan.records import FunctionPlan, Instruction, Launch, Place, Plan, Region
from tosakit.compiler.cpu.plan.schedule import Phase, schedule
from tosakit.compiler.cpu.plan.tuning import Tuner
from tosakit.compiler.tosa import Block, Op, Tensor
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.frozen import frozen
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Function, Module

_MIN_PARALLEL_CYCLES = 30_000  # less does not pay for moving the data between cores


def initial_values(module: Module) -> dict[str, Tensor]:
    """Of each variable. TOSA leaves one without an initial value undefined, and ours start at zero."""
    values = {}
    for op in (op for op in Block(module.mlir.body).ops if op.name == "tosa.variable"):
        attributes = op.mlir.attributes
        shape, dtype = tuple(attributes["var_shape"]), types.dtype_of(attributes["type"].value)
        given = types.from_elements(attributes["initial_value"]) if "initial_value" in attributes else 0
        values[op.attrs["sym_name"]] = Tensor(np.broadcast_to(np.asarray(given, dtype), shape))
    return values


def make_plan(module: Module, options: Options, tuner: Tuner | None = None) -> Plan:
    options = options if options.target.has_threads else replace(options, threads=1)
    initial = initial_values(module)
    variables: dict[str, Tensor] = {name: Storage(x) for name, x in initial.items() if is_supported(x) and x.size}
    while True:
        fused = [_fuse_function(function, variables, options) for function in module.functions]
        # A variable that IREE touches anywhere is IREE's everywhere, which may leave more ops to it.
        left = [
            op
            for _, statements in fused
            for statement in statements
            if isinstance(statement, Op)
            for op in ops_within(statement)
        ]
        lost = variables.keys() & {op.attrs["name"] for op in left if op.name.startswith("tosa.variable")}
        if not lost:
            break
        variables = {name: x for name, x in variables.items() if name not in lost}

    offsets = list(accumulate((bytes_of(x, options.target.alignment) for x in variables.values()), initial=0))
    state = {x: Place(Region.STATE, offset) for x, offset in zip(variables.values(), offsets, strict=False)}
    planner = _Planner(state, options, tuner)
    functions = [planner.function(function, *each) for function, each in zip(module.functions, fused, strict=True)]
    reset = planner.launch([Move(initial[name], x, options) for name, x in variables.items()], [], [], [], [])
    return Plan(options, functions, {name: (x, state[x]) for name, x in variables.items()}, offsets[-1], reset)


def _fuse_function(
    function: Function, variables: Mapping[str, Tensor], options: Options
) -> tuple[list[Tensor] | None, list[Statement]]:
    """The statements, and the memory of the results if ours are all the statements."""
    if not function.is_public:  # IREE may call it from a region, where it keeps no order among our dispatches
        return None, list(function.ops)
    results: list[Tensor] = [Storage(x) for x in function.results]
    block = frozen(function)
    statements = fuse(block, results, variables, options)
    if any(isinstance(statement, Op) for statement in statements):
        return None, fuse(block, None, variables, options)
    return results, statements


class _Planner:
    def __init__(self, state: Mapping[Tensor, Place], options: Options, tuner: Tuner | None) -> None:
        self._state, self._options, self._tuner = state, options, tuner

    def function(self, function: Function, results: list[Tensor] | None, statements: list[Statement]) -> FunctionPlan:
        tie_embeddings([each for each in in_line(_ours(statements)) if isinstance(each, Stage)])
        if results is not None:
            arguments, line = function.arguments, in_line(statements)
            mark_padded_rows(function, line, results)
            return FunctionPlan(function, [self.launch(line, arguments, function.results, arguments, results)])
        turns = _turns(statements)
        last_use = {
            x: i
            for i, turn in enumerate(turns)
            for statement in turn
            for x in (*reads_of(statement), *writes_of(statement))
        }
        begun: set[Tensor] = set()
        parts: list[Launch | Op] = []
        for number, turn in enumerate(turns):
            written = dict.fromkeys(x for statement in turn for x in writes_of(statement) if x not in self._state)
            if ours := _ours(turn):
                read = dict.fromkeys(x for statement in ours for x in reads_of(statement) if x not in self._state)
                inputs = [x for x in read if x not in written]
                resumed = [x for x in written if x in begun]  # such as a concatenation with a part from IREE
                parts.append(self._between_ops(ours, inputs, resumed, [x for x in written if last_use[x] > number]))
            parts += [statement for statement in turn if isinstance(statement, Op)]
            begun.update(written)
        return FunctionPlan(function, parts)

    def _between_ops(
        self, statements: Sequence[Statement], inputs: list[Tensor], resumed: list[Tensor], outputs: list[Tensor]
    ) -> Launch:
        before, after = ([Storage(x) for x in tensors] for tensors in (resumed, outputs))
        first = [Move(old, x, self._options) for old, x in zip(before, resumed, strict=True)]
        last = [Move(x, new, self._options) for x, new in zip(outputs, after, strict=True)]
        return self.launch(
            in_line([*first, *statements, *last]), [*inputs, *resumed], outputs, [*inputs, *before], after
        )

    def launch(
        self,
        statements: Sequence[Stage | Control],
        inputs: list[Tensor],
        outputs: list[Tensor],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Launch:
        """The statements know the `inputs` as `sources`, and the `outputs` as `targets`."""
        every_stage = [statement for statement in statements if isinstance(statement, Stage)]
        fits_cache = sum(stage.weight_bytes for stage in every_stage) <= self._options.target.last_cache_bytes
        for stage in every_stage:
            stage.has_cached_weights = fits_cache
        arguments = {x: Place(Region.ARGUMENT, position) for position, x in enumerate([*sources, *targets])}
        arrange = plan_least_memory if self._options.target.is_microcontroller else _plan_for_speed
        program, places, arena_bytes = arrange(statements, {**self._state, **arguments}, set(sources), self._options)
        phases = [each for each in program if isinstance(each, Phase)]
        if self._tuner:
            self._tuner.tune(phases)
        is_parallel = sum(phase.cycles for phase in phases if len(phase.tasks) > 1) >= _MIN_PARALLEL_CYCLES
        workers = min(self._options.threads, max(len(phase.tasks) for phase in phases)) if is_parallel else 1
        return Launch(inputs, outputs, program, places, arena_bytes, workers)


def _plan_for_speed(
    statements: Sequence[Stage | Control],
    fixed: Mapping[Tensor, Place],
    read_only: Collection[Tensor],
    options: Options,
) -> Layout:
    uses = Counter(x for statement in statements if isinstance(statement, Stage) for x in {*statement.tensors})
    program: list[Instruction] = []
    stages: list[Stage] = []
    for statement in statements:
        if isinstance(statement, Stage):
            stages.append(statement)
        else:
            program += [*schedule(stages, uses, options), statement]
            stages = []
    return assign_memory(program + schedule(stages, uses, options), fixed, read_only)


def _ours(statements: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in statements if not isinstance(statement, Op)]


def _turns(statements: Sequence[Statement]) -> list[list[Statement]]:
    """Our statements and IREE's ops by turns, in as few turns as their dependencies allow. Ours have the even ones."""
    turns: list[list[Statement]] = []
    written: dict[Tensor, int] = {}
    read: dict[Tensor, int] = {}  # a variable is not overwritten before it has been read
    last_effect = 0
    for statement in statements:
        earlier = [written.get(x, 0) for x in (*reads_of(statement), *writes_of(statement))]
        turn = max([0, *earlier, *(read.get(x, 0) for x in writes_of(statement))])
        if isinstance(statement, Op) and has_effects(statement):
            turn = last_effect = max(turn, last_effect, len(turns) - 1 if statement is statements[-1] else 0)
        turn += turn % 2 != isinstance(statement, Op)
        written.update(dict.fromkeys(writes_of(statement), turn))
        read.update({x: max(turn, read.get(x, 0)) for x in reads_of(statement)})
        turns += [[] for _ in range(turn + 1 - len(turns))]
        turns[turn].append(statement)
    return turns
