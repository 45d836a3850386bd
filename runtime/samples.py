"""Seeded inputs for a model that nobody has supplied any for."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec


class _Takes(Protocol):
    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...


def random_inputs(signature: _Takes, seed: int = 0) -> list[NDArray[Any]]:
    random = np.random.default_rng(seed)
    return [np.asarray(_draw(spec, random), spec.dtype) for spec in signature.inputs]


def _draw(spec: TensorSpec, random: np.random.Generator) -> NDArray[Any]:
    if spec.dtype.kind == "f":
        return random.uniform(-1, 1, spec.shape)
    if spec.dtype.kind == "b":
        return random.random(spec.shape) < 0.5
    if spec.dtype.itemsize > 2:  # token ids, positions or a mask: 0 and 1 are valid for each
        return random.integers(0, 2, spec.shape)
    limits = np.iinfo(spec.dtype)
    return random.integers(limits.min, limits.max, spec.shape, endpoint=True)
