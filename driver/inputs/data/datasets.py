"""A data set: the inputs of many calls, read as they are needed and fitted to a model."""

from __future__ import annotations

import functools
import io
import itertools
import os
import pickle
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from tosakit.inputs.data.array_files import converted, without_ones
from tosakit.inputs.data.items import Item, ItemReader
from tosakit.inputs.data.labels import read_labels
from tosakit.inputs.data.pixels import NORMALIZATIONS
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature, type_name
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import FileError, UsageError


@dataclass(frozen=True)
class Sample:
    """One call. `names` has its item, or each of the items that were gathered to fill a model's batch.

    A last batch is filled up by repeating an item, so it has more rows than `names` and `labels`.
    """

    unpadded: list[NDArray[Any]]
    fit: sizes.Fit
    names: tuple[str, ...]
    labels: tuple[int, ...]
    gathered: bool = False

    @property
    def signature(self) -> Signature:
        return self.fit.signature

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """Exactly what `signature` takes."""
        return self.fit.padded(self.unpadded)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> int | None:
        return self.labels[0] if self.labels else None


class DataSet:
    """A path, a binary stream of raw frames, or an iterable with one call's inputs in each item.

    The keywords are the commands' flags of those names. `labels`, which name the classes that subfolders stand for,
    are a list or a file. `say` is told, once, what is done to images.
    """

    def __init__(
        self,
        data: Any,
        *,
        normalize: str | None = None,
        quantize: bool = False,
        sample_rate: int | None = None,
        labels: Sequence[str] | str | os.PathLike[str] | None = None,
        say: Callable[[str], None] = warnings.warn,
    ) -> None:
        if normalize not in (None, *NORMALIZATIONS):
            raise UsageError(f"normalize is one of {', '.join(map(repr, NORMALIZATIONS))}, not {normalize!r}")
        if isinstance(labels, str | os.PathLike):
            labels = read_labels(os.fspath(labels))
        if isinstance(data, str | os.PathLike):
            if not os.path.exists(data):
                raise FileError(f"cannot read the data set {os.fspath(data)}: there is no such file or folder")
            data = Path(data)
        elif isinstance(data, Mapping):
            data = _Columns(data)
        elif isinstance(data, bytes) or getattr(data, "ndim", 1) == 0:
            raise UsageError("a data set is a path or an iterable of one call's inputs, not a single value")
        elif not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise UsageError(f"a data set is a path or an iterable of one call's inputs, not {type(data).__name__}")
        self._data, self._normalize, self._quantize = data, normalize, quantize
        self._reader = functools.partial(
            ItemReader, normalize=normalize, sample_rate=sample_rate, label_names=labels, say=functools.cache(say)
        )
        self._spool: _Spool | None = None

    @classmethod
    def of(cls, data: Any, **options: Any) -> DataSet:
        return data if isinstance(data, DataSet) else cls(data, **options)

    def examples(self) -> list[Any]:
        """What a model that has no shapes yet might be traced with, likeliest first. Files do not tell."""
        data = self._data
        if isinstance(data, Path | io.IOBase | _Columns):
            return []
        first = list(itertools.islice(data, 1))
        if isinstance(data, Iterator):
            self._data = itertools.chain(first, data)
        if first and hasattr(data, "shape"):  # a stack, whose rows may lack the batch
            return [data[:1], *first]
        return first + [item[:-1] for item in first if isinstance(item, tuple | list) and len(item) > 1]  # a label

    def samples(
        self, signatures: Sequence[Signature], title: str = "Reading", *, last: bool = False
    ) -> Iterator[Sample]:
        """A sample for each call of the first signature, at whichever of its sizes fits.

        What can be read only once is kept in a temporary file for the next reading, unless this is the `last`.
        """
        choices = sizes.sizes_of_first(signatures)
        largest = max(choices, key=sizes.elements)
        items, total = self._items(self._reader(largest), last)
        sample = None
        for sample in self._fitted(progress.counted(items, title, total), choices, largest):
            yield sample
        if sample is None:
            where = (
                f"{self._data} holds no images, WAVs or arrays" if isinstance(self._data, Path) else "it has no items"
            )
            raise UsageError(f"the data set is empty: {where}")

    def _items(self, reader: ItemReader, last: bool) -> tuple[Iterable[Item], int | None]:
        data = self._data
        if self._spool:
            return self._spool, None
        if isinstance(data, Path):
            items, total = reader.of_path(data)
            repeatable = data.is_file() or data.is_dir()
        elif isinstance(data, io.IOBase):
            items, total, repeatable = reader.of_stream(cast("IO[bytes]", data), "stdin"), None, False
        else:
            items, total, repeatable = reader.of_values(data), _length(data), not isinstance(data, Iterator)
        if repeatable or last:
            return items, total
        self._spool = _Spool(items)
        return self._spool, total

    def _fitted(self, items: Iterable[Item], choices: Sequence[Signature], largest: Signature) -> Iterator[Sample]:
        """An item is one call if any size takes it. Otherwise its rows are regrouped into the model's batches."""
        waiting: list[Item] = []
        for item in items:
            if not waiting and (arrays := _shaped(item.arrays, choices)) is not None:
                yield self._sample([item], arrays, choices, gathered=False)
                continue
            for row in _rows(item, largest, choices):
                waiting.append(row)
                if len(waiting) == largest.inputs[0].shape[0]:
                    yield self._batch(waiting, largest, choices)
                    waiting = []
        if waiting:
            yield self._batch(waiting, largest, choices)

    def _batch(self, rows: Sequence[Item], largest: Signature, choices: Sequence[Signature]) -> Sample:
        batch = largest.inputs[0].shape[0]
        filled = [*rows, *[rows[-1]] * (batch - len(rows))]
        arrays = [np.stack(column) for column in zip(*(row.arrays for row in filled), strict=True)]
        return self._sample(rows, arrays, choices, gathered=batch > 1)

    def _sample(
        self, items: Sequence[Item], arrays: Sequence[NDArray[Any]], choices: Sequence[Signature], *, gathered: bool
    ) -> Sample:
        for item in items:
            for spec, array in zip(choices[0].inputs, item.arrays, strict=True):
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    found = "NaN" if np.isnan(array).any() else "an infinity"
                    raise UsageError(f"{item.name} of the data set holds {found} in {spec.name!r}; mend or remove it")
        names = tuple(item.name for item in items)
        fit = sizes.pick(choices, tuple(array.shape for array in arrays))
        try:
            arrays = [
                converted(array, replace(spec, shape=array.shape), self._normalize, self._quantize)
                for array, spec in zip(arrays, fit.signature.inputs, strict=True)
            ]
        except UsageError as error:
            raise UsageError(f"{names[0]} of the data set: {error}") from None
        labels = tuple(label for item in items for label in item.labels) if all(x.labels for x in items) else ()
        if len(labels) > 1 and (len(labels),) != arrays[0].shape[:1] and not gathered:  # one-hot, or one for each token
            labels = ()
        return Sample(arrays, fit, names, labels, gathered)


def _shaped(arrays: Sequence[NDArray[Any]], choices: Sequence[Signature]) -> list[NDArray[Any]] | None:
    """The arrays as some size takes them. Axes of one element, such as a batch, may be missing or spare."""
    for candidate in (list(arrays), [array[np.newaxis] for array in arrays]):
        if sizes.find(choices, tuple(array.shape for array in candidate)):
            return candidate
    for signature in choices:
        pairs = list(zip(arrays, signature.inputs, strict=True))
        if all(without_ones(array.shape) == without_ones(spec.shape) for array, spec in pairs):
            return [array.reshape(spec.shape) for array, spec in pairs]
    return None


def _rows(item: Item, signature: Signature, choices: Sequence[Signature]) -> Iterator[Item]:
    """The entries of a batch that is not the model's, or a lone entry, each without the batch axis."""
    pairs = list(zip(item.arrays, signature.inputs, strict=True))
    if len({spec.shape[:1] for _, spec in pairs}) == 1 and all(spec.shape for _, spec in pairs):
        if all(without_ones(x.shape) == without_ones(spec.shape[1:]) != [] for x, spec in pairs):
            yield replace(item, arrays=[x.reshape(spec.shape[1:]) for x, spec in pairs])
            return
        counts = {x.shape[:1] for x, _ in pairs}
        if len(counts) == 1 and all(
            x.ndim > 1 and without_ones(x.shape[1:]) == without_ones(spec.shape[1:]) for x, spec in pairs
        ):
            [(count,)] = counts
            for at in range(count):
                labels = (
                    item.labels[at : at + 1] if len(item.labels) == count else item.labels[:1] * (len(item.labels) == 1)
                )
                yield Item(f"{item.name}[{at}]", [x[at].reshape(spec.shape[1:]) for x, spec in pairs], labels)
            return
    found = "; ".join(type_name(array.dtype, array.shape) for array in item.arrays)
    raise UsageError(f"{item.name} of the data set is {found}, and the model takes {sizes.described(choices)}")


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a loader over a stream has the method, and no length
        return None


class _Columns:
    """A stack for each input by name, as a tokenizer or `np.load` gives them."""

    def __init__(self, stacks: Mapping[str, Any]) -> None:
        self._stacks = dict(stacks)
        if len(lengths := set(map(_length, self._stacks.values()))) > 1 or None in lengths:
            raise UsageError("a mapping is a data set if it has a stack of equal length for each input")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self._stacks, row, strict=True)) for row in zip(*self._stacks.values(), strict=True))


class _Spool:
    """Items that can be drawn only once, kept in a nameless file of our own as they pass."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Item]:
        position = 0
        while True:
            if position < self._file.seek(0, os.SEEK_END):
                self._file.seek(position)
                item = pickle.load(self._file)
            elif item := next(self._items, None):
                pickle.dump(item, self._file)
            else:
                return
            position = self._file.tell()
            yield item
