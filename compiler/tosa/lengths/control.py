"""Rules for loops and conditionals, whose regions are handed the lengths as well."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Axis, current_scope, scope_with
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.core.sizes import Symbol, VaryingSize
from tosakit.compiler.tosa.lengths.axes import (
    axes_of,
    axis_of,
    compacted,
    data_of,
    room_of,
    same_layout,
    size_of,
    with_axis,
    with_room,
    wrap,
)
from tosakit.compiler.tosa.lengths.values import computed
from tosakit.compiler.tosa.ops.control import Body
from tosakit.runtime.base.errors import BuildError


class _Inputs:
    """What a region takes: the data of some tensors, and then each length."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = [compacted(computed(x), range(x.rank)) for x in tensors]
        self.axes = list(map(axes_of, tensors))
        self._lengths = {key: value for key, value in current_scope().values.items() if isinstance(key, Symbol)}
        self.tensors = [*map(data_of, tensors), *self._lengths.values()]

    def inside(self, body: Body, *, passes_lengths: bool = False) -> Body:
        def build(*tensors: Tensor) -> list[Tensor]:
            lengths = tensors[len(self.axes) :]
            with scope_with(dict(zip(self._lengths, lengths, strict=True))):
                results = list(map(computed, body(*map(wrap, tensors, self.axes))))
            return [*results, *lengths] if passes_lengths else results

        return build


def _laid_out(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The data of `x`, for axes without gaps."""
    if x.shape != (shape := tuple(map(size_of, axes))):
        raise BuildError(f"a loop or a conditional must give one shape, not {list(shape)} and {list(x.shape)}")
    for position, axis in enumerate(axes):
        if not same_layout(axes_of(x)[position], axis):
            x = with_axis(x, with_room(x, position, room_of(axis)), position, axis)
    return data_of(x)


@rule
def while_loop(condition: Callable[..., Tensor], body: Body, carried: Sequence[Tensor]) -> list[Tensor]:
    inputs = _Inputs(carried)
    test = inputs.inside(lambda *values: [condition(*values)])

    def step(*values: Tensor) -> list[Tensor]:
        return [_laid_out(y, axes) for y, axes in zip(body(*values), inputs.axes, strict=True)]

    with scope_with({}):
        results = tosa.while_loop(lambda *x: test(*x)[0], inputs.inside(step, passes_lengths=True), inputs.tensors)
    return list(map(wrap, results, inputs.axes))


@rule
def cond_if(condition: Tensor, then: Body, otherwise: Body, tensors: Sequence[Tensor]) -> list[Tensor]:
    inputs, condition, known = _Inputs(tensors), computed(condition), current_scope().values
    layouts: list[list[Axis]] = []

    def branch(body: Body) -> Body:
        def build(*values: Tensor) -> list[Tensor]:
            results = body(*values)
            shapes = [size for y in results for size in y.shape]
            if not all(symbol in known for symbol in sizes.symbols_in(*shapes)):
                raise VaryingSize(*shapes)
            layouts[:] = layouts or [list(map(axis_of, y.shape)) for y in results]
            return [_laid_out(y, axes) for y, axes in zip(results, layouts, strict=True)]

        return inputs.inside(build)

    with scope_with({}):
        results = tosa.cond_if(condition, branch(then), branch(otherwise), inputs.tensors)
    return list(map(wrap, results, layouts))
