"""The quantize and dequantize ops of PT2E and torchao, and fake quantization.

Weights stay compact. Activations are spelled as the pass `lower-quantized` expects, which makes the layers between
them integer ones. Grids of uint8 are shifted to int8, as TOSA has no other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, convert, lowers
from tosakit.compiler.frontends.torch.values import stored
from tosakit.compiler.lowerings.quantization import Grid
from tosakit.compiler.tosa import Op, Tensor, TensorLike
from tosakit.compiler.tosa.core.types import DType, Shape
from tosakit.compiler.tosa.ops import real
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base.errors import UnsupportedError

_PT2E = "quantized_decomposed::"


def _grid(x: Tensor, counts: Sequence[int], scale: TensorLike, zero_point: Any, low: Any, high: Any) -> Grid:
    """`counts` are those of the blocks along each axis of `x`."""
    zero_point = 0 if zero_point is None or not getattr(zero_point, "size", 1) else zero_point
    is_float = isinstance(zero_point, Tensor) and zero_point.dtype.kind == "f"
    if is_float and (zero_point.constant is None or np.mod(zero_point.constant, 1).any()):
        raise UnsupportedError("its zero points are floats; quantize with integer ones")
    parts = _narrowed(scale, np.dtype(np.float32)), _narrowed(zero_point, np.dtype(np.int32))
    scales, zero_points = (part.reshape(counts if part.size > 1 else [1] * x.rank) for part in parts)
    low, high = (int(y.numpy().item() if isinstance(y, Tensor) else y) for y in (low, high))
    return Grid(scales, zero_points, low, high)


def _narrowed(x: TensorLike, dtype: DType) -> Tensor:
    """PT2E hands ranges on as 64 bits, which would take the module out of TOSA's profiles."""
    if isinstance(x, Tensor) and (op := x.producer) and op.name == "tosa.cast" and op.operands[0].dtype == dtype:
        return op.operands[0] if x.dtype.itemsize > dtype.itemsize else convert(x, dtype)
    return convert(x, dtype)


def _as_result(call: Call, grid: Grid, q: Tensor) -> Tensor:
    """Unshifted. Flipping the top bit adds 128 to what is read as a uint8."""
    if not grid.shift:
        return q
    return q ^ -128 if call.results[0].dtype.itemsize == 1 else tosa.cast(q, np.int32) + grid.shift


def _as_operand(call: Call, grid: Grid, q: Tensor) -> Tensor:
    """Shifted, which undoes `_as_result`."""
    bits, dtype = stored(call.sources[0]), call.operands[0].dtype
    if dtype == torch.uint8 and grid.shift:
        match bits.producer:
            case Op("tosa.bitwise_xor", [shifted, mask]) if mask.constant is not None and (mask.constant == -128).all():
                return shifted
        return bits ^ -128
    return tosa.cast(q, np.int32) - grid.shift if grid.shift else q


def _along(x: Tensor, axis: int) -> Shape:
    return tuple(size if i == axis % x.rank else 1 for i, size in enumerate(x.shape))


def _per_tensor(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, *_: Any) -> Grid:
    return _grid(x, [1] * x.rank, scale, zero_point, low, high)


def _per_channel(x: Tensor, scale: Tensor, zero_point: Any, axis: int, low: int, high: int, *_: Any) -> Grid:
    return _grid(x, _along(x, axis), scale, zero_point, low, high)


def _per_group(x: Tensor, scale: Tensor, zero_point: Any, low: int, high: int, *_: Any) -> Grid:
    return replace(_grid(x, (*x.shape[:-1], -1), scale, zero_point, low, high), rounds_last=True)


def _per_block(x: Tensor, block: Sequence[int], scale: Tensor, zero_point: Any, dtype: Any, *bounds: Any) -> Grid:
    return _grid(x, np.floor_divide(x.shape, block).tolist(), scale, zero_point, *_bounds(dtype, *bounds[:2]))


def _bounds(dtype: torch.dtype, low: int | None, high: int | None) -> tuple[int, int]:
    if dtype not in (torch.int8, torch.uint8, torch.int16, torch.int32):
        raise UnsupportedError(f"it quantizes to {dtype}; use int8, also to hold fewer bits")
    return torch.iinfo(dtype).min if low is None else low, torch.iinfo(dtype).max if high is None else high


def _register(grid_of: Any, quantize: str = "", dequantize: str = "", fake: Sequence[str] = ()) -> None:
    @lowers(*quantize.split())
    def _(call: Call, x: Tensor, *rest: Any) -> Tensor:
        return _as_result(call, grid := grid_of(x, *rest), grid.quantize(x))

    @lowers(*dequantize.split(), keeps_compact=True)
    def _(call: Call, q: Tensor, *rest: Any, **result_dtype: Any) -> Tensor:
        return (grid := grid_of(q, *rest)).dequantize(_as_operand(call, grid, q))

    @lowers(*fake, keeps_compact=True)
    def _(call: Call, x: Tensor, *rest: Any) -> Tensor:
        return (grid := grid_of(x, *rest)).dequantize(grid.quantize(x))


_register(
    _per_tensor, f"{_PT2E}quantize_per_tensor", f"{_PT2E}dequantize_per_tensor", ["fake_quantize_per_tensor_affine"]
)
_register(
    _per_channel,
    f"{_PT2E}quantize_per_channel",
    f"{_PT2E}dequantize_per_channel",
    ["fake_quantize_per_channel_affine", f"{_PT2E}fake_quant_per_channel"],
)
_register(
    _per_group,
    f"{_PT2E}quantize_per_token {_PT2E}quantize_per_channel_group",
    f"{_PT2E}dequantize_per_token {_PT2E}dequantize_per_channel_group",
)
_register(_per_block, "torchao::quantize_affine", "torchao::dequantize_affine")


def _ranges(x: Tensor, axes: Any, mapping: str, low: int, high: int, least: float) -> list[Tensor]:
    """The scale and the zero point of the grid that just holds `x` and zero."""
    smallest = tosa.clamp(tosa.reduce_min(x, axes), high=0)
    largest = tosa.clamp(tosa.reduce_max(x, axes), low=0)

    def over(extent: Tensor, steps: float) -> Tensor:
        return real.exact_quotient(extent, convert(steps, x.dtype))

    if mapping == "ASYMMETRIC":
        scale = tosa.clamp(over(largest - smallest, high - low), least)
        return [scale, tosa.clamp(low - tosa.cast(smallest / scale, np.int32), low, high)]
    if mapping == "SYMMETRIC":
        scale = over(tosa.maximum(-smallest, largest), (high - low) / 2)
    else:
        scale = tosa.maximum(over(smallest, low), over(largest, high))
    return [tosa.clamp(scale, least), tosa.const(int((high + low + 1) / 2))]


@lowers(f"{_PT2E}choose_qparams")
def choose_grid(call: Call, x: Tensor, low: int, high: int, least: float, dtype: torch.dtype) -> list[Tensor]:
    return _ranges(x.reshape(1, -1), 1, "ASYMMETRIC", low, high, least)


@lowers(f"{_PT2E}choose_qparams_symmetric")
def choose_symmetric_grid(call: Call, x: Tensor, low: int, high: int, least: float, dtype: Any) -> list[Tensor]:
    return [_ranges(x.reshape(1, -1), 1, "SYMMETRIC", low, high, least)[0], tosa.const(128 * (dtype == torch.uint8))]


@lowers(f"{_PT2E}choose_qparams_per_token_asymmetric")
def choose_grid_per_token(call: Call, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return _ranges(x, -1, "ASYMMETRIC", -128, 127, float(np.finfo(np.float32).eps))


@lowers("torchao::choose_qparams_affine")
def choose_grid_per_block(call: Call, x: Tensor, mapping: str, block: Sequence[int], *rest: Any) -> list[Tensor]:
    dtype, low, high, least, *_ = rest
    split, spread = compact.in_blocks(x.shape, np.floor_divide(x.shape, block).tolist())
    axes = [axis for axis, count in enumerate(spread) if count == 1]
    least = torch.finfo(call.operands[0].dtype).smallest_normal if least is None else least
    return _ranges(x.reshape(split), axes, mapping, *_bounds(dtype, low, high), least)


@lowers("_int_mm")
def integer_product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """On a CPU with VNNI, torchao makes the left side a uint8, which we hold in an int32."""
    return a @ b if a.dtype == np.int8 else tosa.matmul(tosa.cast(a - 128, np.int8), b, a_zp=-128)
