"""Ops that join tensors, or take them apart."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.ops.slicing import splice
from tosakit.compiler.frontends.tflite.quantized import concat_requantize
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.runtime.base.errors import UnsupportedError


@lowering("CONCATENATION", types="moved")
def concatenation(node: Node) -> Tensor:
    if (spliced := splice(node.values, node.options.axis)) is not None:
        return spliced
    return tosa.concat([concat_requantize(x, node.output) for x in node.inputs], node.options.axis)


@lowering("PACK", ignores=["values_count"], types="moved")
def pack(node: Node) -> Tensor:
    return tosa.stack(node.inputs, node.options.axis)


@lowering("UNPACK", ignores=["num"], types="moved")
def unpack(node: Node) -> list[Tensor]:
    x = node.input(0)
    axis = normalize_axis(node.options.axis, x.rank)
    shape = list(x.shape)
    if shape.pop(axis) != len(node.outputs):
        raise UnsupportedError(f"it has {len(node.outputs)} outputs for axis {axis} of {x}")
    return [part.reshape(shape) for part in tosa.split(x, len(node.outputs), axis)]


@lowering("SPLIT", ignores=["num_splits"], types="moved")
def split(node: Node) -> list[Tensor]:
    x = node.input(1)
    return tosa.split(x, len(node.outputs), node.axis(0, x.rank))


@lowering("SPLIT_V", ignores=["num_splits"], types="moved")
def split_v(node: Node) -> list[Tensor]:
    x, sizes = node.input(0), node.ints(1, "sizes")
    axis = node.axis(2, x.rank)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return tosa.split(x, sizes, axis)
