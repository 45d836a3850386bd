"""A C program that proves a library on its device, against results from the model's own framework."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.analysis.oracles import Answers, Oracle
from tosakit.compiler.backend.c import sources
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.frameworks import Reference
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.models.examples import seeded_calls
from tosakit.inputs.models.sources import Source
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error

_CALLS_WITH_STATE = 3
_PERIOD = 1021  # a larger input repeats so many elements; with a prime, neighbouring rows still differ
_MOST_SAMPLES, _FEWEST_SAMPLES = 4096, 64  # of one output
_SAMPLES_IN_ALL = 16384


@dataclass(frozen=True)
class _Expected:
    samples: list[float]
    stride: int
    positions: list[int] | None  # in the buffer, where the output does not fill it
    tolerance: float


@dataclass(frozen=True)
class _Call:
    patterns: Sequence[Array]
    outputs: list[_Expected]
    sizes: list[int]  # of the axes that vary


def self_test(source: Source, interface: Interface) -> str | None:
    """None, with a warning, for a model that its framework cannot run."""
    signature = interface.signatures[0]
    seeded = seeded_calls(source, signature, _CALLS_WITH_STATE if interface.stateful else 1)
    inputs = [[np.resize(_pattern(x), x.shape) for x in arrays] for arrays in seeded]
    samples = min(max(_SAMPLES_IN_ALL // max(len(inputs) * len(signature.outputs), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)

    def question(run: Reference) -> Answers:
        return {(call, at): np.array(y) for call, arrays in enumerate(inputs) for at, y in enumerate(run(*arrays))}

    try:
        with progress.step("Running the model in its framework, for the self-test"):
            is_resized = source.sizes and source.frontend.reference
            sized = source.at({spec.name: spec.shape for spec in signature.inputs}) if is_resized else source
            oracle = Oracle(sized, None, None, question)
            calls = [
                _Call(
                    list(map(_pattern, arrays)),
                    [_expected(oracle, (call, at), spec, samples) for at, spec in enumerate(signature.outputs)],
                    [oracle.answers[call, at].shape[axis] for at, axis in signature.cuts],
                )
                for call, arrays in enumerate(inputs)
            ]
    except Error as error:
        warnings.warn(f"there is no self-test: {error}", stacklevel=2)
        return None
    return sources.render("selftest", interface, calls=calls, reference=oracle.name)


def _pattern(array: Array) -> Array:
    """Wide integers keep their rows whole, since each column of a list of indices has a range of its own."""
    row = array.shape[-1] if array.ndim and array.dtype.kind in "iu" and array.itemsize > 2 else 1
    return array.reshape(-1)[: _PERIOD // row * row or _PERIOD]


def _expected(oracle: Oracle, key: tuple[int, int], spec: TensorSpec, samples: int) -> _Expected:
    """A stride that shares no factor with the size visits every channel."""
    answer = oracle.answers[key]
    stride = max(-(-answer.size // samples), 1)
    while np.gcd(stride, answer.size) > 1:
        stride += 1
    positions = None
    if answer.size != math.prod(spec.shape):
        positions = np.ravel_multi_index(np.unravel_index(np.arange(0, answer.size, stride), answer.shape), spec.shape)
    values = answer.reshape(-1)[::stride].astype(np.float64).tolist()
    return _Expected(values, stride, None if positions is None else positions.tolist(), oracle.allowance(key))
