"""Results that the converter must not fuse with what follows, because it gets the fused op wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()

_PASSED_ON = ("Identity", "Cast", "Reshape", "Transpose")


def _fenced(x: Any) -> Any:
    """No pattern of the converter sees through a mirror padding, and one of nothing imports as nothing."""
    if x.shape.rank is None or x.dtype != tf.float32:
        return None
    if not x.shape.rank:
        return tf.reshape(_fenced(x[None]), [])
    return tf.raw_ops.MirrorPad(input=x, paddings=[[0, 0]] * x.shape.rank, mode="SYMMETRIC")


def _product(op: Any) -> Any:
    """Unless it is by weights, the converter first fuses an activation into a product, and then loses it."""
    source = op.inputs[-1].op
    while source.type in _PASSED_ON:
        source = source.inputs[0].op
    if source.type not in ("Const", "ReadVariableOp"):
        return _fenced(op.outputs[0])
    if op.type != "BatchMatMulV3" or op.inputs[0].dtype != tf.int8:
        return None
    # It would make these a dense layer that takes no plain integers. Those outside loops were lifted out before.
    a, b = (tf.cast(x, tf.float32) for x in op.inputs)
    return tf.cast(tf.matmul(a, b, adjoint_a=op.get_attr("adj_x"), adjoint_b=op.get_attr("adj_y")), op.outputs[0].dtype)


OPS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"], _product),
    # A division by the root of a sum of squares would become an L2 norm over the last axis, with another epsilon.
    "Sum": lambda op: _fenced(op.outputs[0]),
}
