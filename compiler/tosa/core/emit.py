"""Creating one TOSA op, or its value when every operand is a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from numpy.typing import ArrayLike, DTypeLike

from tosakit.compiler.tosa.core import shapes, types
from tosakit.compiler.tosa.core.bounded import Bounded, SizeTensor, follows_lengths, has_lengths, holds_sizes
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.core.graph import Op, Tensor, TensorLike, require_place
from tosakit.compiler.tosa.core.length_rules import RULES
from tosakit.compiler.tosa.core.types import Array, DType, Shape
from tosakit.runtime.base.errors import BuildError

# Folding may grow a constant to this many elements. Beyond it, the op stays and runs instead.
_FOLD_GROWTH_LIMIT = 1 << 22
_FEWEST_WEIGHTS, _LONGEST_BIAS = 64, 1 << 16
_ENUMS = {  # by attribute: the dialect's name for the kind, then its values
    "rounding_mode": ("rounding_mode", "SINGLE_ROUND", "DOUBLE_ROUND", "INEXACT_ROUND"),
    "mode": ("resize_mode", "BILINEAR", "NEAREST_NEIGHBOR"),
    "nan_mode": ("nan_mode", "PROPAGATE", "IGNORE"),
}
_CHOOSE_THEIR_TYPE = ("argmax", "cast", "rescale")
_SHAPE_OPERANDS = {"reshape": (1,), "slice": (1, 2), "pad": (1,), "tile": (1,), "resize": (1, 2, 3)}


@follows_lengths
def const(value: ArrayLike | Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """A constant. Python floats default to float32 and Python ints to int32."""
    if isinstance(value, Tensor):
        value = value.numpy()
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        dtype = {"f": np.float32, "i": np.int32}.get(np.asarray(value).dtype.kind)
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
    except OverflowError as error:
        raise BuildError(f"{error}; cast the tensor to a wider type first") from None
    if dtype is not None:
        array = array.view(dtype)  # int64 and INT48 compare equal, so asarray keeps whichever it had
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    types.element_name(array.dtype)
    return Tensor(array.view(types.signless(array.dtype)))


@follows_lengths
def full(shape: Sequence[int], value: float, dtype: DTypeLike) -> Tensor:
    return Tensor(np.broadcast_to(const(value, dtype).numpy(), tuple(shape)))


@follows_lengths
def arange(count: int) -> Tensor:
    """0 to `count - 1`, as int32."""
    return Tensor(np.arange(count, dtype=np.int32))


def as_tensor(value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor as it is. Anything else becomes a constant, of `dtype` if given."""
    if isinstance(value, Tensor):
        return value
    if has_lengths() and holds_sizes(value):
        return const(value, dtype)
    if not isinstance(value, np.ndarray | np.generic | float | int | list | tuple):
        raise BuildError(f"expected a tensor, an array or a number, not {type(value).__name__}")
    if dtype is not None and np.dtype(dtype).kind != "f" and np.any(np.mod(value, 1)):
        raise BuildError(f"fractions do not fit a tensor of {np.dtype(dtype).name}; cast the tensor first")
    return const(value, dtype)


def emit(name: str, operands: Sequence[Tensor], shape: Sequence[int], dtype: DType, **attrs: Any) -> Tensor:
    """Create `tosa.<name>` with one result, exactly as given."""
    if any(isinstance(operand, Bounded | SizeTensor) for operand in operands):
        result: Tensor = RULES["emit"](name, operands, shape, dtype, **attrs)
        return result
    shape = tuple(int(size) for size in shape)
    if 0 in shape:
        return Tensor(np.zeros(shape, dtype))
    if name in EVALUATORS and all(operand.constant is not None for operand in operands):
        arrays = [operand.numpy() for operand in operands]
        is_small = math.prod(shape) <= max(_FOLD_GROWTH_LIMIT, 2 * sum(array.size for array in arrays))
        if is_small and not _widens_weights(name, arrays[0], shape, dtype):
            return Tensor(evaluate(name, arrays, shape, dtype, **attrs))
    return create(name, operands, [(shape, dtype)], **attrs).result


def evaluate(name: str, arrays: Sequence[Array], shape: Shape, dtype: DType, /, **attrs: Any) -> Array:
    """The value of `tosa.<name>` on constants."""
    with np.errstate(all="ignore"):
        value = EVALUATORS[name](*arrays, dtype=dtype, **attrs)
        return np.asarray(value).astype(dtype, copy=False).view(dtype).reshape(shape)


def _widens_weights(name: str, array: Array, shape: Shape, dtype: DType) -> bool:
    """Whether the op is a step from compact weights to floats. Biases, shapes and splats are not weights."""
    if array.dtype not in (np.int8, np.float16) or not any(array.strides):
        return False
    if name == "logical_left_shift":  # which parts the two int4 in each byte
        return math.prod(shape) == 2 * array.size >= _FEWEST_WEIGHTS
    is_wider = name == "cast" and dtype.kind == "f" and dtype.itemsize > array.itemsize
    return is_wider and array.size >= (_FEWEST_WEIGHTS if array.size > max(shape, default=1) else _LONGEST_BIAS)


def create(
    name: str,
    operands: Sequence[Tensor],
    results: Sequence[tuple[Sequence[int], DType]],
    /,
    regions: int = 0,
    **attrs: Any,
) -> Op:
    """Create `tosa.<name>` with any number of results. Nothing is folded."""
    require_place()
    as_shapes = _SHAPE_OPERANDS.get(name, ())
    values = [_const_shape(operand) if i in as_shapes else operand.mlir for i, operand in enumerate(operands)]
    result_types = [types.tensor_type(shape, dtype) for shape, dtype in results]
    attributes = {key: _to_attribute(key, value, results) for key, value in attrs.items()}
    return Op(ir.Operation.create(f"tosa.{name}", result_types, values, attributes, regions=regions))


def rebuild(op: Op, operands: Sequence[TensorLike] | None = None, **attrs: Any) -> Tensor:
    """The same op on other operands, or with other attributes. Its result's shape and type are inferred again.

    An array or a number takes the type of the operand that it replaces.
    """
    name, old = op.name.removeprefix("tosa."), op.operands
    if name not in shapes.RULES or len(op.results) != 1:
        raise BuildError(f"cannot rebuild {op.name}; build another with the function of that name")
    if operands is None:
        operands = old
    elif not isinstance(operands, list | tuple) or (len(operands) != len(old) and name != "concat"):
        raise BuildError(f"{op.name} needs a list of {len(old)} operands like {old}, not {operands}")
    new = [as_tensor(x, old[min(position, len(old) - 1)].dtype) for position, x in enumerate(operands)]
    attrs = {key: value for key, value in op.attrs.items() if "." not in key} | attrs
    (shape,) = shapes.infer(name, new, attrs)
    data, dtype = int(name == "select"), op.result.dtype
    if old[data].dtype == dtype and name not in _CHOOSE_THEIR_TYPE:
        dtype = new[data].dtype
    return emit(name, new, shape, dtype, **attrs)


def shape_operand(values: Sequence[int]) -> Tensor:
    return Tensor(np.array(values, np.int64).reshape(-1))


def scalar_operand(value: float | Tensor, dtype: DType) -> Tensor:
    """A zero point, shift or pad value, which TOSA wants as a tensor of one element. Another op's operand will do."""
    if isinstance(value, Tensor):
        if value.size != 1 or (value.constant is None and value.dtype != dtype):
            raise BuildError(f"a zero point, a shift or a pad value must be one {dtype.name}, not {value}")
        return value.reshape(1) if value.constant is None else const([value.constant.item()], dtype)
    return const([value], dtype)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BuildError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def _const_shape(operand: Tensor) -> ir.Value:
    sizes = np.ascontiguousarray(operand.numpy(), np.int64)
    values = ir.DenseElementsAttr.get(sizes, type=ir.IndexType.get(), shape=[sizes.size])
    result = ir.Type.parse(f"!tosa.shape<{sizes.size}>")
    return ir.Operation.create("tosa.const_shape", [result], attributes={"values": values}).result


def _to_attribute(key: str, value: Any, results: Sequence[tuple[Sequence[int], DType]]) -> ir.Attribute:
    if isinstance(value, ir.Attribute):
        return value
    if key in _ENUMS:
        kind, *choices = _ENUMS[key]
        if value not in choices:
            raise BuildError(f"{key} is one of {', '.join(choices)}, not {value!r}")
        return ir.Attribute.parse(f"#tosa.{kind}<{value}>")
    if key in ("min_val", "max_val"):
        dtype = results[0][1]
        element = types.element_type(dtype)
        return ir.FloatAttr.get(element, value) if dtype.kind == "f" else ir.IntegerAttr.get(element, int(value))
    if isinstance(value, bool | np.bool_):
        return ir.BoolAttr.get(bool(value))
    if isinstance(value, int | np.integer):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), int(value))
    if isinstance(value, str | bytes):
        return ir.StringAttr.get(value)
    if isinstance(value, np.dtype | type):
        return ir.TypeAttr.get(types.element_type(np.dtype(value)))
    return (ir.DenseI32ArrayAttr if key == "perms" else ir.DenseI64ArrayAttr).get([int(item) for item in value])
