"""Recurrent layers as loops, and a decoder's cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings.linear import dense
from tosakit.compiler.lowerings.recurrent import gru, lstm, recur
from tosakit.compiler.tosa import Tensor, lengths

_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": lstm,
    "gru": gru,
    "rnn_tanh": lambda from_input, from_hidden, hidden: [tosa.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, hidden: [tosa.clamp(from_input + from_hidden, 0)],
}


def _one_direction(
    cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], biased: bool
) -> tuple[Tensor, list[Tensor]]:
    """`weights` are torch's: those of the input and the hidden state, their biases, and a projection."""

    def step(item: Tensor, current: Sequence[Tensor], inner: list[Tensor]) -> list[Tensor]:
        weight, *rest = inner
        hidden, *others = _CELLS[cell](item, dense(current[0], weight, rest.pop(0) if biased else None), *current)
        return [dense(hidden, rest[0]) if rest else hidden, *others]

    from_input = dense(x, weights[0], weights[2] if biased else None)
    return recur(step, from_input, states, [weights[1], *weights[2 + biased :]])


@lowers("tosakit::recurrent")
def recurrent(
    call: Call, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], cell: str, biased: bool, directions: int
) -> list[Tensor]:
    count = states[0].shape[0]
    each, finals = len(weights) // count, []
    for first in range(0, count, directions):
        outputs = []
        for position in range(first, first + directions):
            own, start = weights[position * each : (position + 1) * each], [state[position] for state in states]
            y, final = _one_direction(cell, x if position == first else tosa.reverse(x, 0), start, own, biased)
            outputs.append(y if position == first else tosa.reverse(y, 0))
            finals.append(final)
        x = tosa.concat(outputs, -1)
    return [x, *(tosa.stack(parts, 0) for parts in zip(*finals, strict=True))]


@lowers("tosakit::first_rows")
def first_rows(call: Call, x: Tensor, axis: int, count: Tensor) -> Tensor:
    return lengths.masked(x, axis, count, 0)


@lowers("tosakit::with_rows")
def with_rows(call: Call, cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return tosa.scatter(cache, tosa.broadcast_to(slots, rows.shape[:2]), rows)
