"""Host memory that IREE can use in place."""

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64  # what IREE's kernels assume of every buffer


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Zeroed memory, in huge pages where NumPy can get them."""
    storage = np.zeros(count + 2 * _ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT
    return storage[start : start + count]
