"""Checking what TensorFlow's converter made against Keras, on seeded inputs.

The converted model runs in LiteRT, so that the check needs no compilation, and judges the converter alone.
"""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tosakit.compiler.frameworks.keras.reference import run_calls
from tosakit.compiler.frameworks.keras.replay import dependent_on_inputs, replay
from tosakit.compiler.frameworks.keras.tracing import Trace, Traceable, operations
from tosakit.compiler.frameworks.litert.reference import run_apart
from tosakit.compiler.frontends.keras.converter import for_litert
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.samples import random_inputs

Calls: TypeAlias = Sequence[Sequence[Array]]

_CALLS = 3
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2  # of an output's spread; the second with float16 or rounding to steps
_STRAY_SHARE = 0.01  # of the elements, which may lie on the other side of a comparison
_NUDGE = 1e-5  # of the inputs: what that does to Keras's own outputs, rounding may do too
_ROUNDING = ("Round", "Rint")
_MAY_BLOW_UP = (
    "Acos",
    "Acosh",
    "Asin",
    "Atanh",
    "Exp",
    "Log",
    "Log1p",
    "Pow",
    "RealDiv",
    "Reciprocal",
    "Rsqrt",
    "Sqrt",
)


def check(model: Traceable, trace: Trace, flatbuffer: Callable[[], bytes], weights: Sequence[Array]) -> None:
    """`weights` are the inputs that the flatbuffer has after the model's own."""
    calls = [random_inputs(trace, seed) for seed in range(_CALLS)]
    try:
        expected = run_calls(trace.function, calls)
        if any(np.isnan(y).any() for outputs in expected for y in outputs):  # a logarithm or a root, most likely
            calls = [[np.asarray(abs(x)) if x.dtype.kind == "f" else x for x in arrays] for arrays in calls]
            expected = run_calls(trace.function, calls)
        converted = run_apart(flatbuffer(), [[*arrays, *weights] for arrays in calls])
        wrong = _differing(trace.function, calls, expected, converted)
        # LiteRT clamps some infinities, and the way of a NaN through a maximum or a cast is undefined.
        if wrong and not (wrong := _finite_throughout(trace.function, wrong, calls)):
            raise UnsupportedError("it computes NaN or infinity on them")
    except UnsupportedError as error:
        remedy = "run `tosakit verify` on real inputs"
        warnings.warn(
            f"the Keras model's conversion is unchecked, as seeded inputs fail ({error}); {remedy}", stacklevel=1
        )
        return
    if wrong:
        names = [*trace.output_names, *(y.key for y in trace.layer_outputs)]
        raise UnsupportedError(
            f"TensorFlow's TFLite converter changes what the model computes, first in {_culprit(model, trace, calls)}: "
            f"on seeded inputs, the output {names[wrong[0]]!r} differs from Keras's. Write that part with other ops; "
            "or, to go without this check, convert the model yourself and give tosakit the .tflite"
        )


def _differing(function: Any, calls: Calls, outputs: Calls, converted: Calls) -> list[int]:
    """The positions at which `converted` is further from `outputs` than rounding explains."""
    expected, got = _stacked(outputs), _stacked(converted)
    coarse = any(
        op.type in _ROUNDING or any(y.dtype.size == 2 and y.dtype.is_floating for y in op.outputs)
        for op in operations(function)
    )
    tolerance = _COARSE_TOLERANCE if coarse else _TOLERANCE
    wrong = [i for i, (ours, theirs) in enumerate(zip(got, expected, strict=True)) if _differs(ours, theirs, tolerance)]
    if not wrong:
        return []
    nudged = [_stacked(run_calls(function, _nudged(calls, sign))) for sign in (1, -1)]
    noise = [max(_distance(other[i], y) for other in nudged) for i, y in enumerate(expected)]
    return [i for i in wrong if _differs(got[i], expected[i], tolerance, 10 * noise[i])]


def _stacked(calls: Iterable[Sequence[Array]]) -> list[Array]:
    """Flat, since the data may decide an output's size."""
    return [np.concatenate([np.ravel(y) for y in outputs], dtype=np.float64) for outputs in zip(*calls, strict=True)]


def _distance(a: Array, b: Array) -> float:
    return float(np.nan_to_num(abs(a - b)).max(initial=0)) if a.shape == b.shape else 0.0


def _differs(got: Array, expected: Array, tolerance: float, noise: float = 0) -> bool:
    if got.shape != expected.shape:
        return True
    finite = np.isfinite(expected)
    got, expected = got[finite], expected[finite]
    allowed = tolerance * np.ptp(expected) + 1e-5 * abs(expected).max() + 1e-6 + noise if expected.size else 0
    return bool(np.count_nonzero(~(abs(got - expected) <= allowed)) > _STRAY_SHARE * expected.size)


def _nudged(calls: Calls, sign: int) -> Calls:
    random = np.random.default_rng(0)
    return [
        [
            np.asarray(x + sign * _NUDGE * random.standard_normal(x.shape), x.dtype) if x.dtype.kind == "f" else x
            for x in arrays
        ]
        for arrays in calls
    ]


def _computed(function: Any) -> list[Any]:
    return [
        y for y in dependent_on_inputs(function) if y.dtype.is_floating and y.shape.rank is not None and y.op.inputs
    ]


def _finite_throughout(function: Any, positions: Sequence[int], calls: Calls) -> list[int]:
    """Those of these outputs that are not computed from a NaN or an infinity."""
    flat = replay(function)
    suspects = [y for y in _computed(flat) if y.op.type in _MAY_BLOW_UP]
    values = _stacked(run_calls(replay(flat, outputs=suspects), calls)) if suspects else []
    blown = {y.name for y, value in zip(suspects, values, strict=True) if not np.isfinite(value).all()}
    return [position for position in positions if blown.isdisjoint(_sources(flat.graph.outputs[position]))]


def _sources(result: Any) -> set[str]:
    """The names of a tensor and of all that it is computed from."""
    names, pending = set(), [result]
    while pending:
        if (x := pending.pop()).name not in names:
            names.add(x.name)
            pending += x.op.inputs
    return names


def _culprit(model: Traceable, trace: Trace, calls: Calls) -> str:
    if model.has_layers:
        tapped = model.trace(layers=True)
        first = _first_wrong(tapped.function, tapped.function.graph.outputs[len(tapped.output_names) :], calls)
        if first is not None:
            return f"the layer {tapped.layer_outputs[first].layer!r} ({tapped.layer_outputs[first].kind})"
    flat = replay(trace.function)
    results = _computed(flat)
    first = _first_wrong(flat, results, calls)
    return "its last ops" if first is None else f"the op {results[first].op.name!r} ({results[first].op.type})"


def _first_wrong(function: Any, results: Sequence[Any], calls: Calls) -> int | None:
    """By bisection. The model is cut off each time, since a result that is an output too is not fused with the next."""

    shapes = [x.shape for x in calls[0]]

    def is_wrong(position: int) -> bool:
        part = replay(function, outputs=_frontier(results, position))
        try:
            return bool(_differing(part, calls, run_calls(part, calls), run_apart(for_litert(part, shapes), calls)))
        except UnsupportedError:
            return False

    first = bisect.bisect_left(range(len(results)), True, key=is_wrong)
    return first if first < len(results) else None


def _frontier(results: Sequence[Any], last: int) -> list[Any]:
    """The results up to `last` that none of the others is computed from."""
    ends, used = [], set[str]()
    for result in reversed(results[: last + 1]):
        source = result.op.inputs[0] if result.op.type == "Identity" else result  # a function wraps what it returns
        if source.name not in used:
            ends.append(result)
            used |= _sources(source)
    return ends
