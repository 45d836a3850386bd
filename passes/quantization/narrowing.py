"""int64, in which PyTorch and ONNX count tokens and positions, as the int32 that TOSA's profiles have."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.module import Function
from tosakit.compiler.tosa.core.traits import ELEMENTWISE, MOVES, REDUCTIONS
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.passes import Module, Op, Tensor, decline, module_pass, rewrite, tosa
from tosakit.passes.matching import made_by
from tosakit.passes.quantization.grids import INT32
from tosakit.passes.quantization.pairs import redirecting

_SHIFTS = ("tosa.arithmetic_right_shift", "tosa.clz", "tosa.logical_left_shift", "tosa.logical_right_shift")
_NARROWABLE = {*ELEMENTWISE, *MOVES, *REDUCTIONS, "tosa.argmax"} - set(_SHIFTS)


@module_pass
def narrow_int64(module: Module) -> None:
    """Take int32 in place of int64, and compute and return in int32 whatever then provably fits."""
    public = [(function, function.signature) for function in module.functions if function.is_public]
    for x in (x for function, _ in public for x in function.arguments if x.dtype == np.int64):
        with redirecting(x) as use, ir.Location.unknown():
            x.mlir.set_type(types.tensor_type(x.shape, INT32))
            use(tosa.cast(Tensor(x.mlir), np.int64))
    for op in [op for op in module.walk() if op.name in _NARROWABLE]:
        if any(map(_is_wide, (*_data(op), op.result))) and (op.name != "tosa.cast" or _is_wide(op.operands[0])):
            rewrite(op, _in_int32)
    for function, signature in public:
        _return_int32(function)
        sides = (signature.inputs, function.arguments), (signature.outputs, function.results)
        inputs, outputs = (
            tuple(
                replace(spec, dtype=x.dtype) if spec.dtype == np.int64 else spec for spec, x in zip(*side, strict=False)
            )
            for side in sides
        )
        function.describe(replace(signature, inputs=inputs, outputs=outputs))


def _is_wide(x: Tensor) -> bool:
    return x.dtype == np.int64 and not types.is_int48(x.dtype)


def _data(op: Op) -> list[Tensor]:
    """Shapes are int64 too."""
    return [x for x in op.operands if isinstance(x.mlir.type, ir.ShapedType)]


def _fits(x: Tensor) -> bool:
    low, high = value_range(x)
    return low >= -(1 << 31) and high < 1 << 31


def _is_cut_anyway(op: Op) -> bool:
    """Whether only the low 32 bits of a sum are used, as of a mask's count on its way to a quantized mean."""
    if op.name == "tosa.cast":
        return bool(op.result.dtype == INT32)
    return op.name in ("tosa.reduce_sum", "tosa.reshape") and all(map(_is_cut_anyway, op.result.users))


def _narrowed(x: Tensor) -> Tensor:
    widening = made_by(x, "tosa.cast")
    return tosa.cast(widening.operands[0] if widening and widening.operands[0].dtype.kind != "f" else x, INT32)


def _in_int32(op: Op) -> Tensor:
    wide = [x for x in _data(op) if _is_wide(x)]
    has_room = not _is_wide(op.result) or _fits(op.result) or _is_cut_anyway(op)
    if not all(map(_fits, wide)) or not has_room:
        return decline("its values may not fit an int32")
    operands = [_narrowed(x) if x in wide else x for x in op.operands]
    return tosa.cast(operands[0] if op.name == "tosa.cast" else tosa.rebuild(op, operands), op.result.dtype)


def _return_int32(function: Function) -> None:
    results = function.results
    function.ops[-1].mlir.erase()
    with ir.InsertionPoint(function.mlir):
        function.returns([_narrowed(y) if _is_wide(y) and _fits(y) else y for y in results])
