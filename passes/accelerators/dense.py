"""Dense layers whose exact rounding takes a long multiplication, as a convolution and one rescale."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns.formula import Formula
from tosakit.passes import Op, Tensor, approximate, decline, rule, tosa
from tosakit.passes.accelerators.rescales import before_saturation, with_number
from tosakit.passes.matching import before_reshapes, made_by

_LONG = 12  # ops
_LINEAR_UP_TO = 1 << 28  # results before saturation


@rule("tosa.cast")
def plain_dense(op: Op) -> Tensor:
    """Turn a dense layer that multiplies its sums by a double, digit by digit, into a convolution and a rescale.

    The scale is read off the formula by evaluating it. An int16 layer also has a product for each byte of its input.
    """
    unsaturated = before_saturation(op)
    formula = None if unsaturated is None else Formula.ending_at(op)
    if formula is None or len(formula.work) < _LONG:
        return decline("it does not end a long formula")
    products = [product for x in formula.inputs if (product := made_by(x, "tosa.conv2d"))]
    if len(products) != len(formula.inputs) or len({product.result.shape for product in products}) != 1:
        return decline("the formula does not start at convolutions; run matmul-to-conv2d first")
    channels = products[0].result.shape[-1]
    if any(shape[-1] != np.prod(shape) or shape[-1] != channels for shape in formula.channel_shapes):
        return decline("its constants vary along another axis than the channels")
    if len(products) == 1:
        total, largest, bits = products[0].result, (1 << 31) - 1, 31
        places = {total: (0, -1)}
    else:
        high, low = sorted(products, key=lambda product: product.operands[3].numpy().item(), reverse=True)[:2]
        total, largest, bits = _joined(products, high, low), (1 << 37) - 1, 15
        places = {high.result: (8, -1), low.result: (0, 255)}

    def evaluate(sums: Array, until: Tensor | None = unsaturated) -> Array:
        return formula({x: sums >> place & mask for x, (place, mask) in places.items()}, until).astype(np.int64)

    zero_point = int(evaluate(np.zeros((1, channels), np.int64))[0, 0])
    scales = _slopes(lambda sums: evaluate(sums) - zero_point, np.full(channels, largest))
    shift = np.clip(bits - np.frexp(scales)[1], 2, 62)
    multiplier = np.minimum(np.rint(scales * 2.0**shift), (1 << bits) - 1).astype(np.int64)
    if np.ptp(scales) == 0:
        multiplier, shift = multiplier[:1], shift[:1]
    dtype = op.result.dtype
    if zero_point and dtype != np.int8:
        return decline("an int16 rescale takes no zero point")
    reach = np.minimum(2.0 ** (8 * dtype.itemsize) / np.maximum(scales, 2.0**-62), largest)
    probes = np.rint(np.linspace(-1, 1, 129)[:, None] * reach).astype(np.int64)
    plain = tosa.rescale(tosa.const(probes, total.dtype), multiplier, shift, dtype, output_zp=zero_point)
    if np.abs(plain.numpy() - evaluate(probes, None)).max() > 1:
        return decline("the formula is not a multiplication")
    approximate(op, f"a rescale with a {bits + 1}-bit multiplier", 1)
    return tosa.rescale(total, multiplier, shift, dtype, output_zp=zero_point).reshape(op.result.shape)


def _joined(products: list[Op], high: Op, low: Op) -> Tensor:
    """One convolution of the int16 whose two bytes these multiply by the same weights."""
    casts = [made_by(before_reshapes(product.operands[0]), "tosa.cast") for product in (high, low)]
    names = ("tosa.arithmetic_right_shift", "tosa.bitwise_xor")
    upper, lower = (cast and with_number(cast.operands[0], name) for cast, name in zip(casts, names, strict=True))
    zero_points = [product.operands[3].numpy().item() for product in products]
    if not upper or not lower or (upper[1], lower[1], sorted(zero_points)) != (8, 128, [-128, 0]):
        return decline("the convolutions do not read the two bytes of an int16")
    weights, weight_zp = high.operands[1].numpy(), high.operands[4].numpy().item()
    if before_reshapes(upper[0]) != before_reshapes(lower[0]) or not np.array_equal(weights, low.operands[1].numpy()):
        return decline("the convolutions have different inputs or weights")
    bias = 256 * high.operands[2].numpy().astype(np.int64) + low.operands[2].numpy()
    window = {key: high.attrs[key] for key in ("stride", "dilation", "pad")}
    x = upper[0].reshape(high.operands[0].shape)
    return tosa.conv2d(x, weights, tosa.const(bias, tosa.INT48), weight_zp=weight_zp, **window)


def _slopes(rounded: Callable[[Array], Array], largest: Array) -> Array:
    """For `round(sums * slope)`: a step from one result to the next, far from zero, tells the slope to many digits."""
    level = np.minimum(rounded(largest[None])[0], _LINEAR_UP_TO)
    below, above = np.zeros_like(largest), largest
    while (above - below).max() > 1:
        probes = below + (above - below) * np.arange(1, 64)[:, None] // 64
        reached = rounded(probes) >= level
        below, above = np.where(reached, below, probes).max(0), np.where(reached, probes, above).min(0)
        below = np.minimum(below, above)
    return np.asarray(np.where(level > 0, (level - 0.5) / np.maximum(above - 0.5, 0.5), 0))
