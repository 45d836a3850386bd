"""The weights of a whole module. Each is stored once, and packed only as it is written to its file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tosakit.compiler.tosa.core.types import Array, DType

_SAMPLES = 64


@dataclass(frozen=True)
class Packing:
    """`pack` rearranges `source` into `size` elements. `layout` tells it from other arrangements of that array."""

    source: Array
    layout: Hashable
    size: int
    dtype: DType
    pack: Callable[[], Array]

    @classmethod
    def dense(cls, array: Array, layout: str = "dense") -> Packing:
        return cls(array, layout, array.size, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def key(self) -> Hashable:
        """MLIR keeps equal constants at one address, even across functions."""
        source = self.source
        return source.ctypes.data, source.shape, source.strides, source.dtype, self.layout, self.dtype


class ConstantPool:
    def __init__(self, alignment: int = 64) -> None:
        self.alignment = alignment
        self.size = 0
        self.placed: dict[int, Packing] = {}  # by offset
        self._offsets: dict[Hashable, tuple[int, Array]] = {}  # the array keeps its address, which is in the key
        self._lookalikes: dict[Hashable, list[int]] = defaultdict(list)

    def place(self, packing: Packing) -> int:
        """Its offset in bytes."""
        if not packing.size:
            return 0
        if packing.key not in self._offsets:
            self._offsets[packing.key] = self._offset_by_contents(packing), packing.source
        return self._offsets[packing.key][0]

    def write(self, file: BinaryIO) -> None:
        for packing in self.placed.values():
            file.write(np.ascontiguousarray(packing.pack(), packing.dtype).data)
            file.write(bytes(-packing.nbytes % self.alignment))

    def _offset_by_contents(self, packing: Packing) -> int:
        source, bits = packing.source, f"u{packing.source.itemsize}"  # since -0.0 == 0.0
        sample = source.flat[:: source.size // _SAMPLES + 1].tobytes()
        lookalikes = self._lookalikes[source.shape, source.dtype, packing.layout, packing.dtype, sample]
        for offset in lookalikes:
            if np.array_equal(self.placed[offset].source.view(bits), source.view(bits)):
                return offset
        offset = self.size
        lookalikes.append(offset)
        self.placed[offset] = packing
        self.size += packing.nbytes + -packing.nbytes % self.alignment
        return offset
