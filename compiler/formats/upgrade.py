"""One op from any version of TOSA, built as TOSA 1.0.

Before 1.0, shapes, zero points and shifts were attributes, ranks were broadcast, and windows did not have to fit
exactly. They became operands one by one over a year, so each step here looks at what the op has and not at a version.
An op that is already as the builder would make it is kept as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.formats.values import Declared
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import shapes
from tosakit.compiler.tosa.core.emit import create, scalar_operand, shape_operand
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.ops.window import fit_window
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base.errors import BuildError, UnsupportedError


@dataclass
class Draft:
    """An op as a file has it, on operands that are already in the new module."""

    name: str
    operands: list[Tensor]
    attrs: dict[str, Any]
    operand_types: list[Declared]
    result_types: list[Declared]

    @property
    def dtype(self) -> DType:
        return self.result_types[0].dtype


def knows(name: str) -> bool:
    return _RENAMED.get(name, name) in {*shapes.RULES, *_REPLACEMENTS, "custom"}


def build(op: Draft) -> list[Tensor]:
    op.name = _RENAMED.get(op.name, op.name)
    op.attrs |= op.attrs.pop("quantization_info", {})
    if op.name not in _SIGN_AWARE and any(kind.unsigned for kind in (*op.operand_types, *op.result_types)):
        raise UnsupportedError("TOSA has no arithmetic on unsigned integers; rescale them to a signed type first")
    if op.name in _REPLACEMENTS and (replacement := _REPLACEMENTS[op.name](op)) is not None:
        return [replacement]
    for names, step in _STEPS:
        if op.name in names:
            step(op)
    if op.name == "custom":
        sizes = [kind.static_shape() for kind in op.result_types]
    else:
        sizes = list(shapes.RULES[op.name](*op.operands, **op.attrs))
    results = [(shape, kind.dtype) for shape, kind in zip(sizes, op.result_types, strict=True)]
    return create(op.name, op.operands, results, **op.attrs).results


def _wrapped(value: int, dtype: DType) -> Tensor:
    """An unsigned zero point travels as the same bits."""
    return tosa.const(np.array([value]).astype(dtype), dtype)


def _zero_points(op: Draft) -> None:
    """The operands that hold one value: attributes once, then tensors of rank 0, and now of rank 1."""
    first, keys = _ZERO_POINTS[op.name]
    if "input1_zp" in op.attrs:
        op.attrs["input_zp"] = op.attrs.pop("input1_zp")
    if len(op.operands) == first:
        second = op.dtype if keys[-1] == "output_zp" else op.operands[min(1, first - 1)].dtype
        dtypes = [op.operands[0].dtype, second]
        op.operands += [_wrapped(op.attrs.pop(key, 0), dtype) for key, dtype in zip(keys, dtypes, strict=False)]
    op.operands[first:] = [x.reshape(1) for x in op.operands[first:]]


def _shape_operands(op: Draft) -> None:
    if len(op.operands) == 1:
        op.operands += [shape_operand(op.attrs.pop(key)) for key in _SHAPE_ATTRIBUTES[op.name]]


def _reshape(op: Draft) -> None:
    sizes = op.operands[1].numpy().tolist()
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = op.operands[0].size // -math.prod(sizes)
        op.operands[1] = shape_operand(sizes)


def _slice(op: Draft) -> None:
    x, start, size = op.operands
    op.operands[2] = shape_operand(np.where(size.numpy() == -1, x.shape - start.numpy(), size.numpy()).tolist())


def _resize(op: Draft) -> None:
    """The border is whatever makes the size divide exactly."""
    x, scale, offset, _ = op.operands
    sizes = np.array(shapes.RULES["resize"](*op.operands, **op.attrs)[0][1:3])
    up, down = scale.numpy().reshape(2, 2).T
    op.operands[3] = shape_operand((sizes - 1) * down - (np.array(x.shape[1:3]) - 1) * up + offset.numpy())


def _pad(op: Draft) -> None:
    op.operands[1] = shape_operand(op.operands[1].numpy().tolist())
    zero_point = op.attrs.pop("input_zp", 0)
    op.operands[2:] = [x.reshape(1) for x in op.operands[2:]] or [_wrapped(zero_point, op.dtype)]


def _transpose(op: Draft) -> None:
    if len(op.operands) == 2:
        op.attrs["perms"] = op.operands.pop().numpy().tolist()


def _mul(op: Draft) -> None:
    shift = op.operands[2].reshape(1) if len(op.operands) > 2 else scalar_operand(op.attrs.pop("shift", 0), _INT8)
    factors = [tosa.cast(x, op.dtype) if x.dtype.kind == "i" else x for x in op.operands[:2]]
    op.operands = [*factors, shift]


def _equal_ranks(op: Draft) -> None:
    count = 2 if op.name == "mul" else len(op.operands)
    rank = max(x.rank for x in op.operands[:count])
    op.operands[:count] = [x.reshape((1,) * (rank - x.rank) + x.shape) for x in op.operands[:count]]


def _rounding_mode(op: Draft) -> None:
    if "double_round" in op.attrs:
        double = op.attrs.pop("double_round") and op.attrs.get("scale32", True)
        op.attrs["rounding_mode"] = "DOUBLE_ROUND" if double else "SINGLE_ROUND"


def _rescale(op: Draft) -> None:
    if len(op.operands) == 1:
        multiplier = tosa.const(op.attrs.pop("multiplier"), np.int32 if op.attrs["scale32"] else np.int16)
        op.operands += [multiplier, tosa.const(op.attrs.pop("shift"), _INT8)]
    for key, kind in (("input_unsigned", op.operand_types[0]), ("output_unsigned", op.result_types[0])):
        op.attrs[key] = op.attrs.get(key, False) or kind.unsigned


def _accumulator(op: Draft) -> None:
    pools_integers = op.name == "avg_pool2d" and op.dtype.kind == "i"
    op.attrs.setdefault("acc_type", np.dtype(np.int32) if pools_integers else op.dtype)


def _bias(op: Draft) -> None:
    channels = shapes.channels_of(op.operands[1], op.name == "depthwise_conv2d")
    op.operands[2] = tosa.broadcast_to(op.operands[2], [channels])


def _exact_window(op: Draft) -> None:
    x, pools = op.operands[0], "kernel" in op.attrs
    kernel = op.attrs["kernel"] if pools else shapes.kernel_of(op.operands[1], op.name == "depthwise_conv2d")
    zero_point = None if pools else op.operands[3].constant
    fill = 0 if zero_point is None else zero_point.item()
    stride, dilation, pad = op.attrs["stride"], op.attrs.get("dilation", 1), op.attrs["pad"]
    if min(pad) < 0 or len(pad) != 2 * len(kernel):
        raise BuildError(f"{list(pad)} is not a padding for a window of {list(kernel)}")
    op.operands[0], _, window = fit_window(op.name, x, kernel, stride, dilation, pad, fill)
    op.attrs["pad"] = window["pad"]


def _indices_in_range(op: Draft) -> None:
    """TOSA's reference model fails on any other index. The clamp keeps every access inside its buffer."""
    rows, last = op.operands[1], op.operands[0].shape[1] - 1
    low, high = value_range(rows)
    if low < 0 or high > last:
        op.operands[1] = tosa.clamp(checks.within(rows, 0, last), 0, last)


def _transpose_conv2d(op: Draft) -> None:
    op.attrs.pop("out_shape", None)  # it repeats the result's type


def _custom(op: Draft) -> None:
    for old, new in (("identifier", "operator_name"), ("config", "domain_name"), ("", "implementation_attrs")):
        op.attrs.setdefault(new, op.attrs.pop(old, ""))


def _fully_connected(op: Draft) -> Tensor:
    x, weight, bias = op.operands
    (rows, depth), columns = x.shape, weight.shape[0]
    y = tosa.conv2d(x.reshape(rows, 1, 1, depth), weight.reshape(columns, 1, 1, -1), bias, **op.attrs)
    return y.reshape(rows, columns)


def _old_clamp(op: Draft) -> Tensor | None:
    suffix = "fp" if op.dtype.kind == "f" else "int"
    if f"max_{suffix}" not in op.attrs:
        return None
    bounds = {key: op.attrs.pop(key, 0) for key in ("min_fp", "max_fp", "min_int", "max_int")}
    low, high = bounds[f"min_{suffix}"], bounds[f"max_{suffix}"]
    if op.dtype.kind != "f":
        (x,) = op.operands
        return tosa.clamp(x, low, high)
    op.attrs |= {"min_val": low, "max_val": high}
    return None


def _unsigned_cast(op: Draft) -> Tensor | None:
    (x,), from_unsigned = op.operands, op.attrs.pop("input_unsigned", False) or op.operand_types[0].unsigned
    to_unsigned = op.result_types[0].unsigned and x.dtype.kind == "f"
    if not from_unsigned and not to_unsigned:
        return None
    bits = 8 * (x.dtype if from_unsigned else op.dtype).itemsize
    if bits == 64:
        raise UnsupportedError("TOSA cannot convert unsigned 64-bit integers")
    wide, most = tosa.cast(x, np.int32 if bits < 32 else np.int64), (1 << bits) - 1
    return tosa.cast(wide & most if from_unsigned else tosa.clamp(wide, 0, most), op.dtype)


def _shape_arithmetic(function: Callable[..., Any]) -> Callable[[Draft], Tensor]:
    """TOSA 1.1 computes shapes in the graph. Here they are all known, so they become constants."""
    return lambda op: shape_operand(function(*(x.numpy() for x in op.operands)))


_INT8 = np.dtype(np.int8)
_RENAMED = {"div": "intdiv", "int_div": "intdiv", "reduce_prod": "reduce_product", "reluN": "clamp"}
_CONVOLUTIONS = {"conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"}
_BROADCASTING = {*shapes.BINARY, "arithmetic_right_shift", "maximum", "minimum", "mul", "select"}
_SIGN_AWARE = {  # these either read the sign from the type, or treat every bit pattern alike
    *("cast", "custom", "rescale"),
    *("concat", "identity", "pad", "reshape", "reverse", "select", "slice", "tile", "transpose"),
    *("add", "sub", "equal", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "gather", "scatter"),
}
_SHAPE_ATTRIBUTES = {
    "reshape": ["new_shape"],
    "resize": ["scale", "offset", "border"],
    "slice": ["start", "size"],
    "tile": ["multiples"],
}
_ZERO_POINTS = {  # the first one's position among the operands, and their former names
    **dict.fromkeys(_CONVOLUTIONS, (3, ("input_zp", "weight_zp"))),
    **dict.fromkeys(["avg_pool2d", "negate"], (1, ("input_zp", "output_zp"))),
    "matmul": (2, ("a_zp", "b_zp")),
    "rescale": (3, ("input_zp", "output_zp")),
}

# Each returns the op's result built another way, or None to go on with the steps.
_REPLACEMENTS: dict[str, Callable[[Draft], Tensor | None]] = {
    "cast": _unsigned_cast,
    "clamp": _old_clamp,
    "fully_connected": _fully_connected,
    "dim": lambda op: shape_operand([op.operands[0].shape[op.attrs["axis"]]]),
    "add_shape": _shape_arithmetic(np.add),
    "concat_shape": _shape_arithmetic(lambda *parts: np.concatenate(parts)),
    "div_ceil_shape": _shape_arithmetic(lambda a, b: -(-a // b)),
    "div_floor_shape": _shape_arithmetic(np.floor_divide),
    "max_shape": _shape_arithmetic(np.maximum),
    "min_shape": _shape_arithmetic(np.minimum),
    "mod_shape": _shape_arithmetic(np.mod),
    "mul_shape": _shape_arithmetic(np.multiply),
    "slice_shape": _shape_arithmetic(lambda x, start, size: x[start.item() :][: size.item()]),
    "sub_shape": _shape_arithmetic(np.subtract),
}

# In order: a later step sees what the earlier ones made.
_STEPS: list[tuple[set[str], Callable[[Draft], None]]] = [
    (set(_SHAPE_ATTRIBUTES), _shape_operands),
    ({"reshape"}, _reshape),
    ({"slice"}, _slice),
    ({"resize"}, _resize),
    ({"pad"}, _pad),
    ({"transpose"}, _transpose),
    ({"mul"}, _mul),
    ({"rescale", "apply_scale"}, _rounding_mode),
    ({"rescale"}, _rescale),
    ({"transpose_conv2d"}, _transpose_conv2d),
    ({"custom"}, _custom),
    ({"gather", "scatter"}, _indices_in_range),
    (_BROADCASTING, _equal_ranks),
    (set(_ZERO_POINTS), _zero_points),
    ({*_CONVOLUTIONS, "avg_pool2d"}, _accumulator),
    (_CONVOLUTIONS, _bias),
    ({*_CONVOLUTIONS - {"transpose_conv2d"}, "avg_pool2d", "max_pool2d"}, _exact_window),
]
