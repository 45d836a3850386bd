"""Where lengths enter and leave a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.sizes import Size, Symbol, Term, VaryingSize
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.lengths.axes import axis_of, compacted, data_of, wrap
from tosakit.compiler.tosa.lengths.values import value_of
from tosakit.runtime.abi.signature import Length, Place, TensorSpec
from tosakit.runtime.base.errors import BuildError


class Boundary:
    """Of a function that takes `inputs`, those named in `shapes` at any size up to their own."""

    def __init__(self, inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> None:
        self._bounds = [spec.shape for spec in inputs]
        self._shapes = [tuple(shapes.get(spec.name, spec.shape)) for spec in inputs]
        self._places: dict[Symbol, list[Place]] = {}
        for position, (spec, shape) in enumerate(zip(inputs, self._shapes, strict=True)):
            if len(shape) != len(spec.shape) or any(np.greater(sizes.bounds(shape), spec.shape)):
                raise BuildError(f"the input {spec} has no room for {list(shape)}")
            for axis, size in enumerate(shape):
                if isinstance(size, Size):
                    if size.factor != 1 or size.terms != (symbols := sizes.symbols_in(size)) or symbols[1:]:
                        raise VaryingSize(size)
                    self._places.setdefault(symbols[0], []).append((position, axis))

    @property
    def count(self) -> int:
        """How many lengths the function takes."""
        return len(self._places)

    def given(self, arguments: Sequence[Tensor]) -> dict[Term, Tensor]:
        return dict(zip(self._places, arguments[len(self._shapes) :], strict=True))

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(arguments, self._shapes, self._bounds, strict=False)
        return [wrap(x, list(map(axis_of, shape, bound))) for x, shape, bound in parts]

    def results(self, outputs: Sequence[Tensor]) -> tuple[list[Tensor], tuple[Place, ...]]:
        """What the function returns, and the axis that each length among that is of."""
        cuts = [(i, axis) for i, y in enumerate(outputs) for axis, size in enumerate(y.shape) if sizes.varies(size)]
        data = [data_of(compacted(y, range(y.rank))) for y in outputs]
        return [*data, *(value_of(outputs[position].shape[axis]) for position, axis in cuts)], tuple(cuts)

    def lengths(self, outputs: Sequence[Tensor], *, has_state: bool) -> tuple[Length, ...]:
        lengths = []
        for symbol, places in self._places.items():
            position, axis = places[0]
            least, step = int(symbol.values[0]), int(np.gcd.reduce(np.diff(symbol.values)))
            takes_any = len(symbol.values) == self._bounds[position][axis]
            is_free = takes_any and not has_state and len(dict(places)) == len(places)
            split = _items_along(symbol, outputs) if is_free and not symbol.is_mixed else ()
            lengths.append(Length(symbol.name, tuple(places), least, step or self._bounds[position][axis], split))
        return tuple(lengths)


def _items_along(symbol: Symbol, outputs: Sequence[Tensor]) -> tuple[int, ...]:
    """The one axis of each output that has the symbol's size, if its others are the same for any run of items."""
    axes = []
    for y in outputs:
        found = [axis for axis, size in enumerate(y.shape) if symbol in sizes.symbols_in(size)]
        is_regular = all(other.is_named for other in sizes.symbols_in(*y.shape))
        if not is_regular or len(found) != 1 or y.shape[found[0]] != Size.of(1, [symbol]):
            return ()
        axes += found
    return tuple(axes)
