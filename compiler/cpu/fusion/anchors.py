"""Which ops get a kernel of ours. Each is the anchor of a stage, and the elementwise ops after it join that stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.elementwise import REDUCTIONS
from tosakit.compiler.cpu.codegen.expression import Expression, is_supported
from tosakit.compiler.cpu.codegen.rescale import Range
from tosakit.compiler.cpu.codegen.value import F32, I8
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.fusion.attention import find_attention
from tosakit.compiler.cpu.kernels.attention import Attention
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.dynamic import DynamicDense, rounded_input
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.matmul import Matmul
from tosakit.compiler.cpu.kernels.reduction import reduction_shape
from tosakit.compiler.cpu.kernels.resize import Resize
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.cpu.kernels.window import AveragePool, Depthwise, MaxPool
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Shape


@dataclass(frozen=True)
class Anchor:
    """`ops` give one value of `shape`. A reduction has no `build`, but the shape that it views its operand in."""

    ops: list[Op]
    shape: Shape
    build: Callable[[Sequence[Op], Tensor, Expression, Options], Stage] | None = None
    range: Range = (None, None)
    reduces: Shape = ()


def find_anchor(op: Op) -> Anchor | None:
    return _FINDERS[op.name][0](op) if _is_understood(op) else None


def _is_understood(op: Op) -> bool:
    if op.name not in _FINDERS or not is_supported(op.operands[0], op.result):
        return False
    attrs = op.attrs
    is_wide_enough = attrs.get("acc_type", F32).itemsize <= max(op.result.dtype.itemsize, 4)
    return set(attrs) <= set(_FINDERS[op.name][1]) and is_wide_enough


def reads_compact(op: Op, position: int) -> bool:
    """Whether the op's kernel takes this operand as the model stores it."""
    if op.name == "tosa.gather":
        return position == 0 and Weights.of_table(op.operands[0]) is not None
    has_weights = op.name in ("tosa.conv2d", "tosa.depthwise_conv2d", "tosa.matmul")
    return has_weights and position == 1 and _is_understood(op) and _convolution(op) is not None


def _has_computed_input(op: Op) -> bool:
    return View.of(op.operands[0]).constant is None


def _convolution(op: Op) -> Anchor | None:
    weights = Weights.of(op)
    if weights is None or not _has_computed_input(op):
        return None
    if (rounded := rounded_input(op, weights)) and rounded.zero_point is None:
        return Anchor([op], op.result.shape, partial(DynamicDense, weights=weights, rounded=rounded))
    channels = op.operands[0].shape[-1]
    if op.name != "tosa.depthwise_conv2d" or channels == 1:
        return Anchor([op], op.result.shape, partial(Convolution, weights=weights), weights.range)
    if channels == weights.shape[0]:
        return Anchor([op], op.result.shape, partial(Depthwise, weights=weights), weights.range)
    return None


def _matmul(op: Op) -> Anchor | None:
    anchor = _convolution(op)
    if anchor or op.result.dtype != F32:
        return anchor
    if attention := find_attention(op):
        return Anchor(attention[0], op.result.shape, partial(Attention, operands=attention[1]))
    return Anchor([op], op.result.shape, Matmul)


def _pool(op: Op) -> Anchor | None:
    source, attrs = op.operands[0], op.attrs
    if not _has_computed_input(op):
        return None
    if op.name == "tosa.max_pool2d":
        return Anchor([op], op.result.shape, MaxPool)
    if any(zero_point.constant is None for zero_point in op.operands[1:]) or source.dtype == np.int64:
        return None
    if source.dtype.kind == "f" and attrs["kernel"] == source.shape[1:3] and not any(attrs["pad"]):
        return _reduction_of([op], 1, 2)
    return Anchor([op], op.result.shape, AveragePool)


def _resize(op: Op) -> Anchor | None:
    if not _has_computed_input(op) or any(operand.constant is None for operand in op.operands[1:]):
        return None
    is_scaled = op.operands[0].dtype == I8 and op.attrs["mode"] == "BILINEAR"
    units = int(np.prod(op.operands[1].numpy()[::2]))
    return Anchor([op], op.result.shape, Resize, (-128 * units, 127 * units) if is_scaled else (None, None))


def is_row_reduction(op: Op) -> bool:
    """These are part of an expression, not anchors."""
    return op.name in REDUCTIONS and op.attrs["axis"] == op.result.rank - 1 and is_supported(op.result)


def _reduction(op: Op) -> Anchor | None:
    """Reductions of one kind over neighbouring axes are done at once."""
    if is_row_reduction(op):
        return None
    ops, first, last = [op], op.attrs["axis"], op.attrs["axis"]
    while op.name != "tosa.argmax" and (earlier := ops[0].operands[0].producer) and earlier.name == op.name:
        attrs = earlier.attrs
        if len(earlier.result.users) > 1 or attrs["axis"] not in (first - 1, last + 1):
            break
        if attrs.get("nan_mode") != op.attrs.get("nan_mode") or earlier.mlir.block != op.mlir.block:
            break
        ops, first, last = [earlier, *ops], min(first, attrs["axis"]), max(last, attrs["axis"])
    return _reduction_of(ops, first, last)


def _reduction_of(ops: list[Op], first_axis: int, last_axis: int) -> Anchor:
    outer, count, inner = reduction_shape(ops[0].operands[0].shape, first_axis, last_axis)
    return Anchor(ops, (outer, 1, inner), reduces=(outer, count, inner))


_CONVOLUTION_ATTRIBUTES = ("acc_type", "dilation", "local_bound", "pad", "stride")
# Each op's finder, and the attributes that its kernel honours. An op with any other gets no kernel.
_FINDERS: dict[str, tuple[Callable[[Op], Anchor | None], tuple[str, ...]]] = {
    "tosa.argmax": (_reduction, ("axis", "nan_mode")),
    "tosa.avg_pool2d": (_pool, ("acc_type", "kernel", "pad", "stride")),
    "tosa.conv2d": (_convolution, _CONVOLUTION_ATTRIBUTES),
    "tosa.depthwise_conv2d": (_convolution, _CONVOLUTION_ATTRIBUTES),
    "tosa.gather": (lambda op: Anchor([op], op.result.shape, Gather), ()),
    "tosa.matmul": (_matmul, ()),
    "tosa.max_pool2d": (_pool, ("kernel", "nan_mode", "pad", "stride")),
    "tosa.resize": (_resize, ("mode",)),
    **dict.fromkeys(REDUCTIONS, (_reduction, ("axis", "nan_mode"))),
}
