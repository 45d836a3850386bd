"""Recurrent layers as loops, and a decoder's cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.torch.operators import past_the_context
from tosakit.compiler.frontends.torch.ops.linear import linear
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import attention
from tosakit.compiler.lowerings.scan import scan
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.patterns import compact


def _lstm(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = tosa.split(from_input + from_hidden, 4, -1)
    cell = tosa.sigmoid(forget) * cell + tosa.sigmoid(admit) * tosa.tanh(candidate)
    return [tosa.sigmoid(emit) * tosa.tanh(cell), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (tosa.split(y, 3, -1) for y in (from_input, from_hidden))
    candidate = tosa.tanh(new_x + tosa.sigmoid(reset_x + reset_h) * new_h)
    return [(hidden - candidate) * tosa.sigmoid(keep_x + keep_h) + candidate]


_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, hidden: [tosa.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, hidden: [tosa.clamp(from_input + from_hidden, 0)],
}


def _for_a_loop(x: Tensor) -> Callable[[], Tensor] | None:
    """What makes a constant again inside a loop's body. None for a tensor that has to be carried there."""
    if x.constant is not None:
        return lambda: tosa.const(x)
    weights = compact.match(x)
    return None if weights is None else lambda: weights.tensor(x.dtype)


def _one_direction(
    call: Call, cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], biased: bool
) -> tuple[Tensor, list[Tensor]]:
    """`weights` are torch's: those of the input and the hidden state, their biases, and a projection."""
    from_input = linear(call, x, weights[0], weights[2] if biased else None).reshape(*x.shape[:2], -1)
    inner = [weights[1], *weights[2 + biased :]]
    makers = [_for_a_loop(weight) for weight in inner]

    def step(item: Tensor, *carried: Tensor) -> list[Tensor]:
        current, passed = carried[: len(states)], carried[len(states) :]
        given = iter(passed)
        weight, *rest = (make() if make else next(given) for make in makers)
        from_hidden = linear(call, current[0], weight, rest.pop(0) if biased else None).reshape(item.shape)
        hidden, *others = _CELLS[cell](item, from_hidden, *current)
        hidden = linear(call, hidden, rest[0], None).reshape(current[0].shape) if rest else hidden
        return [hidden, *others, *passed]

    y, final = scan(step, from_input, [*states, *(w for w, make in zip(inner, makers, strict=True) if not make)])
    return y, final[: len(states)]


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
            y, final = _one_direction(call, cell, x if position == first else tosa.reverse(x, 0), start, own, biased)
            outputs.append(y if position == first else tosa.reverse(y, 0))
            finals.append(final)
        x = tosa.concat(outputs, -1)
    return [x, *(tosa.stack(parts, 0) for parts in zip(*finals, strict=True))]


@lowers("tosakit::advance")
def advance(call: Call, position: Tensor, count: int, context: int) -> list[Tensor]:
    """Every write of state depends on the check, so a call that does not fit changes nothing."""
    position = checks.require(position <= context - count, position, past_the_context(context))
    return [position + np.arange(count), position + count]


@lowers("tosakit::attend_to_cache")
def attend_to_cache(call: Call, *operands: Any) -> list[Tensor]:
    return attention.attend_to_cache(*operands)
