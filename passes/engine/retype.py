"""Changing the float type in which a region of the graph computes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.traits import ACCESSES, CONSTANTS, CONTROL, EFFECTS, TERMINATORS
from tosakit.compiler.tosa.core.types import DType
from tosakit.passes.engine.base import decline
from tosakit.passes.engine.module_pass import rewrite
from tosakit.runtime.base.errors import UsageError

_FIXED = (*ACCESSES, *CONTROL, *EFFECTS, "tosa.fft2d", "tosa.rfft2d")


def retype(ops: Iterable[Op], dtype: DTypeLike) -> None:
    """Within a module pass, make these ops compute in another float type, with casts at the region's border alone.

    `ops` are in the module's order. Loops, conditionals, custom ops, Fourier transforms and state keep their types,
    as does an op with a constant that the new type cannot hold.
    """
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        raise UsageError(f"retype changes one float type into another; for {dtype.name}, use tosakit.quantize")
    for op in [op for op in ops if op.name not in (*CONSTANTS, *TERMINATORS)]:
        is_border = op.name == "tosa.cast" and op.operands[0].dtype == dtype and op.result.dtype.kind == "f"
        if not is_border and any(x.dtype.kind == "f" and x.dtype != dtype for x in (*op.operands, *op.results)):
            rewrite(op, partial(_in_type, dtype=dtype))


def _in_type(op: Op, dtype: DType) -> Tensor:
    """The op between casts. The next op of the region goes around the last of them."""
    if op.name in _FIXED:
        return decline("its types cannot change")
    y, attrs = op.result, {key: value for key, value in op.attrs.items() if "." not in key}
    operands = [_converted(x, dtype, op) if x.dtype.kind == "f" else x for x in op.operands]
    inner = dtype if y.dtype.kind == "f" else y.dtype
    if op.name == "tosa.cast":
        return tosa.cast(tosa.cast(operands[0], inner), y.dtype)
    if "acc_type" in attrs:  # a long sum in float16 would be of little use
        attrs["acc_type"] = np.promote_types(dtype, np.float32)
    with np.errstate(over="ignore"):
        attrs |= {key: dtype.type(attrs[key]).item() for key in ("min_val", "max_val") if key in attrs}
    return tosa.cast(create(op.name.removeprefix("tosa."), operands, [(y.shape, inner)], **attrs).result, y.dtype)


def _converted(x: Tensor, dtype: DType, user: Op) -> Tensor:
    if x.constant is not None:
        narrow = tosa.const(x.constant, dtype)
        if (np.isinf(narrow.numpy()) & np.isfinite(x.constant)).any():
            return decline(f"a constant is beyond the range of {dtype.name}")
        return narrow
    if (cast := x.producer) and cast.name == "tosa.cast" and cast.operands[0].dtype == dtype:
        return cast.operands[0]
    for cast in x.users:  # one cast serves every op that the tensor enters the region at
        is_near = cast.name == "tosa.cast" and cast.mlir.block == user.mlir.block
        if is_near and cast.result.dtype == dtype and cast.mlir.is_before_in_block(user.mlir):
            return cast.result
    return tosa.cast(x, dtype)
