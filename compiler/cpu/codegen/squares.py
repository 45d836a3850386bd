"""A square matrix that is held as one vector for each row."""

from __future__ import annotations

from collections.abc import Sequence

from tosakit.compiler.cpu.codegen.value import Value


def _traded(low: Value, high: Value, bit: int) -> tuple[Value, Value]:
    """One bit of the lane's number changes places with the choice between the two vectors."""
    lanes = low.lanes
    return (
        low.shuffle([lanes + lane - bit if lane & bit else lane for lane in range(lanes)], high),
        low.shuffle([lanes + lane if lane & bit else lane + bit for lane in range(lanes)], high),
    )


def transposed(vectors: Sequence[Value]) -> list[Value]:
    lanes, rows = len(vectors), list(vectors)
    for bit in (1 << place for place in range(lanes.bit_length() - 1)):
        for i in (i for i in range(lanes) if not i & bit):
            rows[i], rows[i + bit] = _traded(rows[i], rows[i + bit], bit)
    return rows


def lane_sums(vectors: Sequence[Value], bit: int = 1) -> Value:
    """Of each row."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return lane_sums([Value.__add__(*_traded(*pair, bit)) for pair in pairs], 2 * bit)
