"""A signature whose shapes vary: picking a size by the arguments, padding them to it, and cutting the outputs back."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime import arguments
from tosakit.runtime.abi.signature import Length, Padding, Signature, TensorSpec
from tosakit.runtime.base.errors import UsageError

Array: TypeAlias = NDArray[Any]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
# Makes what calls one size with exactly its shapes, given how many rows of each padded axis are padding.
EntryMaker: TypeAlias = Callable[[Signature, tuple[int, ...]], Callable[..., Any]]

_MOST_LISTED = 12
_MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Fit:
    """The size that takes some arguments, and their own length along each named axis that may be shorter."""

    signature: Signature
    lengths: Mapping[str, int]

    @property
    def padded_rows(self) -> tuple[int, ...]:
        """What the kernels of a module of format 2 are told."""
        signature = self.signature
        return tuple(signature.accepted(axis)[-1] - self.lengths[axis.name] for axis in signature.padding)

    def padded(self, arrays: Sequence[Array]) -> list[Array]:
        """The arguments of `signature.plain`."""
        given = (np.array([self.lengths[length.name]], np.int32) for length in self.signature.lengths)
        return [*map(_grown, arrays, self.signature.inputs), *given]

    def cut(self, results: Sequence[Array]) -> list[Array]:
        """The outputs at their true size, from the results of `signature.plain`."""
        signature = self.signature
        count = len(results) - len(signature.cuts)
        sizes = {place: self.lengths[axis.name] for axis in signature.padding for place in axis.outputs}
        sizes.update(zip(signature.cuts, (size.item() for size in results[count:]), strict=True))
        outputs = []
        for position, y in enumerate(results[:count]):
            shape = tuple(sizes.get((position, axis), size) for axis, size in enumerate(y.shape))
            outputs.append(y if shape == y.shape else y[tuple(map(slice, shape))].copy())
        return outputs


def _grown(array: Array, spec: TensorSpec) -> Array:
    if array.shape == spec.shape:
        return array
    larger = np.full(spec.shape, spec.zero_point, spec.dtype) if spec.zero_point else np.zeros(spec.shape, spec.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class Chooser:
    """Calls whichever of a signature's sizes fits."""

    def __init__(self, sizes: Sequence[Signature], entry: EntryMaker) -> None:
        self._sizes, self._make_entry = sizes, entry
        self._chosen: dict[Shapes, tuple[Fit, Callable[..., Any]]] = {}

    @classmethod
    def of(cls, sizes: Sequence[Signature], entry: EntryMaker) -> Chooser | None:
        """None where there is nothing to choose."""
        return cls(sizes, entry) if len(sizes) > 1 or sizes[0].varies else None

    def __call__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        first = self._sizes[0]
        arrays = []
        for x, spec in zip(arguments.in_order(first.inputs, positional, named, first.name), first.inputs, strict=True):
            if type(x) is not np.ndarray or x.dtype != spec.dtype:
                x = arguments.conform(x, replace(spec, shape=arguments.as_array(x, f"the input {spec.name!r}").shape))
            arrays.append(x)
        outputs = in_pieces(self._sizes, arrays, self._call, self._chosen)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call(self, arrays: Sequence[Array]) -> list[Array]:
        shapes = tuple(x.shape for x in arrays)
        if not (chosen := self._chosen.get(shapes)):
            fit = pick(self._sizes, shapes)
            if len(self._chosen) >= _MOST_REMEMBERED:
                self._chosen.clear()
            chosen = self._chosen[shapes] = fit, self._make_entry(fit.signature.plain, fit.padded_rows)
        fit, entry = chosen
        results = entry(*fit.padded(arrays))
        return fit.cut(results if isinstance(results, tuple) else [results])


def in_pieces(
    sizes: Sequence[Signature],
    arrays: Sequence[Array],
    call: Callable[[Sequence[Array]], list[Array]],
    fitting: Container[Shapes] = (),
) -> list[Array]:
    """`call(arrays)`, or a call for each run of items where there are more than any size takes."""
    shapes = tuple(x.shape for x in arrays)
    if shapes in fitting or find(sizes, shapes) or not (found := _split(sizes, shapes)):
        return call(arrays)
    length, most = found
    position, axis = length.inputs[0]
    pieces = []
    for start in range(0, shapes[position][axis], most):
        piece = list(arrays)
        for at, along in length.inputs:
            piece[at] = piece[at][(slice(None),) * along + (slice(start, start + most),)]
        pieces.append(call(piece))
    return [np.concatenate(parts, axis) for parts, axis in zip(zip(*pieces, strict=True), length.split, strict=True)]


def _split(sizes: Sequence[Signature], shapes: Shapes) -> tuple[Length, int] | None:
    """An axis of independent items that alone keeps a size from fitting, and how many of them that size takes."""
    for signature in sorted(sizes, key=elements, reverse=True):
        for length in (length for length in signature.lengths if length.split and _has_ranks(signature, shapes)):
            most, fewer = signature.accepted(length)[-1], list(map(list, shapes))
            count, *others = {shapes[position][axis] for position, axis in length.inputs}
            for position, axis in length.inputs:
                fewer[position][axis] = most
            if count > most and not others and _fit(signature, tuple(map(tuple, fewer))):
                return length, most
    return None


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


@dataclass(frozen=True)
class OpenSpec(TensorSpec):
    """An input that takes the shape of the array that is given for it. Its own is for what has none, like an image."""

    sizes: Sequence[Signature] = ()
    position: int = 0

    def accepted(self, axis: int) -> list[int]:
        """Each size that a call may have along `axis`, from the least."""
        found = {signature.inputs[self.position].shape[axis] for signature in self.sizes}
        for signature in self.sizes:
            named = (each for each in named_axes(signature) if (self.position, axis) in each.inputs)
            found.update(*map(signature.accepted, named))
        return sorted(found)


def open_inputs(sizes: Sequence[Signature]) -> Sequence[TensorSpec]:
    if len(sizes) == 1 and not named_axes(sizes[0]):
        return sizes[0].inputs
    return [OpenSpec(**vars(spec), sizes=sizes, position=at) for at, spec in enumerate(sizes[0].inputs)]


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
    largest = max(sizes, key=elements)
    ranges = [(axis.name, largest.accepted(axis)) for axis in named_axes(largest)]
    shorter = [f"{name!r} from {r[0]} to {r[-1]}" + f" in steps of {r.step}" * (r.step > 1) for name, r in ranges]
    return text + f", or any {' and any '.join(shorter)} that is the same in every input" * bool(shorter)


def named_axes(signature: Signature) -> list[Length | Padding]:
    """Those along which a call may be shorter."""
    return [*signature.lengths, *signature.padding]


def shortened(signature: Signature, lengths: Mapping[str, int]) -> Signature:
    """The signature with the inputs of a call at these lengths."""
    shapes = [list(spec.shape) for spec in signature.inputs]
    for named in named_axes(signature):
        for position, axis in named.inputs:
            shapes[position][axis] = lengths[named.name]
    specs = zip(signature.inputs, shapes, strict=True)
    return replace(signature, inputs=tuple(replace(spec, shape=tuple(shape)) for spec, shape in specs))


def _has_ranks(signature: Signature, shapes: Shapes) -> bool:
    return [len(shape) for shape in shapes] == [len(spec.shape) for spec in signature.inputs]


def _fit(signature: Signature, shapes: Shapes) -> Fit | None:
    if not _has_ranks(signature, shapes):
        return None
    grown, lengths = list(map(list, shapes)), {}
    for named in named_axes(signature):
        lengths[named.name], *others = {shapes[position][axis] for position, axis in named.inputs}
        if others or lengths[named.name] not in signature.accepted(named):
            return None
        for position, axis in named.inputs:
            grown[position][axis] = signature.inputs[position].shape[axis]
    return Fit(signature, lengths) if grown == [list(spec.shape) for spec in signature.inputs] else None
