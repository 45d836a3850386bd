"""The packed weights of a whole module, each stored once and made only when its place is ready."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.tosa.types import Array, DType

_ALIGNMENT = 64


@dataclass(frozen=True)
class Packing:
    """`pack` rearranges `source` into `size` elements. `layout` tells it from other arrangements of that array."""

    source: Array
    layout: Hashable
    size: int
    dtype: DType
    pack: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def key(self) -> Hashable:
        """MLIR keeps equal constants at one address, even across functions."""
        source = self.source
        return source.ctypes.data, source.shape, source.strides, source.dtype, self.layout, self.dtype


class Pool:
    def __init__(self) -> None:
        self.size = _ALIGNMENT  # IREE drops an empty tensor
        self._placed: dict[Hashable, tuple[int, Packing]] = {}

    def place(self, packing: Packing) -> int:
        """Its offset in bytes."""
        if packing.key not in self._placed:
            self._placed[packing.key] = self.size, packing
            self.size += packing.nbytes + -packing.nbytes % _ALIGNMENT
        return self._placed[packing.key][0]

    def fill(self) -> Array:
        """Each array is held twice for a moment, so the largest come first, while the rest takes no memory yet."""
        data = np.zeros(self.size, np.uint8)
        for offset, packing in sorted(self._placed.values(), key=lambda placed: -placed[1].nbytes):
            _copy(packing.pack(), data[offset : offset + packing.nbytes].view(packing.dtype))
        return data


def _copy(array: Array, flat: Array) -> None:
    flat.reshape(array.shape)[...] = array
