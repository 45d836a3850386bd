"""A file may hold any `tosa.custom`. Ours must be as the builder makes them, or a kernel would overrun its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import get_args

import numpy as np

from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.ops.control import custom_options
from tosakit.compiler.tosa.ops.extensions import Combiner
from tosakit.runtime.base.errors import BuildError


def _is(x: Tensor, dtype: object, *shape: int) -> bool:
    return (x.dtype, x.shape) == (dtype, shape)


def _arithmetic(a: Tensor, b: Tensor, y: Tensor) -> bool:
    is_float = a.dtype == b.dtype and a.dtype.kind == "f"
    return is_float and a.rank == b.rank and _is(y, a.dtype, *np.broadcast_shapes(a.shape, b.shape))


def _bitcast(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.dtype.itemsize) == (y.shape, y.dtype.itemsize) and "b" not in (x.dtype.kind, y.dtype.kind)


def _require(condition: Tensor, x: Tensor, y: Tensor, *, message: str) -> bool:
    return _is(condition, np.bool_) and _is(y, x.dtype, *x.shape) and isinstance(message, str)


def _top_k(x: Tensor, values: Tensor, positions: Tensor) -> bool:
    (rows, size), (_, count) = x.shape, values.shape
    is_ordered = x.dtype.kind in "if" and count <= size
    return is_ordered and _is(values, x.dtype, rows, count) and _is(positions, np.int32, rows, count)


def _scatter_reduce(values: Tensor, rows: Tensor, updates: Tensor, y: Tensor, *, combiner: str) -> bool:
    (_, width), (count,) = values.shape, rows.shape
    fits = _is(rows, np.int32, count) and _is(updates, values.dtype, count, width) and repr(y) == repr(values)
    return fits and values.dtype.kind != "b" and combiner in get_args(Combiner)


def _suppression(*tensors: Tensor, per_class: int) -> bool:
    (classes, size), (count,) = tensors[1].shape, tensors[4].shape
    wanted = [f"f32[{size}, 4]", f"f32[{classes}, {size}]", "f32[1]", "f32[1]", *[f"i32[{count}]"] * 2, f"f32[{count}]"]
    return list(map(repr, tensors)) == wanted and isinstance(per_class, int)


_FORMS: dict[str, tuple[int, Callable[..., bool]]] = {  # the count of operands, and a test of operands and results
    "tosakit.bitcast": (1, _bitcast),
    "tosakit.divide": (2, _arithmetic),
    "tosakit.non_max_suppression": (4, _suppression),
    "tosakit.remainder": (2, _arithmetic),
    "tosakit.require": (2, _require),
    "tosakit.scatter_reduce": (3, _scatter_reduce),
    "tosakit.top_k": (1, _top_k),
}


@expands(*_FORMS)
def require_form(op: Op) -> None:
    name, options = operator_of(op.mlir), custom_options(op)
    count, fits = _FORMS[name]
    try:
        if len(op.operands) == count and fits(*op.operands, *op.results, **options):
            return
    except (IndexError, TypeError, ValueError):  # other counts of results, axes or options
        pass
    form = f"{op.operands} -> {op.results}" + (f" with {options}" if options else "")
    raise BuildError(f"{op.origin}: {name} cannot be {form}; docs/ops.md specifies it")
