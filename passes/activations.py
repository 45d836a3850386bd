"""Bringing bounded activations into one clamp, which a back end applies inside the kernel before it."""

from __future__ import annotations

import numpy as np

from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import made_by, uniform_value

_BOUNDING = ("tosa.clamp", "tosa.maximum", "tosa.minimum")


@rule(*_BOUNDING)
def fuse_activations(op: Op) -> Tensor:
    """Fuse clamps, and maximums and minimums with a number, into a single clamp.

    minimum(maximum(x, 0), 6)  ->  clamp(x, 0, 6)
    """
    if (outer := _as_clamp(op)) is None:
        return decline("it is not a clamp that TOSA can express, with NaN kept as NaN")
    x, low, high = outer
    before = made_by(x, *_BOUNDING)
    if before and len(x.users) == 1 and (inner := _as_clamp(before)):
        source, *bounds = inner
        return tosa.clamp(source, *(min(max(bound, low), high) for bound in bounds))
    fused = tosa.clamp(x, low, high)
    if op.name == "tosa.clamp" and fused != x:
        return decline("it follows no clamp that it alone reads")
    return fused


def _as_clamp(op: Op) -> tuple[Tensor, float, float] | None:
    attrs, y = op.attrs, op.result
    if attrs.get("nan_mode") == "IGNORE" or not (y.dtype.kind == "f" or y.dtype in (np.int8, np.int16)):
        return None
    if op.name == "tosa.clamp":
        return op.operands[0], attrs["min_val"], attrs["max_val"]
    for x, limit in (op.operands, op.operands[::-1]):
        value = uniform_value(limit)
        if value is not None and not np.isnan(value) and x.shape == y.shape:
            return (x, value.item(), np.inf) if op.name == "tosa.maximum" else (x, -np.inf, value.item())
    return None
