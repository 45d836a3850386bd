"""A C program that proves a library on its device, against results from the model's own framework."""

from __future__ import annotations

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
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error

_CALLS_WITH_STATE = 3
_MOST_SAMPLES = 4096  # of one output


@dataclass(frozen=True)
class _Expected:
    samples: list[float]
    stride: int
    tolerance: float


@dataclass(frozen=True)
class _Call:
    inputs: Sequence[Array]
    outputs: list[_Expected]


def self_test(source: Source, interface: Interface) -> str | None:
    """None, with a warning, for a model that its framework cannot run."""
    signature = interface.signatures[0]
    inputs = seeded_calls(source, signature, _CALLS_WITH_STATE if interface.stateful else 1)

    def question(run: Reference) -> Answers:
        return {(call, at): np.array(y) for call, arrays in enumerate(inputs) for at, y in enumerate(run(*arrays))}

    try:
        with progress.step("Running the model in its framework, for the self-test"):
            is_resized = source.sizes and source.frontend.reference
            sized = source.at({spec.name: spec.shape for spec in signature.inputs}) if is_resized else source
            oracle = Oracle(sized, None, None, question)
            calls = [
                _Call(arrays, [_expected(oracle, (call, at)) for at in range(len(signature.outputs))])
                for call, arrays in enumerate(inputs)
            ]
    except Error as error:
        warnings.warn(f"there is no self-test: {error}", stacklevel=2)
        return None
    return sources.render("selftest", interface, calls=calls, reference=oracle.name)


def _expected(oracle: Oracle, key: tuple[int, int]) -> _Expected:
    """A stride that shares no factor with the size visits every channel."""
    values = oracle.answers[key].reshape(-1)
    stride = -(-values.size // _MOST_SAMPLES)
    while np.gcd(stride, values.size) > 1:
        stride += 1
    return _Expected(values[::stride].astype(np.float64).tolist(), stride, oracle.allowance(key))
