"""The functions of float32 in which IREE's own fall short."""

from __future__ import annotations

from tosakit.compiler.backend.expansions.transcendental import SERIES
from tosakit.compiler.backend.iree.legalize.inline import inline_elementwise
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import element_name
from tosakit.compiler.tosa.ops import real


@legalizes("tosa.sin", "tosa.cos")
def sine_of_any_angle(op: Op) -> Tensor:
    """IREE's loses a digit for each digit of the angle, and rotary embeddings have large angles."""
    return SERIES[op.name](*op.operands)


@legalizes("tosa.pow")
def square_root(op: Op) -> Tensor | None:
    if not real.is_square_root(op):
        return None
    return inline_elementwise(f"math.sqrt %x0 : {element_name(op.result.dtype)}", op.operands[:1], op.result)
