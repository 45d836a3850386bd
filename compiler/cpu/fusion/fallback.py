"""The last resort for what no kernel takes: products with computed weights or in float64, and constant images."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.cpu.fusion.anchors import find_anchor
from tosakit.compiler.lowerings import patches
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.rewriting import Pattern
from tosakit.compiler.tosa.core.traits import CONVOLUTIONS
from tosakit.compiler.tosa.patterns import compact

_MOST_STORED_TERMS = 1 << 22


def _computed_image(op: Op) -> Tensor | None:
    """A window reads its image from the arena, so a constant one is copied there, by an op that never folds."""
    x, *others = op.operands
    if not compact.is_constant(x):
        return None
    return tosa.rebuild(op, [*tosa.custom("bitcast", [x], [(x.shape, x.dtype)]), *others])


def _convolution_as_matmul(op: Op) -> Tensor | None:
    if find_anchor(op) or op.result.dtype.itemsize < 4 or any(x.constant is None for x in op.operands[3:]):
        return None
    return patches.convolve_as(op) + op.operands[2]


def _matmul_as_sum(op: Op) -> Tensor | None:
    """The terms of a single product are never stored, as the sum computes them. Those of a batch are."""
    a, b = op.operands[:2]
    if a.dtype != "float64":
        return None
    parts = a.shape[0] if a.size * b.shape[2] > _MOST_STORED_TERMS else 1
    pairs = zip(tosa.split(a, parts, 0), tosa.split(b, parts, 0), strict=True)
    return tosa.concat([tosa.reduce_sum(left[..., None] * right[:, None], 2) for left, right in pairs], 0)


FALLBACKS = [
    Pattern(_computed_image, [*CONVOLUTIONS, "tosa.avg_pool2d", "tosa.max_pool2d", "tosa.resize"]),
    Pattern(_convolution_as_matmul, CONVOLUTIONS),
    Pattern(_matmul_as_sum, ["tosa.matmul"]),
]
