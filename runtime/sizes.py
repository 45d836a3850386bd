"""A signature that was compiled at several sizes: picking one by the arguments' shapes, padding, and cutting back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime import arguments
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.base.errors import UsageError

Array: TypeAlias = NDArray[Any]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
# Makes what calls one size with exactly its shapes, given how many rows of each padded axis are padding.
EntryMaker: TypeAlias = Callable[[Signature, tuple[int, ...]], Callable[..., Any]]

_MOST_LISTED = 12


@dataclass(frozen=True)
class Fit:
    """The size that takes some arguments, and their own length along each axis that has to be padded."""

    signature: Signature
    lengths: Mapping[str, int]

    @property
    def padded_rows(self) -> tuple[int, ...]:
        inputs, paddings = self.signature.inputs, self.signature.padding
        sizes = {name: inputs[position].shape[axis] for name, ((position, axis), *_), _ in paddings}
        return tuple(size - self.lengths.get(name, size) for name, size in sizes.items())

    def padded(self, arrays: Sequence[Array]) -> list[Array]:
        if not self.lengths:
            return list(arrays)
        larger = [
            np.full(spec.shape, spec.zero_point if spec.scale else 0, spec.dtype) for spec in self.signature.inputs
        ]
        for target, array in zip(larger, arrays, strict=True):
            target[tuple(map(slice, array.shape))] = array
        return larger

    def cut(self, outputs: Sequence[Array]) -> list[Array]:
        outputs = list(outputs)
        for padding in self.signature.padding:
            for position, axis in padding.outputs if padding.name in self.lengths else ():
                kept = (slice(None),) * axis + (slice(self.lengths[padding.name]),)
                outputs[position] = np.ascontiguousarray(outputs[position][kept])
        return outputs


class Chooser:
    """Calls whichever of a signature's sizes fits."""

    def __init__(self, sizes: Sequence[Signature], entry: EntryMaker) -> None:
        self._sizes, self._make_entry = sizes, entry
        self._chosen: dict[Shapes, tuple[Fit, Callable[..., Any]]] = {}

    @classmethod
    def of(cls, sizes: Sequence[Signature], entry: EntryMaker) -> Chooser | None:
        """None where there is nothing to choose."""
        return cls(sizes, entry) if len(sizes) > 1 or sizes[0].padding else None

    def __call__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        first = self._sizes[0]
        values = arguments.in_order(first.inputs, positional, named, first.name)
        pairs = list(zip(values, first.inputs, strict=True))
        shapes = tuple(arguments.as_array(value, f"the input {spec.name!r}").shape for value, spec in pairs)
        if shapes not in self._chosen:
            fit = pick(self._sizes, shapes)
            self._chosen[shapes] = fit, self._make_entry(replace(fit.signature, padding=()), fit.padded_rows)
        fit, entry = self._chosen[shapes]
        if not fit.lengths:
            return entry(*values)
        arrays = [
            arguments.conform(x, replace(spec, shape=shape)) for (x, spec), shape in zip(pairs, shapes, strict=True)
        ]
        results = entry(*fit.padded(arrays))
        return tuple(fit.cut(results)) if isinstance(results, tuple) else fit.cut([results])[0]


def by_name(signatures: Iterable[Signature]) -> dict[str, list[Signature]]:
    """The sizes of each signature. Functions that share a name are the same model at other shapes."""
    groups: dict[str, list[Signature]] = {}
    for signature in signatures:
        groups.setdefault(signature.name, []).append(signature)
    return groups


def sizes_of_first(signatures: Sequence[Signature]) -> list[Signature]:
    return by_name(signatures)[signatures[0].name]


def sizes_of(entry: Any) -> list[Signature]:
    """For an `Entry`, or any other callable with `inputs` and `outputs`."""
    return list(
        getattr(entry, "_sizes", None) or [Signature("main", "main", tuple(entry.inputs), tuple(entry.outputs))]
    )


class OpenSpec(TensorSpec):
    """An input that takes the shape of the array that is given for it. Its own is for what has none, like an image."""


def open_inputs(sizes: Sequence[Signature]) -> Sequence[TensorSpec]:
    if len(sizes) == 1 and not sizes[0].padding:
        return sizes[0].inputs
    return [OpenSpec(**vars(spec)) for spec in sizes[0].inputs]


def shaped_for(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """`spec` with this shape if it is open. Leading axes of one element may be left out."""
    is_open = isinstance(spec, OpenSpec) and len(shape) <= len(spec.shape)
    return replace(spec, shape=(1,) * (len(spec.shape) - len(shape)) + shape) if is_open else spec


def elements(signature: Signature) -> int:
    return sum(math.prod(spec.shape) for spec in signature.inputs)


def find(sizes: Sequence[Signature], shapes: Shapes) -> Fit | None:
    """The smallest size that takes arguments of these shapes."""
    fits = (_fit(signature, shapes) for signature in sorted(sizes, key=elements))
    return next(filter(None, fits), None)


def pick(sizes: Sequence[Signature], shapes: Shapes) -> Fit:
    if fit := find(sizes, shapes):
        return fit
    given = ", ".join(f"{spec.name}{list(shape)}" for spec, shape in zip(sizes[0].inputs, shapes, strict=True))
    raise UsageError(f"no compiled size takes {given}. The model takes {described(sizes)}")


def described(sizes: Sequence[Signature]) -> str:
    shown = sizes if len(sizes) <= _MOST_LISTED else [*sizes[: _MOST_LISTED - 1], sizes[-1]]
    text = " or ".join("; ".join(map(str, signature.inputs)) or "no inputs" for signature in shown)
    text += f" ({len(sizes)} sizes in all)" * (len(shown) < len(sizes))
    names = " or ".join(repr(padding.name) for padding in sizes[0].padding)
    return text + f", and pads a smaller {names} that is the same in every input" * bool(names)


def _fit(signature: Signature, shapes: Shapes) -> Fit | None:
    if [len(shape) for shape in shapes] != [len(spec.shape) for spec in signature.inputs]:
        return None
    grown, lengths = list(map(list, shapes)), {}
    for padding in signature.padding:
        length, *others = {shapes[position][axis] for position, axis in padding.inputs}
        for position, axis in padding.inputs:
            full = grown[position][axis] = signature.inputs[position].shape[axis]
            if others or not 0 < length <= full:
                return None
            if length < full:
                lengths[padding.name] = length
    return Fit(signature, lengths) if grown == [list(spec.shape) for spec in signature.inputs] else None
