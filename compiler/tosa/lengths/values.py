"""Sizes as tensors, and tensors as sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import SizeTensor, current_scope
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.core.sizes import Size, Symbol, Term, VaryingSize
from tosakit.compiler.tosa.core.types import Array, DType, Shape
from tosakit.compiler.tosa.ops import checks

_MOST_FOLDED = 64  # elements: enough for a shape or a list of paddings
_MOVES = ("concat", "gather", "identity", "reshape", "reverse", "slice", "tile", "transpose")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": lambda a, b: a + b,
    "cast": lambda x: x,
    "equal": lambda a, b: bool(int(sizes.is_equal(a, b))),
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "intdiv": lambda a, b: a // b if a >= 0 and b >= 0 else int(int(a) / int(b)),
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "mul": lambda a, b, shift=0: a * b if not shift else (int(a) * int(b) + (1 << shift >> 1)) >> shift,
    "negate": lambda x, input_zp, output_zp: input_zp + output_zp - x,
    "select": lambda condition, a, b: a if condition else b,
    "sub": lambda a, b: a - b,
}
_REDUCTIONS = {"reduce_product": "mul", "reduce_sum": "add", "reduce_min": "minimum", "reduce_max": "maximum"}


@rule
def const(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    if isinstance(value, Tensor):
        raise VaryingSize(*value.shape)
    kind = np.dtype(dtype or np.int32)
    if not _holds_any_size(kind):
        return tosa.cast(const(value), kind)
    items = np.array(value, object)
    if not all(isinstance(item, Size | int | np.integer) for item in items.flat):
        raise VaryingSize(*(item for item in items.flat if isinstance(item, Size)))
    return _tensor_of(items, kind)


def contents(x: Tensor) -> Array:
    """As `x.numpy()`, for integers that may be sizes."""
    return x.contents if isinstance(x, SizeTensor) else x.numpy()


def size_from(count: Tensor, bound: int, least: int = 0) -> int:
    """One integer that the model computes, as a size. A call in which it is out of range fails."""
    if isinstance(count, SizeTensor) or count.constant is not None:
        return sizes.integer(contents(count).item())
    bound = sizes.high(bound)
    count = checks.within(count.reshape(1), least, bound, "a size that depends on the data")
    return trusted_size(tosa.cast(tosa.clamp(count, least, bound), np.int32), bound, least)


def trusted_size(count: Tensor, bound: int, least: int = 0) -> int:
    """For an int32 that cannot be out of range."""
    if count.constant is not None or least == bound:
        return least if least == bound else int(count.numpy().item())
    values = current_scope().values
    symbol = Symbol(f"count{sum(isinstance(key, Symbol) for key in values)}", least, bound, is_named=False)
    values[symbol] = count.reshape(1)
    return Size.of(1, [symbol])


def value_of(size: int) -> Tensor:
    """As an `int32[1]`, computed once for each block."""
    if not isinstance(size, Size):
        return tosa.const([size], np.int32)
    values, key = current_scope().values, (size.factor, size.terms)
    if key not in values:
        product = reduce(tosa.mul, map(_value_of_term, size.terms))
        values[key] = product if size.factor == 1 else product * size.factor
    return values[key]


@rule
def computed(x: Tensor) -> Tensor:
    """With any sizes in it computed by ops."""
    if not isinstance(x, SizeTensor):
        return x
    sizes.mark_mixed(*x.contents.flat)
    parts = [tosa.cast(value_of(n), x.dtype) if sizes.varies(n) else tosa.const([n], x.dtype) for n in x.contents.flat]
    return tosa.concat(parts, 0).reshape(x.shape)


@rule
def check_not_negative(size: int, complaint: str) -> None:
    sizes.mark_mixed(size)
    checks.expect(value_of(size) >= 0, complaint)


def folded(name: str, operands: Sequence[Tensor], shape: Shape, dtype: DType, attrs: dict[str, Any]) -> Tensor | None:
    """`tosa.<name>` of constants and sizes, if the answer is a constant or a size too."""
    is_known = all(isinstance(x, SizeTensor) or x.constant is not None for x in operands)
    if not is_known or np.prod(shape) > _MOST_FOLDED or (name == "gather" and operands[1].constant is None):
        return None
    if not _holds_any_size(dtype) and not name.startswith(("equal", "greater")):
        return None
    arrays = list(map(contents, operands))
    try:
        if name in _MOVES:
            result = EVALUATORS[name](*arrays, **attrs)
        elif name in _REDUCTIONS:
            result = np.frompyfunc(_ARITHMETIC[_REDUCTIONS[name]], 2, 1).reduce(arrays[0], attrs["axis"])
        elif name in _ARITHMETIC:
            result = np.frompyfunc(_ARITHMETIC[name], len(arrays), 1)(*arrays)
        else:
            return None
    except VaryingSize:
        return None
    return _tensor_of(np.array(result, object).reshape(shape), dtype)


def _holds_any_size(dtype: DType) -> bool:
    return dtype.kind == "i" and dtype.itemsize >= 4


def _tensor_of(items: Array, dtype: DType) -> Tensor:
    return SizeTensor(items, dtype) if sizes.varies(*items.flat) else Tensor(items.astype(dtype))


def _value_of_term(term: Term) -> Tensor:
    values = current_scope().values
    if term not in values:
        if isinstance(term, Symbol):  # it was made in a loop or a branch, and is used outside
            raise VaryingSize(Size.of(1, [term]))
        whole = _applied(term.operator, *term.operands)
        values[term] = whole if term.divisor == 1 else tosa.intdiv(whole, term.divisor)
    return values[term]


def _applied(name: str, a: int, b: Any) -> Tensor:
    if name == "lookup":
        return tosa.take(b.astype(np.int32), value_of(a))
    if name in ("add", "minimum", "maximum"):
        result: Tensor = getattr(tosa, name)(value_of(a), value_of(b))
        return result
    x, divisor = value_of(a), value_of(b)
    if sizes.low(b) <= 0 <= sizes.high(b):
        divisor = tosa.select(tosa.equal(divisor, 0), 1, divisor)
    quotient = tosa.intdiv(x, divisor)
    if sizes.low(a) < 0 or sizes.low(b) < 0:  # TOSA rounds towards zero
        quotient = tosa.select((x - quotient * divisor) * divisor < 0, quotient - 1, quotient)
    return quotient if name == "floordiv" else x - quotient * divisor
