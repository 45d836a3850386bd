"""Comparing compiled PyTorch code with eager PyTorch, many cases to one compilation."""

from functools import cached_property

import numpy as np
import pytest

import tosakit

torch = pytest.importorskip("torch")
pytree = pytest.importorskip("torch.utils._pytree")

_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
_generator = torch.Generator().manual_seed(0)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator, dtype=dtype)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator, dtype=dtype)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_agree(got, expected, tolerance=None):
    """Floats within the tolerance, relative to the largest finite value. Everything else exactly."""
    got, expected = as_list(got), as_list(expected)
    assert len(got) == len(expected)
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
        if theirs.dtype.kind == "f":
            limit = tolerance or _TOLERANCES[theirs.dtype.name]
            scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            np.testing.assert_allclose(ours, theirs, 0, limit * scale, err_msg=f"result {position}", strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {position}", strict=True)


class _Together(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = torch.nn.ModuleDict({k: f for k, f in functions.items() if isinstance(f, torch.nn.Module)})

    def forward(self, inputs):
        return {name: as_list(self.functions[name](*tensors)) for name, tensors in inputs.items()}


class Suite:
    """Cases as `name: (function or module, *inputs)`. They are compiled together when the first is checked."""

    def __init__(self, cases, *, gradients=False):
        self.cases, self._gradients, self._results = cases, gradients, {}

    def __iter__(self):
        return iter(self.cases)

    def __len__(self):
        return len(self.cases)

    def __contains__(self, name):
        return name in self.cases

    def check(self, name, passes="default"):
        function, *inputs = self.cases[name]
        inputs = [x.clone().requires_grad_(self._gradients and x.is_floating_point()) for x in inputs]
        expected = as_list(function(*inputs))
        if self._gradients:
            variables = [x for x in (*inputs, *getattr(function, "parameters", list)()) if x.requires_grad]
            expected += torch.autograd.grad(expected, variables, self._cotangents[name], materialize_grads=True)
        if passes not in self._results:
            self._results[passes] = None
            self._results[passes] = self._run(passes)
        assert self._results[passes], "the suite did not compile; see its first failure"
        prefixes = (f"{name}.", f"grad_inputs.{name}.", f"grad_layers.{name}.")
        assert_agree([y for key, y in self._results[passes].items() if key.startswith(prefixes)], expected)

    @cached_property
    def _cotangents(self):
        return {
            name: [floats(*y.shape, dtype=y.dtype) for y in as_list(function(*inputs))] if self._gradients else []
            for name, (function, *inputs) in self.cases.items()
        }

    @cached_property
    def module(self):
        model = _Together({name: function for name, (function, *_) in self.cases.items()})
        inputs = {name: tensors for name, (_, *tensors) in self.cases.items()}
        return tosakit.load(model, {"inputs": inputs}, gradients=self._gradients)

    def _run(self, passes):
        arrays = [x.numpy() for _, *inputs in self.cases.values() for x in inputs]
        arrays += [x.numpy() for cotangents in self._cotangents.values() for x in cotangents] if self._gradients else []
        outputs = as_list(tosakit.compile(self.module, passes=passes, threads=1)(*arrays))
        return {spec.name: y for spec, y in zip(self.module.signatures[0].outputs, outputs, strict=True)}
