"""A whole `tosa.while_loop` as one stage. IREE takes over 10 µs for a trip, far more than a step of a small LSTM."""

from __future__ import annotations

from collections.abc import Sequence

from tosakit.compiler.cpu.codegen.expression import Expression, is_supported
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import Index
from tosakit.compiler.cpu.codegen.views import ALIASES, View
from tosakit.compiler.cpu.kernels.elementwise import Map, copy_of
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor

_FREE = (*ALIASES, "tosa.const", "tosa.const_shape", "tosa.yield")
_MAX_STAGES = 96
_MAX_TENSORS = 24
_MAX_WEIGHT_BYTES = 32 << 20
_MAX_SERIAL_CYCLES = 400_000  # a longer trip gains more from threads than it loses to IREE
_ASSUMED_TRIPS = 16


class Loop(Stage):
    """The carried tensors live in the loop's results, and all else that its stages write in scratch."""

    name = "loop"

    def __init__(self, op: Op, condition: Sequence[Stage], body: Sequence[Stage], options: Options) -> None:
        self._condition, self._body = list(condition), list(body)
        self._flag = View.of(op.regions[0].ops[-1].operands[0])
        self._first: list[Stage] = []
        self._last: list[Stage] = []
        self._homes: dict[Tensor, Tensor] = {}  # where a tensor of the regions is kept, unless in scratch
        test, step = op.regions
        for parts in zip(op.operands, test.arguments, step.arguments, step.ops[-1].operands, op.results, strict=True):
            self._carry(*parts, options)
        self._results = [stage.output for stage in self._first]
        ops = [op, *(each for stage in self._trip for each in stage.ops)]
        super().__init__(ops, op.results[0], Expression([], op.results[0], (1,), seed=op.results[0]), options)
        self.weight_bytes = sum(stage.weight_bytes for stage in self._trip)

    @classmethod
    def of(cls, op: Op, regions: Sequence[Sequence[Stage | Op]], options: Options) -> Loop | None:
        """None if it is better left to IREE. `regions` are the steps of the condition and of the body."""
        condition, body = ([step for step in steps if isinstance(step, Stage)] for steps in regions)
        needs_iree = any(isinstance(step, Op) and step.name not in _FREE for steps in regions for step in steps)
        if needs_iree or len(condition) + len(body) > _MAX_STAGES or not op.results or not is_supported(*op.results):
            return None
        loop = cls(op, condition, body, options)
        # Results are overwritten one by one, so none may be copied from another.
        is_safe = not any(loop._homes.get(x) in loop.outputs for stage in loop._last for x in stage.inputs)
        is_small = loop.outputs and len(loop.tensors) <= _MAX_TENSORS and loop.weight_bytes <= _MAX_WEIGHT_BYTES
        return loop if is_safe and is_small and (options.threads == 1 or loop._cycles <= _MAX_SERIAL_CYCLES) else None

    def _carry(
        self, initial: Tensor, tested: Tensor, current: Tensor, following: Tensor, result: Tensor, options: Options
    ) -> None:
        produced = View.dense(following).base
        if produced == current and not result.users:
            self._homes[tested] = self._homes[current] = View.dense(initial).base
            return
        self._homes[tested] = self._homes[current] = result
        self._first.append(copy_of(initial, View.whole(result), options))
        match [stage for stage in self._body if current in stage.inputs]:
            case [Map() as copy] if copy.output == produced and copy.moves_nothing and produced not in self._homes:
                self._body.remove(copy)  # which leaves the scatter after it to work in place
                self._homes[produced] = result
            case _ if produced != current:
                self._last.append(copy_of(following, View.whole(result), options))

    @property
    def outputs(self) -> list[Tensor]:
        return self._results

    @property
    def _trip(self) -> list[Stage]:
        return [*self._condition, *self._body, *self._last]

    @property
    def _cycles(self) -> float:
        return sum(stage.program().cycles for stage in self._trip)

    def sources(self) -> list[tuple[View, Rows | None]]:
        stages = [*self._first, *self._trip]
        read = [self._homes.get(x, x) for x in (self._flag.base, *(x for stage in stages for x in stage.inputs))]
        written = {x for stage in stages for x in stage.outputs}
        return [(View.whole(x), None) for x in read if x not in written]

    def program(self) -> Program:
        return Program(1, self._cycles * _ASSUMED_TRIPS, self._emit)

    def _emit(self, frame: Frame, _: Index) -> None:
        for tensor, home in self._homes.items():
            if home.constant is not None:
                frame.bind(tensor, frame.copy_of(home.constant))
            elif home in self.tensors:
                frame.bind(tensor, frame.address(View.whole(home), [0] * home.rank))
        for tensor in dict.fromkeys(x for stage in self._trip for x in stage.outputs):
            if tensor not in self._homes and tensor not in self.outputs:
                frame.bind(tensor, frame.scratch(tensor.size, tensor.dtype))
        _run(frame, self._first)
        with frame.code.repeat() as leave_unless:
            _run(frame, self._condition)
            flag = frame.placed(self._flag)
            leave_unless(frame.address(flag, [0] * len(flag.shape)).load())
            _run(frame, [*self._body, *self._last])


def _run(frame: Frame, stages: Sequence[Stage]) -> None:
    for program in (stage.program() for stage in stages):
        for item in frame.code.loop(0, program.items):
            program.emit(frame, item)
