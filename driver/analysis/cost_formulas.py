"""Counting a model at the sizes of its named axes, which gives its costs as formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tosakit.compiler.cost.rows import Tally
from tosakit.compiler.cost.traffic import Precision, Width
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.axes import Dims, axes_of
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True)
class Dimensions:
    """The axes of inputs as the user named them, and the sizes that the model allows for each name."""

    axes: Dims = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def exported_with(cls, source: Source) -> Dimensions:
        return cls() if source.options.input_shapes else cls(*source.frontend.named_axes(source.model))


def count_as_formulas(
    source: Source,
    counter: Callable[[Module, Precision], Tally],
    rewrite: Callable[[Module], Module],
    widths: tuple[Width, Width],
    dimensions: Dimensions,
) -> Tally:
    from tosakit.compiler.cost.formulas import as_formulas, sizes_near  # SymPy takes a second to import

    if dimensions.axes and not source.frontend.reference:
        raise UsageError("a TOSA module's shapes are fixed; give the model that it came from to get formulas")
    first = source.at({}).load()
    shapes = {spec.name: spec.shape for signature in first.signatures[:1] for spec in signature.inputs}
    inputs = {name: axes_of(name, given, shapes) for name, given in dimensions.axes.items()}
    examples = {
        axis.name: (size - axis.offset) // axis.factor
        for name, axes in inputs.items()
        for axis, size in zip(axes, shapes[name], strict=True)
        if axis.name
    }
    named_widths = [width for width in widths if isinstance(width, str)]
    for name in named_widths:
        if not name.isidentifier() or name in examples:
            raise UsageError(f"{name!r} cannot name a number of bytes; use a word such as 'w' that names nothing else")

    @functools.lru_cache(maxsize=1)  # a module holds all the weights
    def module_at(*values: int) -> Module:
        sizes = dict(zip(examples, values, strict=True))
        wanted = {name: tuple(axis.size(sizes) for axis in axes) for name, axes in inputs.items()}
        return rewrite(first if wanted.items() <= shapes.items() else source.at(wanted).load())

    def count_at(sizes: dict[str, int]) -> Tally:
        precision = Precision.of(*(sizes[width] if isinstance(width, str) else width for width in widths))
        return counter(module_at(*(sizes[name] for name in examples)), precision)

    candidates = {name: sizes_near(n, *dimensions.ranges.get(name, (2, math.inf))) for name, n in examples.items()}
    with progress.step("Counting at several sizes"):
        return as_formulas(count_at, candidates, named_widths)
