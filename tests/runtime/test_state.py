"""The state after a failed call, and snapshots of it."""

import copy
import pickle

import numpy as np
import pytest

import tosakit
from tests.environment import DIGITS, ROOT
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.filled import Filled, declare_filled, filled_variables
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import TensorSpec

ROOM = 1000


def journal(room=ROOM):
    """Appends a number to a list, and returns the sum so far. It refuses a negative one early, and 13 late."""
    module = Module()
    count, rows = module.variable("count", np.int32([0])), module.variable("rows", np.zeros((1, room, 1), np.int32))
    declare_filled(module, rows.name, Filled(1, count.name))
    with module.function("main", [TensorSpec("x", (1,), np.int32)]) as function:
        (x,), at = function.arguments, count.read()
        checks.expect(x >= 0, "it is negative")
        rows.write(written := tosa.scatter(rows.read(), at.reshape(1, 1), x.reshape(1, 1, 1)))
        count.write(at + 1)
        checks.expect(~tosa.equal(x, 13), "it is unlucky")
        function.returns([tosa.reduce_sum(tosa.select(at >= np.arange(room, dtype=np.int32), written.reshape(-1), 0))])
    return module


@pytest.fixture(scope="module", params=["tuned", "iree"])
def compiled(request):
    return tosakit.compile(journal(), backend=request.param)


@pytest.fixture
def model(compiled):
    return copy.copy(compiled)


def test_a_call_that_fails_before_it_writes_changes_nothing():
    model = tosakit.compile(journal())
    model([2])
    with pytest.raises(tosakit.Error, match="negative"):
        model([-1])
    assert model([3]) == 5


def test_after_a_later_failure_calls_are_refused_until_the_state_is_whole(model):
    model([2])
    saved = model.snapshot()
    for mend, expected in ((lambda: model.restore(saved), 3), (model.reset, 1)):
        with pytest.raises(tosakit.Error, match="unlucky"):
            model([13])
        for refused in (lambda: model([1]), model.snapshot):
            with pytest.raises(tosakit.Error, match="a failed call left"):
                refused()
        mend()
        assert model([1]) == expected


def test_a_snapshot_rewinds_and_forks_and_holds_only_what_is_filled(model):
    model([2]), model([3])
    saved = model.snapshot()
    assert saved.nbytes == 3 * 4
    assert (model([100]), model([100])) == (105, 205)
    model.restore(saved)
    assert model([1]) == 6
    other = copy.copy(model)
    other.restore(pickle.loads(pickle.dumps(saved)))
    assert (other([2]), model([2])) == (7, 8)


def test_a_snapshot_fits_the_same_model_compiled_again(monkeypatch):
    monkeypatch.setenv("TOSAKIT_CACHE_DIR", "")
    first, second = tosakit.compile(journal()), tosakit.compile(journal())
    first([4])
    second.restore(first.snapshot())
    assert second([1]) == 5


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_saved_tosa_still_says_what_is_filled(suffix, tmp_path):
    journal().save(path := tmp_path / f"m{suffix}")
    assert filled_variables(tosakit.load(path)) == filled_variables(journal()) != {}


def test_anything_else_is_refused_and_changes_nothing(model):
    model([2])
    with pytest.raises(tosakit.Error, match="another model"):
        model.restore(tosakit.compile(DIGITS).snapshot())
    with pytest.raises(tosakit.Error, match="not bytes"):
        model.restore(b"")
    assert model([1]) == 3


def test_a_module_from_before_snapshots_says_so():
    with pytest.raises(tosakit.Error, match="compile the model again"):
        tosakit.load_executable(ROOT / "tests/saved/vmfb-format-2/accumulator.vmfb").snapshot()
