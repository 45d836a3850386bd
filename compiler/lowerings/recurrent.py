"""Recurrent cells, and the loop that runs one along the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.lowerings.scan import scan
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.patterns import compact


def lstm(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = tosa.split(from_input + from_hidden, 4, -1)
    cell = tosa.sigmoid(forget) * cell + tosa.sigmoid(admit) * tosa.tanh(candidate)
    return [tosa.sigmoid(emit) * tosa.tanh(cell), cell]


def gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (tosa.split(y, 3, -1) for y in (from_input, from_hidden))
    candidate = tosa.tanh(new_x + tosa.sigmoid(reset_x + reset_h) * new_h)
    return [(hidden - candidate) * tosa.sigmoid(keep_x + keep_h) + candidate]


def _for_a_loop(x: Tensor) -> Callable[[], Tensor] | None:
    """What makes a constant again inside a loop's body. None for a tensor that has to be carried there."""
    if x.constant is not None:
        return lambda: tosa.const(x)
    weights = compact.match(x)
    return None if weights is None else lambda: weights.tensor(x.dtype)


def recur(
    step: Callable[..., list[Tensor]], items: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """As `scan`, where `step(item, states, weights)` may also use tensors from outside, which it is handed."""
    makers = [_for_a_loop(weight) for weight in weights]

    def body(item: Tensor, *carried: Tensor) -> list[Tensor]:
        current, passed = carried[: len(states)], carried[len(states) :]
        given = iter(passed)
        return [*step(item, current, [make() if make else next(given) for make in makers]), *passed]

    y, final = scan(body, items, [*states, *(w for w, make in zip(weights, makers, strict=True) if not make)])
    return y, final[: len(states)]
