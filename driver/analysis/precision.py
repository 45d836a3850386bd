"""Telling a fault from the limits of float32: an output's parts of unlike size, and a second run in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.models.sources import Source
from tosakit.measuring.differences import Difference, difference
from tosakit.passes import module_pass
from tosakit.passes.engine.retype import retype
from tosakit.pipeline.optimize import optimize
from tosakit.runtime.executable import Executable, results_of

_GAP = 10  # between the extents of two parts
_FEWEST_IN_A_SLICE = 8


@dataclass(frozen=True)
class Part:
    """Some of an array's slices along one axis, or all of it. `whole` is the tolerance of the whole array."""

    axis: int = 0
    positions: tuple[int, ...] = ()
    whole: float = 0.0

    def __str__(self) -> str:
        return f"{len(self.positions)} small slices along axis {self.axis}" if self.positions else ""

    def difference(self, got: Array, expected: Array, tolerance: float | None = None) -> Difference:
        """Small values are often sums of large ones, so a part keeps a share of the whole's tolerance."""
        if not self.positions or got.shape != expected.shape:
            return difference(got, expected, tolerance)
        found = difference(got.take(self.positions, self.axis), expected.take(self.positions, self.axis))
        only_rounding = found.extent < self.whole / 100
        return replace(found, tolerance=max(found.tolerance, self.whole / (100 if only_rounding else 1000)))


def small_parts(expected: Array, whole: Difference) -> Iterator[Part]:
    """Slices that are all far smaller than the rest, as a detector's scores are beside its boxes in pixels."""
    magnitudes = np.abs(np.nan_to_num(expected, nan=0, posinf=0, neginf=0))
    for axis, count in enumerate(expected.shape):
        if count < 2 or expected.size // count < _FEWEST_IN_A_SLICE:
            continue
        extents = magnitudes.max(axis=tuple(other for other in range(expected.ndim) if other != axis))
        ordered = np.sort(extents)[::-1]
        if (gaps := np.flatnonzero(ordered[1:] < ordered[:-1] / _GAP)).size:
            positions = np.flatnonzero(extents < ordered[gaps[0]])
            small = magnitudes.take(positions, axis)
            if 2 * np.count_nonzero(small) > small.size:  # not the remains of a ReLU
                yield Part(axis, tuple(positions.tolist()), whole.tolerance)


@module_pass
def _in_float64(module: Module) -> None:
    retype(module.walk(), np.float64)


class PlainIree:
    """A model's TOSA by the route that leaves out our passes and our kernels, in its own types or in float64."""

    name = "IREE's own kernels, with no passes"

    def __init__(self, source: Source, *, cached: bool, wide: bool = False) -> None:
        self._source, self._cached, self._wide = source, cached, wide
        self._executable: Executable | None = None

    def __call__(self, *arrays: Array) -> list[Array]:
        self._executable = self._executable or self._build(self._source)
        return results_of(self._executable, arrays)

    def reset(self) -> None:
        if self._executable:
            self._executable.reset()

    def layers(self, arrays: Sequence[Array], keys: Sequence[str]) -> dict[str, Array]:
        module, taps = self._source.load_layers()
        results = results_of(self._build(Source.of(module)), arrays)
        return dict(zip((tap.key for tap in taps), results[len(results) - len(taps) :], strict=True))

    def in_float64(self) -> PlainIree:
        return PlainIree(self._source, cached=self._cached, wide=True)

    def _build(self, source: Source) -> Executable:
        options = BuildOptions(backend="iree", threads=1)
        if self._wide:
            return Recipe(lambda module: optimize(module, [_in_float64]), None, options, self._cached).build(source)
        return Recipe(lambda module: module, "none", options, self._cached).build(source)
