"""Loop and Scan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Body, Node
from tosakit.compiler.frontends.onnx.shapes import is_known, number
from tosakit.compiler.frontends.onnx.values import Item, Value, elements_in, flag_of, index, items_like, values_in
from tosakit.compiler.lowerings.regions import Closure, tentatively
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, UnsupportedError

_MOST_UNROLLED = 4  # turns of a loop that need not be unrolled
_MOST_PEELED = 2  # turns that may go by before a loop's shapes settle

# From the turn's number, the condition, the state and the tensors from outside, to the condition, the state, and
# the values that are stacked.
Step = Callable[[Tensor, Tensor, Sequence[Item], Sequence[Item]], tuple[Tensor, list[Item], list[Value]]]


def _kind(item: Item) -> Any:
    return list(map(_kind, item)) if isinstance(item, tuple) else item and f"{item.dtype}{list(item.shape)}"


def _blank(item: Item) -> Item:
    """Zeros of the same shapes and types, which outlive the ops that made the item."""
    return items_like([item], [tosa.full(x.shape, 0, x.dtype) for x in elements_in([item])])[0]


@lowers("Loop", takes="values")
def loop(
    node: Node, count: Value | None = None, condition: Value | None = None, *initial: Item, body: Body
) -> list[Item]:
    graph, turns = body.graph, None if count is None else count.numbers.reshape(())
    goes_on = tosa.const(True) if condition is None else flag_of(condition)
    require(turns is not None or condition is not None, "it has neither a count nor a condition, so it never ends")
    names = graph.inputs[2:]
    fixed = {
        name: x
        for name, result, x in zip(names, graph.outputs[1:], initial, strict=False)
        if graph.source(result) == name
    }
    is_entered = (goes_on if turns is None else goes_on & (turns > 0)).constant
    turn = body.given(fixed, hoist=bool(is_entered))
    moving = [place for place, name in enumerate(names) if name not in fixed]

    def merged(states: Sequence[Item]) -> list[Item]:
        current = dict(zip(moving, states, strict=True))
        return [current.get(place, x) for place, x in enumerate(initial)]

    def step(at: Tensor, holds: Tensor, states: Sequence[Item], outer: Sequence[Item]) -> Any:
        flag, *results = turn([index(at), Value(holds, holds.dtype), *merged(states)], outer)
        return (
            holds if condition is None else flag_of(flag),
            [results[place] for place in moving],
            results[len(initial) :],
        )

    final, stacked = _iterate(node, step, turns, goes_on, [initial[place] for place in moving], turn.captured)
    return [*merged(final), *stacked]


@lowers("Scan", takes="values")
def scan(
    node: Node,
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Item]:
    if node.opset < 9:
        raise UnsupportedError("the Scan of opset 8 has a batch axis; convert the model with onnx.version_converter")
    initial, zeros = inputs[: len(inputs) - num_scan_inputs], itertools.repeat(0)
    sequences = []
    for value, axis, backward in zip(
        inputs[len(initial) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
    ):
        x = tosa.move_axis(value.elements, axis, 0)
        sequences.append(value.holding(tosa.reverse(x, 0) if backward else x))
    length = sequences[0].shape[0]
    require(all(each.shape[0] == length for each in sequences), "its sequences must be equally long")
    turn = body.given({}, hoist=length != 0)

    def step(at: Tensor, holds: Tensor, states: Sequence[Item], outer: Sequence[Any]) -> Any:
        current = [each.holding(_row(each.elements, at)) for each in outer[: len(sequences)]]
        results = turn([*states, *current], outer[len(sequences) :])
        return holds, results[: len(initial)], results[len(initial) :]

    final, stacked = _iterate(
        node, step, tosa.const(length, np.int64), tosa.const(True), initial, [*sequences, *turn.captured]
    )
    for value, axis, backward in zip(stacked, scan_output_axes or zeros, scan_output_directions or zeros, strict=False):
        final.append(
            value.holding(tosa.move_axis(tosa.reverse(value.elements, 0) if backward else value.elements, 0, axis))
        )
    return final


def _row(x: Tensor, at: Tensor) -> Tensor:
    return tosa.take(x, at) if at.constant is None else x[at.constant.item()]


def _iterate(
    node: Node, step: Step, turns: Tensor | None, goes_on: Tensor, states: Sequence[Item], outer: Sequence[Item]
) -> tuple[list[Item], list[Value]]:
    """The final state, and the stacks. Turns are unrolled while shapes change, or depend on their number."""
    unrolled: list[list[Value]] = []
    refusal: Exception = UnsupportedError("its shapes change")
    for done in range(limits.MAX_UNROLLED_TURNS + 1):
        at = tosa.const(done, np.int64)
        is_entered = (goes_on if turns is None else goes_on & (turns > at)).constant
        if is_entered is not None and not is_entered and unrolled:
            return list(states), _joined(unrolled)
        is_short = turns is not None and turns.constant is not None and 0 < turns.constant <= _MOST_UNROLLED
        if is_entered is None or (done <= _MOST_PEELED and not (is_short and is_entered)):
            try:
                with tentatively():
                    states, stacks = _rolled(node, step, at, turns, goes_on, states, outer)
                return states, _joined([*unrolled, stacks])
            except (UnsupportedError, BuildError) as error:
                if not is_entered:
                    raise
                refusal = error
        goes_on, states, values = step(at, goes_on, states, outer)
        unrolled.append([value.holding(value.elements[None]) for value in values])
    raise UnsupportedError(
        f"{refusal}; and unrolled, the loop is over the limit of {limits.MAX_UNROLLED_TURNS:,} turns"
    )


def _joined(parts: Sequence[Sequence[Value]]) -> list[Value]:
    return [values[0].holding(tosa.concat(elements_in(values), 0)) for values in zip(*parts, strict=True)]


def _rolled(
    node: Node,
    step: Step,
    first: Tensor,
    turns: Tensor | None,
    goes_on: Tensor,
    states: Sequence[Item],
    outer: Sequence[Item],
) -> tuple[list[Item], list[Value]]:
    """The turns from `first` on, as one loop."""
    with tentatively(keep=False):
        _, following, values = step(first, goes_on, states, outer)
        blanks: list[Any] = list(map(_blank, values))
        if changed := [(a, b) for a, b in zip(map(_kind, states), map(_kind, following), strict=True) if a != b]:
            raise UnsupportedError("a turn changes {} to {}, and a loop must keep its shapes".format(*changed[0]))
    is_counted = True
    closure, count = Closure([value.held for value in values_in(outer)]), len(elements_in(states))
    end, done = tosa.const(np.iinfo(np.int64).max, np.int64) if turns is None else turns, first.numpy().item()
    most = sizes.high(number(end, "count")) if is_known(end) else value_range(end)[1]
    room = node.bound(most, -len(blanks)) - done if blanks else 0
    stacks = [tosa.full((1, max(room, 1), blank.held.size), 0, blank.held.dtype) for blank in blanks]

    def condition(at: Tensor, end: Tensor, holds: Tensor, *_: Tensor) -> Tensor:
        return holds & (at < end)

    def turn(at: Tensor, end: Tensor, holds: Tensor, *rest: Tensor) -> list[Tensor]:
        nonlocal is_counted
        passed, stacks = rest[count + len(blanks) :], rest[count : count + len(blanks)]
        holds, following, values = step(
            at, tosa.const(True), items_like(states, rest), items_like(outer, closure.inside(passed))
        )
        is_counted = holds.constant is not None and bool(holds.constant)
        row = (at - first).reshape(1, 1)
        stacks = tuple(
            tosa.scatter(stack, row, x.reshape(1, 1, -1)) for stack, x in zip(stacks, elements_in(values), strict=True)
        )
        return [at + 1, end, holds, *elements_in(following), *stacks, *passed]

    last, _, _, *rest = tosa.while_loop(
        condition, turn, [first, end, goes_on, *elements_in(states), *stacks, *closure.passed]
    )
    if blanks and not (is_counted and is_known(end) and goes_on.constant is not None):
        room = lengths.size_from(last - first, room)
    elif blanks:
        room = sizes.maximum(number(end, "count") - done, 0) if goes_on.constant else 0
    full = [
        tosa.narrow(x, 1, 0, room).reshape(room, *blank.shape) for x, blank in zip(rest[count:], blanks, strict=False)
    ]
    return items_like(states, rest), [blank.holding(x) for blank, x in zip(blanks, full, strict=True)]
