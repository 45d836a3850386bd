"""The packed weights of a whole module, each stored once. They go to IREE in a file, one array at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from tosakit.compiler.tosa.types import Array, DType

POOL_BYTES = 128 << 20  # a usual size: IREE holds a pool twice while it imports it
_ALIGNMENT = 64
# IREE would drop an empty pool, and turn one of equal elements into a fill, which it cannot schedule around a branch.
_HEADER = b"weights".ljust(_ALIGNMENT)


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
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = len(_HEADER)
        self._placed: dict[Hashable, tuple[int, Packing]] = {}

    def __contains__(self, packing: Packing) -> bool:
        return packing.key in self._placed

    def place(self, packing: Packing) -> int:
        """Its offset in bytes."""
        if packing.key not in self._placed:
            self._placed[packing.key] = self.size, packing
            self.size += packing.nbytes + -packing.nbytes % _ALIGNMENT
        return self._placed[packing.key][0]

    def write(self, file: BinaryIO) -> None:
        file.write(_HEADER)
        for _, packing in self._placed.values():
            file.write(np.ascontiguousarray(packing.pack(), packing.dtype).data)
            file.write(bytes(-packing.nbytes % _ALIGNMENT))


def choose_pool(pools: list[Pool], packings: Sequence[Packing]) -> Pool:
    """For a dispatch, which reads just one: the pool that lacks least of what it needs, or else a new one."""
    lacking = {pool: sum(packing.nbytes for packing in packings if packing not in pool) for pool in pools}
    needed = sum(packing.nbytes for packing in packings)
    fitting = [pool for pool, size in lacking.items() if 2 * size <= needed or pool.size + size <= POOL_BYTES]
    if fitting:
        return min(fitting, key=lacking.__getitem__)
    pools.append(Pool(f"__tosakit_weights_{len(pools)}"))
    return pools[-1]


def write_safetensors(pools: Sequence[Pool], file: BinaryIO) -> None:
    """The simplest format from which iree-compile imports parameters."""
    ends = accumulate(pool.size for pool in pools)
    entries = {
        pool.name: {"dtype": "I8", "shape": [pool.size], "data_offsets": [end - pool.size, end]}
        for pool, end in zip(pools, ends, strict=True)
    }
    header = json.dumps(entries).encode()
    file.write(len(header).to_bytes(8, "little") + header)
    for pool in pools:
        pool.write(file)
