"""Running a step function along the first axis of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.sizes import varies

# Beyond this many steps, a loop saves more compile time than it costs at run time.
_MAX_UNROLLED_STEPS = 4


def scan(
    step: Callable[..., Sequence[Tensor]], sequence: Tensor, states: Sequence[Tensor], *, unroll: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """The first state after each step, stacked, and the final states. `step(item, *states)` gives the next states.

    Unless it is unrolled, `step` may use constants but no other tensor from outside.
    """
    length, shape = sequence.shape[0], states[0].shape
    if not varies(length) and (unroll or length <= _MAX_UNROLLED_STEPS):
        history = []
        for time in range(length):
            states = step(sequence[time], *states)
            history.append(states[0])
        return tosa.stack(history, 0), list(states)

    def body(time: Tensor, items: Tensor, history: Tensor, *current: Tensor) -> list[Tensor]:
        following = step(tosa.gather(items, time).reshape(sequence.shape[1:]), *current)
        return [time + 1, items, tosa.scatter(history, time, following[0].reshape(1, 1, -1)), *following]

    blank = tosa.full((1, length, states[0].size), 0, states[0].dtype)
    carried = [tosa.const([[0]]), sequence.reshape(1, length, -1), blank, *states]
    _, _, stacked, *final = tosa.while_loop(lambda time, *_: time < length, body, carried)
    return stacked.reshape(length, *shape), final
