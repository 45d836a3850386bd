"""Random numbers from Threefry-2x32, which is a function of a key and a counter.

See Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: tuple[int, int], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two words of random bits for each pair of int32 counters, after 20 rounds."""
    words = np.array([*key, key[0] ^ key[1] ^ _PARITY], np.uint32).view(np.int32)
    a, b = a + words[0], b + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | tosa.logical_right_shift(b, 32 - bits)) ^ a
        a, b = a + words[group % 3], b + words[(group + 1) % 3] + group
    return a, b


def uniform(bits: Tensor) -> Tensor:
    """In [0, 1)."""
    return tosa.cast(tosa.logical_right_shift(bits, 8), np.float32) * 2.0**-24


def normal(first: Tensor, second: Tensor) -> Tensor:
    """By the Box-Muller transform."""
    return tosa.sqrt(tosa.log(1 - uniform(first)) * -2) * tosa.cos((uniform(second) - 0.5) * (2 * math.pi))
