"""Resizing an axis by interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, padded, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, numbers, shape_in
from tosakit.compiler.lowerings import indexing, resampling
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base import limits

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel at a distance of up to 1, and of 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        ((distance - 5) * distance + 8) * distance - 4
    ) * a


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    start: float  # of the region, as a share of the axis
    end: float

    def coordinates(self, transformation: str, dtype: Any = np.float64) -> Array:
        """Where in the input each output lies."""
        at, scale, last = arange(sizes.high(self.new)).numpy().astype(dtype), dtype(self.scale), self.new - 1
        centred: Array = (at + 0.5) / scale - 0.5
        if transformation in ("half_pixel", "asymmetric", "tf_half_pixel_for_nn"):  # which need neither size
            return centred if transformation == "half_pixel" else (at + 0.5 * (transformation != "asymmetric")) / scale
        if transformation == "pytorch_half_pixel":
            return centred * bool(last)
        old, last = int(self.old), int(last)
        shares = at / last if last else at + 0.5
        return {
            "half_pixel_symmetric": centred + (old - (last + 1) / scale) / 2,
            "align_corners": at * (old - 1) / max(last, 1),
            "tf_crop_and_resize": (self.start + shares * (self.end - self.start)) * (old - 1),
        }[transformation]

    @property
    def last(self) -> int:
        """Of the input's positions. In a shorter call, `take` clamps to the true one."""
        return sizes.high(self.old) - 1

    def line(self, wanted: Array, *, nearest: bool) -> tuple[int, int, int] | None:
        """The terms with which TOSA's own op samples at `wanted`."""
        old, new = sizes.bounds([self.old, self.new])
        if sizes.varies(self.old, self.new) and (self.scale % 1 or old < 4):  # then the bound may not show the pattern
            return None
        for n, d, start in (
            (2 * new, 2 * old, old - new),
            (2 * new, 2 * old, -new),
            (new, old, 0),
            (new - 1, old - 1, 0),
        ):
            at = (np.arange(new) * d + start) / max(n, 1)
            if np.allclose(np.clip(np.floor(at + 0.5) if nearest else at, 0, old - 1), wanted, 0, 2e-7 * old):
                return n, d, start
        return None


@dataclass(frozen=True)
class _Method:
    """Resize's attributes."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def sources(self, axis: _Axis) -> Array:
        if self.mode != "nearest":
            return np.clip(axis.coordinates(self.coordinate_transformation_mode), 0, axis.last)
        at = axis.coordinates(self.coordinate_transformation_mode, np.float32)  # which decides ONNX Runtime's ties
        return np.clip(_ROUNDINGS[self.nearest_mode](at), 0, axis.last).astype(np.int32)

    def taps(self, axis: _Axis) -> tuple[Array, Array]:
        at, squeeze = axis.coordinates(self.coordinate_transformation_mode), min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil({"linear": 1, "cubic": 2}[self.mode] / squeeze)
        limits.check_table(reach * sizes.high(axis.new))
        sources = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(sources - at) * squeeze
        weights = np.maximum(1 - distance, 0)
        if self.mode == "cubic":
            weights = np.select([distance <= 1, distance < 2], cubic(distance, self.cubic_coeff_a))
        if self.exclude_outside:
            weights = weights * ((sources >= 0) & (sources < int(axis.old)))
        return np.clip(sources, 0, axis.last).astype(np.int32), weights / weights.sum(0)

    def natively(self, x: Tensor, axes: Sequence[_Axis]) -> Tensor | None:
        is_plain = self.mode != "cubic" and not self.antialias and "crop" not in self.coordinate_transformation_mode
        if x.rank != 4 or not is_plain or any(axis.scale != 1 for axis in axes[:2]):
            return None
        lines = [line for axis in axes[2:] if (line := axis.line(self.sources(axis), nearest=self.mode == "nearest"))]
        mode = {"nearest": "NEAREST_NEIGHBOR", "linear": "BILINEAR"}[self.mode]
        return resampling.resize(x, [axis.new for axis in axes[2:]], lines, mode) if len(lines) == 2 else None

    def apply(self, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
        if (y := self.natively(x, axes)) is not None:
            return y
        y = x if self.mode == "nearest" or x.dtype.kind == "f" else tosa.cast(x, np.float32)
        inside = tosa.const(True)
        for place, axis in enumerate(axes):
            if (axis.scale, axis.start, axis.end) == (1, 0, 1):
                continue
            if self.mode == "nearest":
                y = indexing.take(y, tosa.const(self.sources(axis)), place)
            else:
                y = resampling.blend(y, place, *self.taps(axis))
            y = tosa.narrow(y, place, 0, axis.new)
            if "crop" in self.coordinate_transformation_mode:
                at = axis.coordinates(self.coordinate_transformation_mode).reshape(-1, *[1] * (x.rank - place - 1))
                inside &= (at >= 0) & (at <= axis.last)
        return (y if inside.numpy().all() else tosa.select(inside, y, self.extrapolation_value)).astype(x.dtype)


def _scaled(size: int, factor: float) -> int:
    if factor % 1 == 0:
        return size * int(factor)
    return sizes.mapped(lambda old: old.astype(np.float32) * np.float32(factor), size)


def _ratio(old: int, new: int) -> float:
    whole = sizes.exact_quotient(new, old)
    return new / old if whole is None else int(whole)


@lowers("Resize")
def resize(
    node: Node,
    x: Tensor,
    *rest: Any,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **method: Any,
) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, *rest, **method)
    roi, scales, wanted = padded(rest, 3)
    chosen = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    old, new = [x.shape[axis] for axis in chosen], numbers(wanted, "sizes")
    factors = list(map(_ratio, old, new)) if new else numbers(scales, "scales")
    if not new:
        new = list(map(_scaled, old, factors))
    elif keep_aspect_ratio_policy != "stretch":
        factors = [{"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](factors)] * len(old)
        new = [int(size * factors[0] + 0.5) for size in old]
    is_cropped = method.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = numbers(roi, "region") if is_cropped else [0] * len(old) + [1] * len(old)
    require(len(new) == len(factors) == len(old) and 0 not in shape_in(new), f"it cannot resize {x} to {new}")
    given = dict(zip(chosen, map(_Axis, old, new, factors, region, region[len(old) :]), strict=True))
    return _Method(**method).apply(
        x, [given.get(axis, _Axis(size, size, 1, 0, 1)) for axis, size in enumerate(x.shape)]
    )


@lowers("Upsample")
def upsample(node: Node, x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """And the Resize of opset 10, which rounds up along an axis that shrinks."""
    for grows in (True, False):
        factors = [factor if (factor >= 1) == grows else 1 for factor in numbers(scales, "scales")]
        new = shape_in(list(map(_scaled, x.shape, factors)))
        method = _Method(mode.replace("bilinear", "linear"), "asymmetric", "floor" if grows else "ceil")
        if set(factors) != {1}:
            x = method.apply(x, [_Axis(*each, 0, 1) for each in zip(x.shape, new, factors, strict=True)])
    return x
