"""Keeping Python's collector out of a long build."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30
_OVERDUE = 100  # collections of the middle generation since the last full one


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Each walks all of PyTorch's objects, and together they take a tenth of a language model's build."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or an outer build, perhaps another thread's, will restore it
            gc.set_threshold(young, middle, old)
            if gc.isenabled() and gc.get_count()[2] > _OVERDUE:  # a loop of builds would leave the collector no turn
                gc.collect()
