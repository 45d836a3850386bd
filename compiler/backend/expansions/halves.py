"""Arithmetic on float16 is done in float32, and each op's result is rounded back."""

from __future__ import annotations

from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import shapes
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.traits import MOVES

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_COMPUTING = sorted({f"tosa.{name}" for name in shapes.RULES} - {*MOVES, "tosa.cast", "tosa.select"})


@expands(*_COMPUTING, "tosakit.remainder", "tosakit.scatter_reduce", "tosakit.top_k")
def in_float32(op: Op) -> list[Tensor] | None:
    """TOSA allows a wider accumulator than `acc_type`, and a long sum in float16 would stall."""
    if op.operands[0].dtype != _HALF:
        return None
    operands = [tosa.cast(x, _SINGLE) if x.dtype == _HALF else x for x in op.operands]
    kinds = [(y.shape, _SINGLE if y.dtype == _HALF else y.dtype) for y in op.results]
    attrs: dict[str, Any] = {
        key: _SINGLE if key == "acc_type" else value for key, value in dict(op.attrs).items() if "." not in key
    }
    wide = create(op.name.removeprefix("tosa."), operands, kinds, **attrs)
    return [tosa.cast(new, old.dtype) for new, old in zip(wide.results, op.results, strict=True)]


@expands("tosa.cast")
def cast_through_float32(op: Op) -> Tensor | None:
    """For other conversions, a compiler would call a library."""
    (x,), dtypes = op.operands, {op.operands[0].dtype, op.result.dtype}
    if _HALF not in dtypes or _SINGLE in dtypes:
        return None
    single = (
        create("cast", [x], [(x.shape, _SINGLE)], **op.attrs).result if x.dtype.kind == "i" else tosa.cast(x, _SINGLE)
    )
    return tosa.cast(single, op.result.dtype)
