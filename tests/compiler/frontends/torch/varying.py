"""Holding a model that is compiled for one size to eager PyTorch at others."""

from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import tosakit
from tosakit.runtime import sizes
from tosakit.runtime.executable import results_of


class Model(nn.Module):
    """A module of `layers` whose forward is `body(self, x)`."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.body(self, x)


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def loaded(model, axes, **bounds):
    """`axes` has a name or a size for each axis of the one input."""
    example = seeded(*(bounds.get(axis, axis) for axis in axes))
    return tosakit.load(model, (example,), dims={"x": axes}, sizes=bounds, pad=list(bounds))


def among_nans(array, spec):
    larger = np.full(spec.shape, np.nan, spec.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def check(compiled, model, inputs, *, is_stateful=False):
    """With NaNs past each length, in the arguments and in whatever the kernels leave unwritten."""
    for x in inputs:
        if not is_stateful:
            compiled(np.full(compiled.inputs[0].shape, np.nan, np.float32))
        with patch.object(sizes, "_grown", among_nans):
            results = results_of(compiled, [x.numpy()])
        expected = model(x.clone())
        expected = [expected] if isinstance(expected, torch.Tensor) else expected
        for position, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            message = f"output {position} for {list(x.shape)}"
            np.testing.assert_allclose(got, wanted.numpy(), 2e-4, 2e-4, strict=True, err_msg=message)
