"""The calls on which a model is calibrated and judged."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.sources import Source
from tosakit.measuring.timing import restarting
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import Error
from tosakit.runtime.executable import Executable, results_of

_MOST_KEPT, _KEPT_ELEMENTS = 64, 1 << 25
_ENOUGH = 8  # calls at a size, for it to need no others
_FEWEST_STRETCHED, _MOST_STRETCHED = 4, 32
_HELD_OUT_ONE_IN = 4


@dataclass(frozen=True, eq=False)
class Call:
    """`arrays` are at their own lengths. `position` is that of the item in the data set, if it is one."""

    fit: sizes.Fit
    arrays: Sequence[Array]
    position: int | None = None

    @property
    def symbol(self) -> str:
        return self.fit.signature.function

    def arguments(self) -> list[Array]:
        """No result depends on what lies beyond a length. With the data repeated there, no range does either."""
        signature = self.fit.signature
        filled = [_resized(x, spec.shape) for x, spec in zip(self.arrays, signature.inputs, strict=True)]
        return self.fit.padded(filled if signature.lengths else self.arrays)


def _resized(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    x = x[tuple(map(slice, shape))]
    return np.pad(x, [(0, size - own) for size, own in zip(shape, x.shape, strict=True)], "wrap")


class Calls:
    """A data set is for the first signature, and also serves each other one that takes the same inputs.

    A size that it hardly reaches is called with items that are repeated or cut to fit. `kept` is a sample of all.
    """

    def __init__(self, module: Module, data: DataSet) -> None:
        self._data, groups = data, sizes.by_name(module.signatures)
        kinds = {name: [[(x.shape, x.dtype) for x in each.inputs] for each in group] for name, group in groups.items()}
        self._groups = [groups[name] for name, kind in kinds.items() if kind == kinds[module.signatures[0].name]]
        self._stretched: list[Call] = []
        self._sample: list[Call] = []
        for group in self._groups:
            sample, filling, elements = _survey(self._of(group, "Reading"), in_a_row=bool(module.variables))
            self._sample += sample
            self._count = filling.total()
            for size in group:
                if filling[size.function] < min(_ENOUGH, filling.total()):
                    count = max(4 * elements // sizes.elements(size), _FEWEST_STRETCHED)
                    self._stretched += [_stretched(call, size) for call in sample[: min(count, _MOST_STRETCHED)]]
        self.kept = [*self._sample, *self._stretched]
        self._held_out: set[int | None] = set()

    def _of(self, group: Sequence[Signature], title: str) -> Iterator[Call]:
        return (Call(x.fit, x.unpadded, at) for at, x in enumerate(self._data.samples(group, title)))

    def hold_out(self) -> None:
        """Judge on other items than are calibrated on, if there are enough: int4 fits its weights to those."""
        if len(self._sample) >= 2 * _ENOUGH:
            self.kept = self._sample[:: math.ceil(len(self._sample) * _HELD_OUT_ONE_IN / self._count)]
            self._held_out = {call.position for call in self.kept}

    def run(self, observed: Module) -> Iterator[tuple[str, list[Array]]]:
        """Calibrate."""
        executable = compiled(observed)
        real = (call for group in self._groups for call in self._of(group, "Calibrating"))
        wanted = (call for call in real if call.position not in self._held_out)
        for call, results in results_for(executable, itertools.chain(wanted, self._stretched), executable.reset):
            yield call.symbol, results


def _survey(calls: Iterable[Call], *, in_a_row: bool) -> tuple[list[Call], Counter[str | None], int]:
    """A sample, how many calls fill over half of each size, and the elements of all."""
    sample, filling, elements, stride = list[Call](), Counter[str | None](), 0, 1
    for at, call in enumerate(calls):
        size = sum(x.size for x in call.arrays)
        elements += size
        filling[call.symbol if 2 * size >= sizes.elements(call.fit.signature) else None] += 1
        is_full = len(sample) >= min(max(_KEPT_ELEMENTS // max(size, 1), 2), _MOST_KEPT)
        if is_full and not in_a_row and at % stride == 0:
            sample, stride, is_full = sample[::2], 2 * stride, False
        if not is_full and at % stride == 0:
            sample.append(Call(call.fit, [x.copy() for x in call.arrays], at))  # a loader may reuse its buffers
    return sample, filling, elements


def _stretched(call: Call, size: Signature) -> Call:
    arrays = [_resized(x, spec.shape) for x, spec in zip(call.arrays, size.inputs, strict=True)]
    return Call(sizes.pick([size], tuple(x.shape for x in arrays)), arrays)


def compiled(module: Module) -> Executable:
    return Recipe(lambda module: module, None, BuildOptions(), cached=False).build(Source.of(module))


def results_for(
    executable: Executable,
    calls: Iterable[Call],
    reset: Callable[[], object],
    arguments: Callable[[Call], Sequence[Array]] = Call.arguments,
) -> Iterator[tuple[Call, list[Array]]]:
    """From functions that are called by their symbols. A call that we made up is left out if the model refuses it."""
    for call in calls:
        try:
            run = functools.partial(results_of, executable.signatures[call.symbol])
            results = restarting(run, reset)(arguments(call))
        except Error:
            if call.position is not None:
                raise
            reset()
        else:
            yield call, results
