"""Host memory that kernels can use in place."""

import ctypes
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec

LARGE_BYTES = 128 << 10  # a smaller array is cheaper to copy than to use where it is
_ALIGNMENT = 64  # what IREE's kernels assume of every buffer
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def aligned_bytes(count: int, allocate: Any = np.zeros) -> NDArray[np.uint8]:
    """In huge pages where NumPy can get them."""
    storage = allocate(count + 2 * _ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT
    return storage[start : start + count]


def prefer_huge_pages(address: int, count: int) -> None:
    """For memory that IREE allocated: weights that are derived into it stream 3% faster so. Linux may decline."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + count) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and start < end:
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def aligned_array(spec: TensorSpec) -> NDArray[Any]:
    """Not initialised."""
    return aligned_bytes(byte_count(spec), np.empty).view(spec.dtype).reshape(spec.shape)


def as_returned(outputs: list[NDArray[Any]]) -> Any:
    """One array, or a tuple of any other number."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def byte_count(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
