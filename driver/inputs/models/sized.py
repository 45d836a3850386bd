"""Importing a model at several sizes, each as a static function of one module."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.tosa.core import merge
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.compiler.tosa.core.sizes import named, varies
from tosakit.compiler.tosa.core.types import Shape
from tosakit.inputs.models.axes import Axis, Dims, axes_of, described, shapes_at
from tosakit.inputs.models.frontends import TORCH, Frontend
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.sizes import find, shortened

Axes: TypeAlias = Mapping[str, Sequence[Axis]]
Places: TypeAlias = list[tuple[Function, dict[str, int]]]  # each function, and the sizes that it was imported at

_MOST_FUNCTIONS = 256
_MOST_SPECIAL_CASES = 8  # for each size
_TOKEN_DIMS = {"input_ids": ("_", "seq")}  # of a language model with a context


class Source(Protocol):
    """A model as the user gave it, which `sources` hands over."""

    @property
    def model(self) -> Any: ...

    @property
    def frontend(self) -> Frontend: ...

    @property
    def options(self) -> ImportOptions: ...

    def at(self, shapes: Mapping[str, Sequence[int]], lengths: Mapping[str, Shape] | None = None) -> Source: ...

    def load(self) -> Module: ...


@dataclass(frozen=True)
class Sizes:
    """What the user asked for: every combination of `sizes`, in their order."""

    dims: Dims
    sizes: Mapping[str, tuple[int, ...]]
    pad: tuple[str, ...]

    @classmethod
    def of(cls, dims: Any, sizes: Any, pad: Any, context: int | None) -> Sizes | None:
        if dims is not None and not isinstance(dims, Mapping):
            raise UsageError(f'dims maps inputs to their axes, as in {{"ids": ("_", "seq")}}, not {dims!r}')
        if not isinstance(pad, Iterable | None):
            raise UsageError(f'pad lists the axes that may be padded, as in ["seq"], not {pad!r}')
        pad = (pad,) if isinstance(pad, str) else tuple(dict.fromkeys(pad or ()))
        if pad and context:
            raise UsageError("with context=, a call takes any number of tokens already; leave pad and sizes out")
        if sizes is None or (isinstance(sizes, Mapping) and not sizes):
            if dims or pad:
                raise UsageError('dims and pad need the sizes to compile, as in sizes={"seq": [16, 64]} or --sizes')
            return None
        listed = _checked(sizes)
        if unknown := [name for name in pad if name not in listed]:
            raise UsageError(f"cannot pad {unknown[0]!r}, which has no sizes; those that have are {list(listed)}")
        return cls(dims or (_TOKEN_DIMS if context else {}), listed, pad)

    def combinations(self) -> list[dict[str, int]]:
        return [dict(zip(self.sizes, values, strict=True)) for values in itertools.product(*self.sizes.values())]


def _checked(sizes: Any) -> dict[str, tuple[int, ...]]:
    try:
        listed = {
            name: tuple(dict.fromkeys(map(operator.index, given if isinstance(given, Iterable) else [given])))
            for name, given in sizes.items()
        }
    except (AttributeError, TypeError):
        listed = {}
    if not listed or not all(values and min(values) > 0 for values in listed.values()):
        raise UsageError(f'sizes maps the names of axes to positive sizes, as in {{"seq": [16, 64]}}, not {sizes!r}')
    if (count := math.prod(map(len, listed.values()))) > _MOST_FUNCTIONS:
        raise UsageError(f"that makes {count} sizes, and the limit is {_MOST_FUNCTIONS}; list fewer, and pad between")
    return listed


def import_sizes(source: Source, request: Sizes) -> Module:
    axes = _axes(source.at({}), request)
    combinations = request.combinations()
    if not request.pad and (at_once := source.frontend.entry_point("import_sizes")):
        shapes = [{**source.options.input_shapes, **shapes_at(axes, sizes)} for sizes in combinations]
        module: Module = at_once(source.model, source.options, shapes)
        places = list(zip(module.functions, combinations, strict=True))
    else:
        module = _import_at(source, axes, combinations[0], request.pad)
        places = [(function, combinations[0]) for function in module.functions]
        for sizes in combinations[1:]:
            places += [(added, sizes) for added in merge.absorb(module, _import_at(source, axes, sizes, request.pad))]
        if source.frontend is TORCH:  # the others import every branch
            places += _special_cases(source, module, axes, places, request.pad)
    firsts: dict[str, str] = {}
    for function, sizes in places:
        if (first := firsts.setdefault(function.signature.name, function.symbol)) != function.symbol:
            suffix = "".join(f"_{name}{size}" for name, size in sizes.items())
            merge.rename(module, function, first + suffix)
    return module


def _special_cases(source: Source, module: Module, axes: Axes, places: Places, pad: Sequence[str]) -> Places:
    """A model that decides by a length, as in `if n > 1`, is imported again for the lengths that went the other way."""
    found = list(places)
    tried: Places = []
    for function, bounds in found:
        signature = function.signature
        for length in signature.lengths:
            alike = [each for each in module.signatures if each.name == signature.name]
            shorter = (size for size in range(bounds[length.name], 0, -1) if size not in signature.accepted(length))
            missing = (bounds | {length.name: size} for size in shorter)
            sizes = next((each for each in missing if not _is_served(alike, signature, each)), None)
            if sizes is not None and len(tried) < _MOST_SPECIAL_CASES * len(places):
                tried.append((function, sizes))
                with contextlib.suppress(UnsupportedError, UsageError):  # it is shorter than a window, say
                    found += [(added, sizes) for added in merge.absorb(module, _import_at(source, axes, sizes, pad))]
    return found[len(places) :]


def _is_served(choices: Sequence[Signature], signature: Signature, sizes: Mapping[str, int]) -> bool:
    return find(choices, tuple(spec.shape for spec in shortened(signature, sizes).inputs)) is not None


def first_shapes(source: Source, request: Sizes) -> dict[str, tuple[int, ...]]:
    return shapes_at(_axes(source.at({}), request), request.combinations()[0])


def _axes(plain: Source, request: Sizes) -> dict[str, list[Axis]]:
    """A name that has no sizes keeps the size that the model has without them."""
    dims = request.dims or plain.frontend.named_axes(plain.model)[0]
    shapes = _plain_shapes(plain, dims, request)
    axes = {name: axes_of(name, given, shapes) for name, given in dims.items()}
    names = {axis.name for each in axes.values() for axis in each}
    if unknown := [name for name in request.sizes if name not in names]:
        raise UsageError(
            f'no axis is called {unknown[0]!r}; name it in dims, as in {{"x": ("_", {unknown[0]!r})}} or '
            f"--dims x=_,{unknown[0]}"
        )
    return {
        name: [
            x if not x.name or x.name in request.sizes else Axis("", 0, n)
            for x, n in zip(each, shapes[name], strict=True)
        ]
        for name, each in axes.items()
    }


def _plain_shapes(plain: Source, dims: Dims, request: Sizes) -> Mapping[str, Sequence[int]]:
    """The model is asked only if `dims` and `input_shapes` leave an axis open: it may have no shapes of its own."""
    own, first = plain.frontend.named_axes(plain.model)[0], request.combinations()[0]
    partly: dict[str, list[Any]] = {}
    for name, given in dims.items():
        if isinstance(given, list | tuple):
            declared = own[name] if len(own.get(name, ())) == len(given) else given
            entries = [theirs if ours in ("_", None) else ours for ours, theirs in zip(given, declared, strict=True)]
            partly[name] = [x if isinstance(x, int) else first.get(str(x)) for x in entries]
    known = {name: shape for name, shape in partly.items() if None not in shape}
    known |= {"input_ids": [1, 1]} if plain.options.context else {}
    if dims.keys() <= (shapes := {**known, **plain.options.input_shapes}).keys():
        return shapes
    if complete := plain.frontend.entry_point("input_specs_at"):
        return {spec.name: spec.shape for spec in complete(plain.model, plain.options, partly)}
    if cheaply := plain.frontend.entry_point("input_specs"):
        return {spec.name: spec.shape for spec in cheaply(plain.model, plain.options)}
    return {spec.name: spec.shape for signature in plain.load().signatures[::-1] for spec in signature.inputs}


def _require_bounds_taken(module: Module) -> None:
    for signature in module.signatures:
        for length in signature.lengths:
            (position, axis), taken = length.inputs[0], signature.accepted(length)
            if signature.inputs[position].shape[axis] not in taken:
                raise UsageError(f"the model does not run at that {length.name!r}; the nearest below is {taken[-1]}")


def _import_at(source: Source, axes: Axes, sizes: Mapping[str, int], pad: Sequence[str]) -> Module:
    if pad and source.options.gradients:
        raise UsageError("gradients=True needs fixed shapes; leave pad out, and list every size that you need")
    for axis in (axis for each in axes.values() for axis in each if axis.name in pad):
        if (axis.factor, axis.offset) != (1, 0):
            raise UsageError(
                f"cannot pad {axis.name!r}, since an axis is a multiple of it or has an offset; give that axis a name "
                "of its own, or list every size that you need"
            )
    lengths = {**sizes, **{name: named(name, sizes[name]) for name in pad}}
    shapes = {name: tuple(axis.size(lengths) for axis in each) for name, each in axes.items()}
    bounds = shapes_at(axes, sizes)
    try:
        module = source.at(bounds, {name: shape for name, shape in shapes.items() if varies(*shape)}).load()
        _require_bounds_taken(module)
        return module
    except (UnsupportedError, UsageError) as error:
        kind = UsageError if isinstance(error, UsageError) else UnsupportedError
        raise kind(f"at {described(sizes)}: {error}") from error.__cause__
