"""What a kernel sees while it is written: its tensors, its constants and its scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tosakit.compiler.cpu.codegen.constants import Packing
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import I8, I64, Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View, dense_strides
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, DType

CACHE_LINE = 64
_SMALL_BYTES = 64 << 10


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


@dataclass(frozen=True)
class Ring:
    """An image of which only the latest `rows` rows exist, each of `row_size` elements."""

    rows: int
    row_size: int


@dataclass(frozen=True)
class Derived:
    """A faster form of `stored`, which no file holds. `emit` writes the code that fills it as the module loads."""

    stored: Packing
    layout: Hashable
    size: int
    dtype: DType
    emit: Callable[[Frame, Pointer, Pointer], None]  # from the stored weights, to these

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Blob:
    """Arrays laid end to end, each at a multiple of `alignment`."""

    def __init__(self, alignment: int) -> None:
        self.alignment = alignment
        self.parts: list[tuple[int, Array]] = []
        self.size = 0

    def add(self, array: Array) -> int:
        """Returns the array's offset in bytes."""
        self.parts.append((self.size, array))
        self.size += round_up(array.nbytes, self.alignment)
        return self.parts[-1][0]

    def drain(self) -> Array:
        """All the bytes. Each part is let go once it is copied."""
        data = np.zeros(self.size, np.uint8)
        while self.parts:
            offset, array = self.parts.pop()
            data[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return data


class Frame:
    """A kernel's function takes its constants, its scratch, a pointer for each tensor and each packing, and a range."""

    def __init__(self, target: Target, tensors: Sequence[Tensor], rings: Mapping[Tensor, Ring]) -> None:
        self.target = target
        self.code = target.new_code()
        self.constants = Blob(target.alignment)
        self.packings: list[Packing | Derived | None] = []  # None is the header
        self.scratch_bytes = 0
        self._rings = rings
        self._pointers = {tensor: Pointer(self.code, f"%tensor{i}", tensor.dtype) for i, tensor in enumerate(tensors)}
        self.parameters = ["%constants", "%scratch", *(pointer.base for pointer in self._pointers.values())]
        self._placed: dict[tuple[str, bytes], Pointer] = {}

    def constant(self, array: Array) -> Pointer:
        key = (array.dtype.name, array.tobytes()) if array.nbytes <= _SMALL_BYTES else None
        if key in self._placed:
            return self._placed[key]
        pointer = Pointer(self.code, "%constants", array.dtype, self.constants.add(array))
        if key:
            self._placed[key] = pointer
        return pointer

    def packed(self, packing: Packing | Derived | None) -> Pointer:
        """As `constant`, for weights, which kernels share."""
        self.parameters.append(f"%packed{len(self.packings)}")
        self.packings.append(packing)
        return Pointer(self.code, self.parameters[-1], packing.dtype if packing else I64)

    @cached_property
    def header(self) -> Pointer:
        """The first words of the module's memory."""
        return self.packed(None)

    def scratch(self, size: int, dtype: DType) -> Pointer:
        """Memory of this thread's own, with a vector or more to spare after it."""
        pointer = Pointer(self.code, "%scratch", I8, self.scratch_bytes).cast(dtype)
        self.scratch_bytes += round_up(size * dtype.itemsize, self.target.alignment) + self.target.alignment
        return pointer

    def copy_of(self, array: Array) -> Pointer:
        if array.nbytes <= _SMALL_BYTES:
            return self.constant(array)
        return self.packed(Packing.dense(array))

    def placed(self, view: View) -> View:
        """The view to address. That of a constant is moved onto a copy of just the elements it shows."""
        if view.base in self._pointers or (array := view.constant) is None:
            return view
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        base = Tensor(np.asarray(distinct))
        self._pointers[base] = self.copy_of(base.numpy())
        return View(base, base.shape, dense_strides(base.shape)).broadcast_to(view.shape)

    def address(self, view: View, position: Sequence[Index]) -> Pointer:
        """A ring's rows are axis 1 of the view."""
        pointer, offset, indices = self._pointers[view.base], view.offset, list(position)
        if ring := self._rings.get(view.base):
            first_row, offset = divmod(offset, ring.row_size)
            indices[1] = (indices[1] + first_row) % ring.rows
        for index, stride in zip(indices, view.strides, strict=True):
            if stride:
                pointer += index * stride
        return pointer + offset

    def is_far(self, view: View) -> bool:
        """Whether its elements are likely to be outside the core's own caches."""
        return view.base not in self._rings and view.base.size * view.dtype.itemsize > self.target.l2_bytes // 2

    def load(self, view: View, position: Sequence[Index], lanes: int) -> Value:
        """`lanes` elements along the last axis."""
        return self.address(view, position).load(lanes, view.strides[-1])

    def store(self, view: View, position: Sequence[Index], value: Value) -> None:
        self.address(view, position).store(value, view.strides[-1])
