"""Users' lowerings of their own ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tosakit.compiler.frontends.custom_ops import call_custom
from tosakit.compiler.frontends.onnx.registry import Lowering
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.tosa import Tensor


@dataclass(frozen=True)
class CustomOp:
    """One use of an op. An input that is left out is None, and `options` are its attributes."""

    name: str
    inputs: list[Tensor | None]
    options: dict[str, Any]


def lowering(function: Callable[[CustomOp], Any]) -> Lowering:
    def lower(node: Node, /, *inputs: Tensor | None, **_: Any) -> list[Tensor]:
        options = {name: each.value for name, each in node.scope.attributes_of(node.operator).items()}
        absent = [None] * (len(node.inputs) - len(inputs))
        op = CustomOp(node.operator.kind, [*inputs, *absent], options)
        return call_custom(function, op, len(node.operator.outputs))

    return Lowering(lower, draws=True)
