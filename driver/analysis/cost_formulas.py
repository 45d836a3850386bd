"""Counting a model at the sizes of its named axes, which gives its costs as formulas."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from tosakit.compiler.cost.rows import Tally
from tosakit.compiler.cost.traffic import Precision, Width
from tosakit.compiler.tosa.module import Module
from tosakit.inputs.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError

Dims: TypeAlias = Mapping[str, Sequence[Any] | Mapping[int, Any]]

_LINEAR = re.compile(r"(?:([1-9]\d*)\*)?([^\W\d]\w*)([+-]\d+)?")


@dataclass(frozen=True)
class Dimensions:
    """The axes of inputs as the user named them, and the sizes that the model allows for each name."""

    axes: Dims = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def exported_with(cls, source: Source) -> Dimensions:
        if source.kind != "torch" or isinstance(source.model, Path) or source.options.input_shapes:
            return cls()
        from tosakit.compiler.frameworks.torch.dimensions import named_dimensions

        return cls(*named_dimensions(source.model))


@dataclass(frozen=True)
class _Axis:
    """Of the size `factor * name + offset`. One without a name is fixed."""

    name: str
    factor: int
    offset: int

    @classmethod
    def of(cls, given: Any, size: int) -> _Axis:
        if given is None or (isinstance(given, int) and given > 0):
            return cls("", 0, given or size)
        text = getattr(given, "__name__", given)  # a torch.export.Dim
        if not isinstance(text, str) or not (found := _LINEAR.fullmatch(text.replace(" ", ""))):
            raise UsageError(f"{given!r} cannot describe an axis; use a size, or a name as in 'batch' or '2*n + 1'")
        return cls(found[2], int(found[1] or 1), int(found[3] or 0))

    def size(self, sizes: Mapping[str, int]) -> int:
        return self.factor * sizes.get(self.name, 0) + self.offset


def count_as_formulas(
    source: Source,
    counter: Callable[[Module, Precision], Tally],
    rewrite: Callable[[Module], Module],
    widths: tuple[Width, Width],
    dimensions: Dimensions,
) -> Tally:
    from tosakit.compiler.cost.formulas import as_formulas, sizes_near  # SymPy takes a second to import

    if dimensions.axes and source.kind == "tosa":
        raise UsageError("a TOSA module's shapes are fixed; give the model that it came from to get formulas")
    first = source.load()
    shapes = {spec.name: spec.shape for signature in first.signatures[:1] for spec in signature.inputs}
    inputs = {name: _axes_of(name, given, shapes) for name, given in dimensions.axes.items()}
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
        options = replace(source.options, input_shapes={**source.options.input_shapes, **wanted})
        return rewrite(first if wanted.items() <= shapes.items() else replace(source, options=options).load())

    def count_at(sizes: dict[str, int]) -> Tally:
        precision = Precision.of(*(sizes[width] if isinstance(width, str) else width for width in widths))
        return counter(module_at(*(sizes[name] for name in examples)), precision)

    candidates = {name: sizes_near(n, *dimensions.ranges.get(name, (2, math.inf))) for name, n in examples.items()}
    with progress.step("Counting at several sizes"):
        return as_formulas(count_at, candidates, named_widths)


def _axes_of(name: str, given: Any, shapes: Mapping[str, Sequence[int]]) -> list[_Axis]:
    if name not in shapes:
        raise UsageError(f"the model has no input {name!r}; it has {', '.join(map(repr, shapes)) or 'none'}")
    rank = len(shapes[name])
    if isinstance(given, Mapping) and given.keys() <= set(range(rank)):
        given = [given.get(axis) for axis in range(rank)]
    if not isinstance(given, list | tuple) or len(given) != rank:
        raise UsageError(f"the input {name!r} has {rank} axes; give a name, a size or None for each")
    return list(map(_Axis.of, given, shapes[name]))
