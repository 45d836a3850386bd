"""Host memory that kernels can use in place."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec

LARGE_BYTES = 128 << 10  # a smaller array is cheaper to copy than to use where it is
_ALIGNMENT = 64  # what IREE's kernels assume of every buffer


def aligned_bytes(count: int, allocate: Any = np.zeros) -> NDArray[np.uint8]:
    """In huge pages where NumPy can get them."""
    storage = allocate(count + 2 * _ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT
    return storage[start : start + count]


def aligned_array(spec: TensorSpec) -> NDArray[Any]:
    """Not initialised."""
    return aligned_bytes(byte_count(spec), np.empty).view(spec.dtype).reshape(spec.shape)


def as_returned(outputs: list[NDArray[Any]]) -> Any:
    """One array, or a tuple of any other number."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def byte_count(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
