"""Bounds on what the readers take. They lie far above real models, and stop a damaged one early."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.runtime.base.errors import UnsupportedError

MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1  # in one tensor: TOSA indexes with int32
MAX_OPS = 200_000  # after every call of a subgraph has been expanded
MAX_TABLE_ENTRIES = 2**24
MAX_UNROLLED_TURNS = 1024  # of a loop whose shapes change
MAX_NESTING = 32  # of loops, conditionals and composites


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    if math.prod(max(int(size), 1) for size in shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {list(shape)} is over the limit of {MAX_ELEMENTS:,} elements")


def check_table(count: int) -> None:
    """For positions or coefficients that have to be listed at compile time."""
    if count > MAX_TABLE_ENTRIES:
        raise UnsupportedError(f"it needs a table of {count:,} entries, and the limit is {MAX_TABLE_ENTRIES:,}")
