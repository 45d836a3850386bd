"""Finding the stages that may skip the rows which a call has padded.

Those rows are then left unwritten, so a stage may skip them only if every reader provably ignores them. The proof runs
backwards from the outputs. A tensor's element `i` is in row `i // stride % size`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tosakit.compiler.cpu.codegen.expression import Node, reshaped
from tosakit.compiler.cpu.codegen.views import View, dense_strides
from tosakit.compiler.cpu.fusion.steps import Check, Control
from tosakit.compiler.cpu.kernels.attention import Attention
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.elementwise import Map
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.matmul import Matmul
from tosakit.compiler.cpu.kernels.padded import PaddedAxis
from tosakit.compiler.cpu.kernels.reduction import Reduction
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.kernels.window import Window
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.module import Function
from tosakit.runtime.abi.launch import MOST_PADDED_AXES

# A view, and the stride of its base along which the reader ignores the padded rows, if there is one.
_Read = tuple[View, int | None]


def mark_padded_rows(function: Function, steps: Sequence[Stage | Control], results: Sequence[Tensor]) -> None:
    """For a function without state, all of which is in `steps`."""
    if not all(isinstance(step, Stage | Check) for step in steps):
        return
    stages, signature = [step for step in steps if isinstance(step, Stage)], function.signature
    for number, padding in enumerate(signature.padding[:MOST_PADDED_AXES]):
        inputs = {(function.arguments[i], _stride_of(function.arguments[i], axis)) for i, axis in padding.inputs}
        zeros = {function.arguments[i] for i, _ in padding.inputs if not signature.inputs[i].zero_point}
        position, axis = padding.inputs[0]
        cut = {results[i]: _stride_of(results[i], axis) for i, axis in padding.outputs}
        wanted = [*results, *(step.unless for step in steps if isinstance(step, Check))]
        if (size := signature.inputs[position].shape[axis]) > 1:
            _Proof(stages, PaddedAxis(number, size), inputs, zeros).mark([(View.whole(x), cut.get(x)) for x in wanted])


class _Proof:
    """The `inputs` are padded along these strides, and `zeros` are those whose padding is the number 0."""

    def __init__(
        self, stages: Sequence[Stage], axis: PaddedAxis, inputs: set[tuple[Tensor, int]], zeros: set[Tensor]
    ) -> None:
        self._stages, self._axis, self._size, self._inputs, self._zeros = stages, axis, axis.size, inputs, zeros
        writers = defaultdict(list)
        for stage in stages:
            for x in stage.outputs:
                writers[x].append(stage)
        self._writer = {x: first for x, (first, *others) in writers.items() if not others and _is_understood(first)}

    def mark(self, wanted: Sequence[_Read]) -> None:
        reads: dict[Tensor, list[_Read]] = defaultdict(list)
        for read in wanted:
            reads[read[0].base].append(read)
        for stage in reversed(self._stages):
            found: Iterable[_Read] = [(View.whole(x), None) for x in stage.inputs]
            if stage.output in self._writer:
                if stride := self._ignored(stage.output, reads[stage.output]):
                    stage.padded += (replace(self._axis, stride=_in_domain(stage, stride)),)
                found = self._reads(stage, stride, self._cut_short(stage))
            for read in found:
                reads[read[0].base].append(read)

    def _ignored(self, x: Tensor, reads: Sequence[_Read]) -> int | None:
        """The stride along which no reader needs the padded rows. The first row is never one of them."""
        axes = (stride for size, stride in zip(x.shape, dense_strides(x.shape), strict=True) if size % self._size == 0)
        for stride in [stride for _, stride in reads if stride] or axes:
            if all(own == stride or _stays_in_a_row(view, stride, self._size) for view, own in reads):
                return stride
        return None

    def _cut_short(self, stage: Stage) -> dict[int, int]:
        """Make a stage that runs along the padded axis stop at its end. Gives that axis's stride in those sources."""
        if isinstance(stage, Attention) and stage.length == self._size:
            # That is what the model computes on the real rows alone, whatever its mask.
            if self._is_padded(stage.keys, 1) and self._is_padded(stage.values, stage.channels):
                stage.padded_keys = self._axis
                return {1: 1, 2: stage.channels}
        elif isinstance(stage, Reduction) and stage.count == self._size and stage.kind == "tosa.reduce_sum":
            terms = stage.operand.root
            if terms.name == "tosa.mul" and any(self._is_zero(factor, stage.inner) for factor in terms.inputs):
                stage.padded_terms = self._axis
                return dict.fromkeys(range(len(stage.sources())), stage.inner)
        return {}

    def _reads(self, stage: Stage, stride: int | None, cut_short: dict[int, int]) -> Iterator[_Read]:
        """For a stage whose output has the padded axis at `stride`."""
        size = math.prod(stage.domain)
        sources = [view for view, _ in stage.sources()]
        operands = [reshaped(view, stage.domain) for view in stage.expression.views]
        parts = _independent_parts(stage, len(sources)) if stride else [1] * (len(sources) + len(operands))
        stride = _in_domain(stage, stride or 0)
        for position, (view, count) in enumerate(zip(sources + operands, parts, strict=True)):
            follows = stride and stride % (size // count) == 0
            own = cut_short.get(position) or (stride * view.size // size if follows else None)
            yield view, own and _stride_in_base(view, own, self._size)

    def _is_padded(self, view: View, stride: int) -> bool:
        """Whether the rows come from an input's padded ones, and do not just happen to be as many."""
        pending, seen = [(view.base, _stride_in_base(view, stride, self._size))], set()
        while pending:
            x, own = found = pending.pop()
            if found in self._inputs:
                return True
            if own and found not in seen and x in self._writer:
                seen.add(found)
                pending += [(view.base, each) for view, each in self._reads(self._writer[x], own, {})]
        return False

    def _is_zero(self, node: Node, stride: int) -> bool:
        """Whether it is an input's padding, but for casts and copies."""
        while node.name == "tosa.cast":
            node = node.inputs[0]
        if node.name != "load" or not node.view or not (own := _stride_in_base(node.view, stride, self._size)):
            return False
        x = node.view.base
        if isinstance(writer := self._writer.get(x), Map):
            return self._is_zero(writer.expression.root, own)
        return x in self._zeros and (x, own) in self._inputs


def _is_understood(stage: Stage) -> bool:
    kinds = Attention | Convolution | Gather | Map | Matmul | Reduction | Window
    return isinstance(stage, kinds) and stage.destination.is_whole


def _independent_parts(stage: Stage, sources: int) -> list[int]:
    """For each source and operand: in how many equal parts of the domain it is read, each from the same part of it."""
    batch, size = stage.domain[0], math.prod(stage.domain)
    rows = size // stage.domain[-1]
    operands = [rows if isinstance(stage, Map) and stage.reductions else size] * len(stage.expression.views)
    match stage:
        case Attention():
            return [batch if stage.operands.transposes_result else rows, batch, batch, *[1] * (sources - 3), *operands]
        case Convolution() if stage.y.is_pointwise and stage.x.is_pointwise:
            return [rows, *operands]
        case Gather():
            return [*[1] * (sources - 1), rows, *operands]
        case Matmul():
            return [rows, batch, *operands]
    return [batch] * sources + operands


def _in_domain(stage: Stage, stride: int) -> int:
    """A stage that ends in a reduction along its rows writes fewer elements than it loops over."""
    return stride * math.prod(stage.domain) // stage.output.size


def _stride_of(x: Tensor, axis: int) -> int:
    return dense_strides(x.shape)[axis]


def _stride_in_base(view: View, stride: int, size: int) -> int | None:
    """If the view's rows along `stride` are its base's rows along some stride, that one."""
    for axis, (count, step) in enumerate(zip(view.shape, dense_strides(view.shape), strict=True)):
        if stride % step == 0 and count % (stride // step * size) == 0:
            below = stride // step
            split = reshaped(view, (*view.shape[:axis], count // below // size, size, below, *view.shape[axis + 1 :]))
            own = split.strides[axis + 1]
            first = split.slice([0] * len(split.shape), (*split.shape[: axis + 1], 1, *split.shape[axis + 2 :]))
            return own if own > 0 and _stays_in_a_row(first, own, size) else None
    return None


def _stays_in_a_row(view: View, stride: int, size: int) -> bool:
    """In the first of its base."""
    period = stride * size
    reach = sum((count - 1) * (step % period) for count, step in zip(view.shape, view.strides, strict=True))
    return view.offset % period + reach < stride
