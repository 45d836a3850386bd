"""Every operator in PyTorch's OpInfo database, in float32 on both back ends: each is right, or refused.

One sample stands for each operator, and many share a module. `TOSAKIT_OPINFO_SEED` picks other samples.
"""

import itertools
import os
import random
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import as_list, pytree, torch

pytestmark = pytest.mark.slow

MODULES = 14
SEED = int(os.environ.get("TOSAKIT_OPINFO_SEED", "0"))
REFUSED = set(Path(__file__).with_name("opinfo_refused.txt").read_text().split())


class Case:
    """An operator on one of its samples, as a function of the sample's tensors."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), is_size)
        self.inputs = [x.detach() for x in self.leaves if isinstance(x, torch.Tensor)]
        self.expected = self(*(x.clone() for x in self.inputs))

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given).clone() if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = [y for y in pytree.tree_leaves(self.op(*args, **kwargs)) if isinstance(y, torch.Tensor)]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    @property
    def worth(self):
        """Tensors that TOSA can hold, and more than one number to compare."""
        tensors = [*self.inputs, *self.expected]
        return all(0 < x.numel() < 50_000 for x in tensors), any(y.numel() > 1 for y in tensors)


def is_size(value):
    return isinstance(value, torch.Size)


@cache
def database():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    ops = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
    # The first need a GPU, and the last reads the memory around its input.
    return {name: op for name, op in ops.items() if not name.startswith(("jiterator", "as_strided.partial_views"))}


def case_of(name):
    op = database()[name]
    torch.manual_seed(SEED)
    samples = list(itertools.islice(op.sample_inputs_func(op, "cpu", torch.float32, False), 40))  # its wrapper is slow
    random.Random(f"{name} {SEED}").shuffle(samples)
    cases = []
    for sample in samples:
        cases.append(Case(op, sample))
        if all(cases[-1].worth):
            break
    return max(cases, key=lambda case: case.worth)


def load_together(cases):
    def model(inputs):
        return [case(*tensors) for case, tensors in zip(cases, inputs, strict=True)]

    return tosakit.load(model, ([case.inputs for case in cases],))


def is_refused(name):
    try:
        load_together([case_of(name)])
    except tosakit.Error:
        return True
    return False


def is_right(name, got, expected):
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if "empty" in name:  # its values are undefined
        return True
    if expected.dtype.kind != "f":
        return np.array_equal(got, expected)
    typical = np.median(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)))
    return np.allclose(got, expected, 1e-4, 1e-5 * max(typical, 1), equal_nan=True)


@pytest.fixture(autouse=True)
def without_warnings():
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("part", range(MODULES))
def test_operators_are_right(part):
    cases = {name: case_of(name) for name in sorted(database())[part::MODULES] if name not in REFUSED}
    try:
        module = load_together(cases.values())
    except tosakit.Error:
        refused = [name for name in cases if is_refused(name)]
        assert SEED, f"no longer imported: {refused}"  # some operators are refused only with some options
        cases = {name: case for name, case in cases.items() if name not in refused}
        module = load_together(cases.values())
    arrays = [x.numpy() for case in cases.values() for x in case.inputs]
    expected = [(name, y.detach().numpy()) for name, case in cases.items() for y in case.expected]
    wrong = []
    for backend in ("tuned", "iree"):
        results = as_list(tosakit.compile(module, backend=backend, threads=1)(*arrays))
        wrong += [
            (name, backend) for (name, y), got in zip(expected, results, strict=True) if not is_right(name, got, y)
        ]
    assert not wrong


@pytest.mark.skipif(SEED != 0, reason="the list is for the usual samples")
def test_the_others_are_refused():
    assert [name for name in sorted(REFUSED) if not is_refused(name)] == []


def test_the_manual_has_the_counts():
    manual = " ".join((Path(__file__).parents[4] / "docs/pytorch.md").read_text().split())
    assert f"{len(database()) - len(REFUSED)} are right and {len(REFUSED)} are refused" in manual
