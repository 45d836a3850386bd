"""Users' lowerings of their own custom ops."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tosakit.compiler.frontends.tflite import registry
from tosakit.compiler.frontends.tflite.model import TensorInfo
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError

_registered: set[str] = set()


class CustomOp:
    """One use of a custom op. A uint8 tensor appears as the int8 that is 128 smaller, and so does its zero point."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def inputs(self) -> list[Tensor | None]:
        """Tensors of the builder, and None for an optional input that is absent."""
        return [self._node.optional(position) for position in range(len(self._node.values))]

    @property
    def input_specs(self) -> list[TensorSpec | None]:
        operands = map(self._node.optional, range(len(self._node.values)))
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


Function = TypeVar("Function", bound=Callable[[CustomOp], Tensor | Sequence[Tensor]])


def custom_op(name: str) -> Callable[[Function], Function]:
    """Register a function that lowers the TFLite custom op `name`, in place of any earlier one.

    It takes a `CustomOp`, and returns a tensor of the builder for each output.
    """
    if not isinstance(name, str):
        raise UsageError('custom_op needs the name of the op, as in @tosakit.custom_op("Swish")')

    def register(function: Function) -> Function:
        label = getattr(function, "__name__", repr(function))

        def lower(node: Node) -> Sequence[Tensor]:
            try:
                returned = function(CustomOp(node))
            except Exception as error:
                raise UnsupportedError(f"its lowering {label} failed: {_describe(error)}") from error
            results: Sequence[Any] = returned if isinstance(returned, list | tuple) else [returned]
            if len(results) != len(node.outputs) or not all(isinstance(result, Tensor) for result in results):
                raise UnsupportedError(
                    f"its lowering {label} must return a tensor for each of {len(node.outputs)} outputs,"
                    f" but returns {returned!r}"
                )
            return results

        registry.load_ops()  # first, so that tosakit's own lowering does not displace this one
        registry.lowering(name, custom=True, types="any", note=f"yours: {label}")(lower)
        _registered.add(name)
        vars(function)["lowers_custom_op"] = name  # so that a plugin that holds nothing else is not taken for empty
        return function

    return register


def has_user_lowerings() -> bool:
    """Whether an import may depend on code outside this package."""
    return bool(_registered)


def _spec(info: TensorInfo, shape: tuple[int, ...]) -> TensorSpec:
    quantization = info.quantization
    if quantization is None or quantization.per_channel:
        return TensorSpec(info.name, shape, info.dtype)
    return TensorSpec(info.name, shape, info.dtype, quantization.scale, quantization.zero_point)


def _describe(error: Exception) -> str:
    """The cause, and the line of the user's function that led to it."""
    cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return f"{cause} ({frames[0].filename}:{frames[0].lineno})" if frames else cause
