"""Users' lowerings of their own custom ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tosakit.compiler.frontends.custom_ops import CustomOps, call_custom, declared_custom_ops
from tosakit.compiler.frontends.tflite import registry
from tosakit.compiler.frontends.tflite.model import TensorInfo
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.registry import Lowering, Lowerings
from tosakit.compiler.frontends.tflite.values import Dequantized
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.abi.signature import TensorSpec


class CustomOp:
    """One use of a custom op. A uint8 tensor appears as the int8 that is 128 smaller, and so does its zero point."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._count = len(node.values)  # the user's function may leave any of them unread

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def inputs(self) -> list[Tensor | None]:
        """Tensors of the builder, and None for an optional input that is absent."""
        operands = map(self._node.optional, range(self._count))
        return [Tensor(x.numpy()) if isinstance(x, Dequantized) else x for x in operands]  # so that it has `.constant`

    @property
    def input_specs(self) -> list[TensorSpec | None]:
        operands = map(self._node.optional, range(self._count))
        return [None if x is None else _spec(x.info, x.shape) for x in operands]

    @property
    def output_specs(self) -> list[TensorSpec]:
        """Results must have these dtypes. The shapes are the file's, and hold for its own input shapes only."""
        return [_spec(info, info.shape) for info in self._node.outputs]

    @property
    def options(self) -> dict[str, Any]:
        """The op's options, where they are a flexbuffer map, as TensorFlow's converter writes them."""
        return self._node.attributes

    @property
    def raw_options(self) -> bytes:
        return self._node.custom_options


def lowerings_with(custom_ops: CustomOps) -> Lowerings:
    """tosakit's own, and the user's in place of any of the same name."""
    return registry.built_in() | {(name, True): _lowering(name, function) for name, function in custom_ops.items()}


def _lowering(name: str, function: Callable[[CustomOp], Any]) -> Lowering:
    def lower(node: Node) -> Sequence[Tensor]:
        return call_custom(function, CustomOp(node), len(node.outputs))

    label = getattr(function, "__name__", repr(function))
    return Lowering(name, True, lower, (), "any", f"yours: {label}")


def lowerings() -> list[Lowering]:
    """What an import would use now: the builtin ops by name, then the custom ones."""
    return sorted(lowerings_with(declared_custom_ops()).values(), key=lambda entry: (entry.is_custom, entry.name))


def _spec(info: TensorInfo, shape: tuple[int, ...]) -> TensorSpec:
    quantization = info.quantization
    if quantization is None or quantization.per_channel:
        return TensorSpec(info.name, shape, info.dtype)
    return TensorSpec(info.name, shape, info.dtype, quantization.scale, quantization.zero_point)
