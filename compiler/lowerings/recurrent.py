"""Recurrent cells, and the loop that runs one along the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.lowerings.regions import Closure
from tosakit.compiler.lowerings.scan import scan
from tosakit.compiler.tosa import Tensor

Activations = Sequence[Callable[[Tensor], Tensor]]  # of the gates, of the candidate, and of an LSTM's output


def lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    cell: Tensor,
    activations: Activations = (tosa.sigmoid, tosa.tanh, tosa.tanh),
    peepholes: Tensor | None = None,
    *,
    coupled: bool = False,
) -> list[Tensor]:
    """`peepholes` has a row for each gate. A `coupled` cell forgets as much as it admits."""
    (admit, forget, candidate, emit), (gate, squash, finish) = tosa.split(from_input + from_hidden, 4, -1), activations
    if peepholes is not None:
        admit, forget = admit + cell * peepholes[0], forget + cell * peepholes[1]
    cell = (1 - gate(admit) if coupled else gate(forget)) * cell + gate(admit) * squash(candidate)
    return [gate(emit if peepholes is None else emit + cell * peepholes[2]) * finish(cell), cell]


def gru(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, activations: Activations = (tosa.sigmoid, tosa.tanh)
) -> list[Tensor]:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (tosa.split(y, 3, -1) for y in (from_input, from_hidden))
    gate, squash = activations
    candidate = squash(new_x + gate(reset_x + reset_h) * new_h)
    return [(hidden - candidate) * gate(keep_x + keep_h) + candidate]


def recur(
    step: Callable[..., list[Tensor]], items: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """As `scan`, where `step(item, states, weights)` may also use tensors from outside, which it is handed."""
    closure = Closure(weights)

    def body(item: Tensor, *carried: Tensor) -> list[Tensor]:
        current, passed = carried[: len(states)], carried[len(states) :]
        return [*step(item, current, closure.inside(passed)), *passed]

    y, final = scan(body, items, [*states, *closure.passed])
    return y, final[: len(states)]
