"""A build puts off full collections, and nothing more."""

import gc
import weakref

import pytest

from tosakit.building.garbage import no_full_collections


class Cycle:
    def __init__(self):
        self.itself = self


def test_the_thresholds_come_back_after_nested_and_failed_builds():
    before = gc.get_threshold()
    with pytest.raises(KeyError), no_full_collections(), no_full_collections():
        raise KeyError
    assert gc.get_threshold() == before


def test_old_garbage_does_not_pile_up_over_builds():
    with no_full_collections():
        gone = weakref.ref(cycle := Cycle())
        gc.collect(1)
        del cycle
        for _ in range(101):
            gc.collect(1)
        assert gone()
    assert gone() is None
