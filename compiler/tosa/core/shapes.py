"""The shapes of each op's results, from its operands and attributes.

A rule's parameters are the op's operands and its attributes, so calling it also checks that the op has exactly those.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.types import Shape
from tosakit.runtime.base.errors import BuildError

Rule = Callable[..., Sequence[Shape]]
Sizes = Sequence[int]

UNARY = [
    *("abs", "bitwise_not", "ceil", "clz", "cos", "erf", "exp", "floor", "identity", "log", "logical_not"),
    *("reciprocal", "rsqrt", "sigmoid", "sin", "tanh"),
]
BINARY = [
    *("add", "sub", "intdiv", "pow", "equal", "greater", "greater_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("logical_and", "logical_or", "logical_xor", "logical_left_shift", "logical_right_shift"),
]


def infer(name: str, operands: Sequence[Tensor], attrs: dict[str, Any]) -> Sequence[Shape]:
    """As `RULES[name]`, with an error for operands or attributes that the op does not take."""
    try:
        shapes = RULES[name](*operands, **attrs)
        if min((size for shape in shapes for size in shape), default=1) > 0:
            return shapes
    except (TypeError, ValueError, LookupError, ArithmeticError):
        parameters = inspect.signature(RULES[name]).parameters.values()
        known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        if unknown := sorted(attrs.keys() - known):
            raise BuildError(f"tosa.{name} has no attribute {unknown[0]!r}; it has {known or 'none'}") from None
    raise BuildError(f"tosa.{name} cannot take the operands {list(operands)}{f' with {attrs}' if attrs else ''}")


def _broadcast(*operands: Tensor) -> list[Shape]:
    try:
        return [np.broadcast_shapes(*(x.shape for x in operands))]
    except ValueError:
        raise BuildError(f"cannot broadcast {' with '.join(map(repr, operands))}") from None


def _with_size(x: Tensor, axis: int, *size: int) -> Shape:
    if not 0 <= axis < x.rank:
        raise BuildError(f"{x} has no axis {axis}")
    return (*x.shape[:axis], *size, *x.shape[axis + 1 :])


def _window(x: Tensor, kernel: Sizes, pad: Sizes, stride: Sizes, dilation: Sizes, channels: int) -> list[Shape]:
    if min(*kernel, *stride, *dilation) < 1:
        raise BuildError(f"cannot slide a {list(kernel)} window by {list(stride)}, dilated {list(dilation)}")
    axes = zip(x.shape[1:-1], kernel, pad[::2], pad[1::2], stride, dilation, strict=True)
    sizes = [
        (size + before + after - (taps - 1) * gap - 1) // step + 1 for size, taps, before, after, step, gap in axes
    ]
    return [(x.shape[0], *sizes, channels)]


def _convolution(depthwise: bool) -> Rule:
    def rule(
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        input_zp: Tensor,
        weight_zp: Tensor,
        *,
        pad: Sizes,
        stride: Sizes,
        dilation: Sizes,
        acc_type: Any,
        local_bound: bool = False,
    ) -> list[Shape]:
        if x.shape[-1] != weight.shape[2 if depthwise else -1]:
            raise BuildError(f"cannot apply the weights {weight} to the input {x}")
        return _window(x, kernel_of(weight, depthwise), pad, stride, dilation, channels_of(weight, depthwise))

    return rule


def kernel_of(weight: Tensor, depthwise: bool) -> Shape:
    return weight.shape[:2] if depthwise else weight.shape[1:-1]


def channels_of(weight: Tensor, depthwise: bool) -> int:
    return weight.shape[2] * weight.shape[3] if depthwise else weight.shape[0]


def _transpose_conv2d(
    x: Tensor, weight: Tensor, *_: Tensor, out_pad: Sizes, stride: Sizes, acc_type: Any, local_bound: bool = False
) -> list[Shape]:
    if x.shape[-1] != weight.shape[-1]:
        raise BuildError(f"cannot apply the weights {weight} to the input {x}")
    axes = zip(x.shape[1:-1], weight.shape[1:-1], out_pad[::2], out_pad[1::2], stride, strict=True)
    sizes = [(size - 1) * step + before + after + taps for size, taps, before, after, step in axes]
    return [(x.shape[0], *sizes, weight.shape[0])]


def _matmul(a: Tensor, b: Tensor, a_zp: Tensor, b_zp: Tensor) -> list[Shape]:
    if (a.rank, b.rank) != (3, 3) or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise BuildError(f"cannot multiply {a} by {b}")
    return [(*a.shape[:2], b.shape[2])]


def _transpose(x: Tensor, *, perms: Sizes) -> list[Shape]:
    if sorted(perms) != list(range(x.rank)):
        raise BuildError(f"{list(perms)} is not a permutation of the axes of {x}")
    return [tuple(x.shape[axis] for axis in perms)]


def _reshape(x: Tensor, shape: Tensor) -> list[Shape]:
    sizes = shape.numpy().tolist()
    if math.prod(sizes) != x.size:
        raise BuildError(f"cannot reshape {x} to {sizes}")
    return [tuple(sizes)]


def _slice(x: Tensor, start: Tensor, size: Tensor) -> list[Shape]:
    firsts, sizes = start.numpy().tolist(), size.numpy().tolist()
    if any(not 0 <= first <= extent - count for first, count, extent in zip(firsts, sizes, x.shape, strict=True)):
        raise BuildError(f"a slice of size {sizes} at {firsts} does not lie within {x}")
    return [tuple(sizes)]


def _pad(x: Tensor, padding: Tensor, value: Tensor) -> list[Shape]:
    amounts = padding.numpy().reshape(x.rank, 2)
    if (amounts < 0).any():
        raise BuildError(f"padding of {amounts.tolist()} is negative")
    return [tuple(size + sum(pair) for size, pair in zip(x.shape, amounts.tolist(), strict=True))]


def _resize(x: Tensor, scale: Tensor, offset: Tensor, border: Tensor, *, mode: str) -> list[Shape]:
    ratios = scale.numpy().reshape(2, 2).tolist()
    axes = zip(x.shape[1:-1], ratios, offset.numpy().tolist(), border.numpy().tolist(), strict=True)
    sizes = [((size - 1) * up - shift + extra) // down + 1 for size, (up, down), shift, extra in axes]
    return [(x.shape[0], *sizes, x.shape[-1])]


def _rescale(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    input_zp: Tensor,
    output_zp: Tensor,
    *,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> list[Shape]:
    return [x.shape]


RULES: dict[str, Rule] = {
    **dict.fromkeys([*UNARY, "cast"], lambda x: [x.shape]),
    **dict.fromkeys(BINARY, lambda a, b: _broadcast(a, b)),
    **dict.fromkeys(["maximum", "minimum"], lambda a, b, *, nan_mode="": _broadcast(a, b)),
    **dict.fromkeys(
        ["reduce_all", "reduce_any", "reduce_product", "reduce_sum"], lambda x, *, axis: [_with_size(x, axis, 1)]
    ),
    **dict.fromkeys(["reduce_max", "reduce_min"], lambda x, *, axis, nan_mode="": [_with_size(x, axis, 1)]),
    **dict.fromkeys(["argmax", "argmin"], lambda x, *, axis, nan_mode="": [_with_size(x, axis)]),
    **dict.fromkeys(["conv2d", "conv3d"], _convolution(depthwise=False)),
    "apply_scale": lambda x, multiplier, shift, *, rounding_mode: _broadcast(x, multiplier, shift),
    "arithmetic_right_shift": lambda x, bits, *, round: _broadcast(x, bits),
    "avg_pool2d": lambda x, input_zp, output_zp, *, kernel, stride, pad, acc_type: _window(
        x, kernel, pad, stride, (1, 1), x.shape[-1]
    ),
    "clamp": lambda x, *, min_val, max_val, nan_mode="": [x.shape],
    "concat": lambda *parts, axis: [_with_size(parts[0], axis, sum(part.shape[axis] for part in parts))],
    "depthwise_conv2d": _convolution(depthwise=True),
    "fft2d": lambda real, imaginary, *, inverse, local_bound=False: [real.shape] * 2,
    "gather": lambda values, indices: [(*indices.shape, values.shape[2])],
    "matmul": _matmul,
    "max_pool2d": lambda x, *, kernel, stride, pad, nan_mode="": _window(x, kernel, pad, stride, (1, 1), x.shape[-1]),
    "mul": lambda a, b, shift: _broadcast(a, b),
    "negate": lambda x, input_zp, output_zp: [x.shape],
    "pad": _pad,
    "rescale": _rescale,
    "reshape": _reshape,
    "resize": _resize,
    "reverse": lambda x, *, axis: [_with_size(x, axis, x.shape[axis])],
    "rfft2d": lambda x, *, local_bound=False: [(*x.shape[:2], x.shape[2] // 2 + 1)] * 2,
    "scatter": lambda values, indices, updates: [values.shape],
    "select": lambda condition, a, b: _broadcast(condition, a, b),
    "slice": _slice,
    "table": lambda x, entries: [x.shape],
    "tile": lambda x, multiples: [tuple(a * b for a, b in zip(x.shape, multiples.numpy().tolist(), strict=True))],
    "transpose": _transpose,
    "transpose_conv2d": _transpose_conv2d,
}
