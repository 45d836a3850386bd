"""Finding the rows past a length that no result depends on, so that stages may skip them.

Those rows are then left unwritten, so every reader must provably ignore them. The proof runs backwards from the two
places where a length shows: an output that is cut to one, and a select that hides what lies past one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tosakit.compiler.cpu.codegen.elementwise import REDUCTIONS
from tosakit.compiler.cpu.codegen.expression import Expression, Node, reshaped
from tosakit.compiler.cpu.codegen.views import View, dense_strides
from tosakit.compiler.cpu.fusion.statements import Control, Move, Storage
from tosakit.compiler.cpu.kernels.attention import Attention
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.dynamic import DynamicDense
from tosakit.compiler.cpu.kernels.elementwise import Map
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.matmul import Matmul
from tosakit.compiler.cpu.kernels.padded import PaddedAxis, length_behind
from tosakit.compiler.cpu.kernels.reduction import Reduction
from tosakit.compiler.cpu.kernels.resize import Resize
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.kernels.window import Window
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.module import Function
from tosakit.compiler.tosa.lengths.mixing import identity_of

Axes = list[PaddedAxis]
_Read = tuple[View, Axes]  # and the axes of the view whose padding the reader ignores

_UNDERSTOOD = (Attention, Convolution, DynamicDense, Gather, Map, Matmul, Reduction, Resize, Window)


def mark_padded_rows(function: Function, steps: Sequence[Stage | Control], results: Sequence[Tensor]) -> None:
    """For a function all of which is in `steps`, which write its `results`."""
    stages, signature = [step for step in steps if isinstance(step, Stage)], function.signature
    cut: dict[Tensor, Axes] = {y: [] for y in results}
    for (position, axis), length in zip(signature.cuts, function.results[len(signature.outputs) :], strict=True):
        y = results[position]
        cut[y].append(PaddedAxis(reshaped(View.of(length), (1,)), y.shape[axis], dense_strides(y.shape)[axis]))
    known = [axis for stage in stages for each in _expressions(stage) for axis in map(_hidden_by, each.nodes) if axis]
    if known := [*known, *(axis for axes in cut.values() for axis in axes)]:
        _Proof(stages, cut, known).mark()


class _Proof:
    def __init__(self, stages: Sequence[Stage], cut: dict[Tensor, Axes], known: Axes) -> None:
        self._stages, self._results = stages, cut.keys()
        self._lengths = list(dict.fromkeys(replace(axis, stride=1) for axis in known))
        self._last_write = {x: turn for turn, stage in enumerate(stages) for x in stage.outputs}
        self._first_read = {x: turn for turn, stage in reversed(list(enumerate(stages))) for x in stage.inputs}
        self._reads: dict[Tensor, list[_Read]] = defaultdict(list, {y: [(View.whole(y), cut[y])] for y in cut})

    def mark(self) -> None:
        for turn, stage in reversed(list(enumerate(self._stages))):
            ignored = self._ignored(stage) if isinstance(stage, _UNDERSTOOD) else []
            if not isinstance(stage, Move):  # which is mostly dropped
                stage.padded = tuple(axis for axis in ignored if self._is_ready(axis, turn))
            cut_short = _terms_to_leave_out(stage)
            if cut_short and self._is_ready(cut_short, turn):
                stage.padded_terms = cut_short
            for view, axes in _reads(stage, ignored):
                self._reads[view.base].append((view, list(_in_base(view, axes))))

    def _is_ready(self, axis: PaddedAxis, turn: int) -> bool:
        """Whether the length is in memory by then."""
        x = axis.length.base
        return x.constant is None and self._last_write.get(x, turn if x.producer else -1) < turn

    def _ignored(self, stage: Stage) -> Axes:
        """The axes of the stage's domain along which no reader needs the padding."""
        x, reads = stage.output, self._reads[stage.output]
        outlives_its_readers = isinstance(x, Storage) and x not in self._results
        if not reads or outlives_its_readers or self._first_read.get(x, math.inf) <= self._last_write[x]:
            return []
        axes = [axis for _, own in reads for axis in own]
        for size, stride in zip(x.shape, dense_strides(x.shape), strict=True):  # for readers of a first row alone
            axes += [replace(axis, stride=stride) for axis in self._lengths if size % axis.size == 0]
        axes = [
            axis
            for axis in dict.fromkeys(axes)
            if axis.size > 1 and all(axis in own or _stays_in_a_row(view, axis) for view, own in reads)
        ]
        spread = math.prod(stage.domain) // stage.destination.size  # a stage that ends in a reduction writes less
        return [replace(axis, stride=axis.stride * spread) for axis in _in_view(stage.destination, axes)]


def _expressions(stage: Stage) -> list[Expression]:
    inner = [stage.scores] if isinstance(stage, Attention) else [stage.operand] if isinstance(stage, Reduction) else []
    return [stage.expression, *inner]


def _hidden_by(node: Node) -> PaddedAxis | None:
    """The axis along which a select drops its first choice past a length."""
    mask = node.inputs[0].view if node.name == "tosa.select" and node.inputs[0].name == "load" else None
    if mask is None or mask.offset or (length := length_behind(mask.base)) is None:
        return None
    match [axis for axis, size in enumerate(mask.shape) if size > 1 and mask.strides[axis]]:
        case [axis] if mask.strides[axis] == 1:
            return PaddedAxis(length, mask.shape[axis], dense_strides(mask.shape)[axis])
    return None


def _terms_to_leave_out(stage: Stage) -> PaddedAxis | None:
    """The axis that a stage sums along, if what lies past its length changes nothing."""
    if isinstance(stage, Attention):
        root, along, fill = stage.scores.root, (stage.length, 1), -math.inf
    elif isinstance(stage, Reduction) and stage.kind in REDUCTIONS:
        root, along = stage.operand.root, (stage.count, stage.inner)
        fill = identity_of(stage.kind.removeprefix("tosa."), root.dtype)
    else:
        return None
    axis = _hidden_by(root)
    is_neutral = axis and root.inputs[2].name == "number" and root.inputs[2].attrs["number"] == fill
    return axis if axis and is_neutral and (axis.size, axis.stride) == along else None


def _reads(stage: Stage, ignored: Axes) -> Iterator[_Read]:
    """For a stage whose results past these axes of its domain do not matter."""
    size, batch = math.prod(stage.domain), stage.domain[0]
    rows = size // stage.domain[-1]

    def following(parts: int, count: int) -> Axes:
        """Of `count` elements, where each of so many equal parts of the domain reads the same part of them."""
        return [replace(x, stride=x.stride * count // size) for x in ignored if x.stride % (size // parts) == 0]

    yield from _operands(stage.expression, ignored)
    sources = [view for view, _ in stage.sources()]
    parts = [batch] * len(sources)
    match stage:
        case Attention():
            rows = batch if stage.operands.transposes_result else rows
            in_order = list(stage.operands.row_order) == sorted(stage.operands.row_order)
            yield from _operands(stage.scores, following(rows if in_order else 1, math.prod(stage.scores.shape)))
            keys = [stage.padded_terms] if stage.padded_terms else []
            yield stage.queries, following(rows, stage.queries.size)
            yield stage.keys, following(batch, stage.keys.size) + keys
            yield stage.values, following(batch, stage.values.size) + [replace(x, stride=stage.channels) for x in keys]
            return
        case Reduction():
            yield from _operands(stage.operand, following(stage.outer, math.prod(stage.operand.shape)))
            return
        case Convolution() if stage.y.is_pointwise and stage.x.is_pointwise:
            parts = [rows]
        case DynamicDense():
            parts = [rows] * len(sources)
        case Gather():
            parts[-1] = rows
        case Matmul():
            parts[0] = rows
    for view, count in zip(sources, parts, strict=True):
        yield view, following(count, view.size)


def _operands(expression: Expression, ignored: Axes) -> Iterator[_Read]:
    """A value's padding is ignored if it is by each of its users."""
    found = {expression.root: ignored}
    for node in reversed(expression.nodes):
        axes = found[node]
        if node.name in REDUCTIONS:
            axes = [axis for axis in axes if axis.stride % expression.shape[-1] == 0]
        elif node.name == "load" and node.view:
            yield node.view, axes
        for position, operand in enumerate(node.inputs):
            own = [*axes, hidden] if position == 1 and (hidden := _hidden_by(node)) else axes
            found[operand] = [axis for axis in found.get(operand, own) if axis in own]


def _in_base(view: View, axes: Iterable[PaddedAxis]) -> Iterator[PaddedAxis]:
    """Those axes of a view that are axes of its base too, as its base has them."""
    for axis in axes:
        for position, (count, step) in enumerate(zip(view.shape, dense_strides(view.shape), strict=True)):
            if axis.stride % step == 0 and count % ((below := axis.stride // step) * axis.size) == 0:
                outer, inner = (*view.shape[:position], count // below // axis.size), view.shape[position + 1 :]
                split = reshaped(view, (*outer, axis.size, below, *inner))
                own = replace(axis, stride=split.strides[position + 1])
                if own.stride > 0 and _stays_in_a_row(
                    split.slice([0] * len(split.shape), (*outer, 1, below, *inner)), own
                ):
                    yield own
                break


def _in_view(view: View, axes: Axes) -> Iterator[PaddedAxis]:
    """The other way round."""
    if view.is_whole:
        yield from axes
        return
    for axis in axes:
        for step, stride in zip(dense_strides(view.shape), view.strides, strict=True):
            own = replace(axis, stride=axis.stride // stride * step) if stride > 0 else None
            if own and own.stride and axis in _in_base(view, [own]):
                yield own
                break


def _stays_in_a_row(view: View, axis: PaddedAxis) -> bool:
    """In the first of its base."""
    period = axis.stride * axis.size
    reach = sum((count - 1) * (step % period) for count, step in zip(view.shape, view.strides, strict=True))
    return view.offset % period + reach < axis.stride
