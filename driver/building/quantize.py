"""From a float model to an integer one, or to one with small weights."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core import traits
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.sources import Source
from tosakit.measuring.timing import restarting
from tosakit.passes import Pass
from tosakit.passes.quantization.grids import INT8, INT16
from tosakit.passes.quantization.network import KEPT, is_first_cause
from tosakit.passes.quantization.static import StaticPlan
from tosakit.passes.quantization.weights import WeightsPlan
from tosakit.pipeline.optimize import optimize, run_steps
from tosakit.pipeline.spec import DEFAULT_PIPELINE
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error, UsageError
from tosakit.runtime.executable import results_of

_STATIC: dict[str, DType] = {"int8": INT8, "int16": INT16}
_WEIGHT_BITS = {"int8-weights": 8, "int4-weights": 4, "float16-weights": 16, "int8-dynamic": 8, "int4-dynamic": 4}
# Compact weights cannot take in a batch norm. The passes left out would copy weights, which a context never frees.
_FOR_BATCH_NORMS = [step for step in DEFAULT_PIPELINE if step != "fold-constants" and "matmul-to-conv2d" not in step]
_LAYERS_IN_WARNING = 3


@dataclass(frozen=True)
class FloatLayer:
    """A source op that stays float."""

    layer: str
    op: str
    reason: str


def quantize(
    source: Any,
    scheme: str = "int8",
    calibration: Any = None,
    *,
    integer_io: bool = False,
    keep_float: str | Iterable[str] = (),
    example_inputs: Any = None,
) -> Module:
    """A new module: `source`, which is a module or anything that `load` takes, in fewer bits.

    `scheme` is "int8" or "int16", which need a data set as `calibration`, or "int8-weights", "int4-weights" or
    "float16-weights". The result takes and returns floats, unless `integer_io`. `keep_float` names layers or source
    ops to leave alone, and may hold `*`. A warning says what else stays float, and why.
    A Python model that needs `example_inputs` is traced with the first item of `calibration` if there are none.
    """
    data = None if calibration is None else DataSet.of(calibration)
    module, floats = quantize_source(Source.of(source, example_inputs), scheme, data, integer_io, keep_float)
    by_reason: dict[str, list[str]] = {}
    for each in floats:
        if each.reason != KEPT:
            by_reason.setdefault(each.reason, []).append(f"{each.op} {short_name(each.layer)!r}")
    if by_reason:
        lines = "".join(f"\n  {_some_of(names)}: {reason}" for reason, names in by_reason.items())
        warnings.warn(f"these layers stay float:{lines}", stacklevel=2)
    return module


def _some_of(names: Sequence[str]) -> str:
    more = len(names) - _LAYERS_IN_WARNING
    return ", ".join(names[:_LAYERS_IN_WARNING]) + (f" and {more} more" if more > 0 else "")


def quantize_source(
    source: Source, scheme: str, data: DataSet | None, integer_io: bool, keep_float: str | Iterable[str]
) -> tuple[Module, list[FloatLayer]]:
    _check_options(scheme, data, integer_io)
    original = _load(source, data)
    is_kept = _matcher(original, [keep_float] if isinstance(keep_float, str) else list(keep_float))
    signatures = original.signatures
    has_convolutions = any(op.name in traits.CONVOLUTIONS for op in original.walk())
    module = optimize(original, "default" if scheme in _STATIC else _FOR_BATCH_NORMS if has_convolutions else "none")
    del original

    def run(observed: Module) -> Iterator[tuple[str, list[Array]]]:
        assert data is not None
        return _calls(observed, signatures, data)

    if scheme in _STATIC:
        static = StaticPlan(module, _STATIC[scheme], run, is_kept, integer_io=integer_io)
        floats, is_changed = _listed(module, static.floats), static.changes_anything
        _apply(static.as_pass(), module)
        _apply(WeightsPlan(module, 8, is_kept).as_pass(), module)  # of the layers that stay float
    else:
        bits = _WEIGHT_BITS[scheme]
        weights = WeightsPlan(module, bits, is_kept, run if data and bits == 4 else None, scheme.endswith("dynamic"))
        floats, is_changed = _listed(module, weights.floats), weights.changes_anything
        _apply(weights.as_pass(), module)
    if not is_changed and not floats:
        warnings.warn(f"{source.name} has no float layers that {scheme} could make smaller", stacklevel=3)
    return optimize(module, "default" if scheme in _STATIC else "merge-duplicates"), floats


def _load(source: Source, data: DataSet | None) -> Module:
    try:
        return source.load()
    except UsageError:
        lacks_examples = source.frontend.traces and source.options.example_inputs is None
        for example in data.examples() if data and lacks_examples else ():
            with contextlib.suppress(Error):
                return replace(source, options=replace(source.options, example_inputs=example)).load()
        raise


def _check_options(scheme: str, data: DataSet | None, integer_io: bool) -> None:
    if not isinstance(scheme, str) or (scheme not in _STATIC and scheme not in _WEIGHT_BITS):
        raise UsageError(f"there is no scheme {scheme!r}; choose from {', '.join([*_STATIC, *_WEIGHT_BITS])}")
    if scheme in _STATIC and data is None:
        raise UsageError(
            f"{scheme} needs calibration data, about a hundred real inputs; give those, or choose int8-weights"
        )
    if scheme not in _STATIC and integer_io:
        raise UsageError(f"{scheme} computes in floats, so it cannot take integers; choose int8 or int16")


def _apply(step: Pass, module: Module) -> None:
    with progress.step("Quantizing"):
        list(run_steps(module, [step], explain=lambda _: False))


def _calls(observed: Module, signatures: Sequence[Signature], data: DataSet) -> Iterator[tuple[str, list[Array]]]:
    """The data is for the first signature. It also serves each other one that takes the same inputs."""
    by_name = sizes.by_name(signatures)
    kinds = {name: [[(x.shape, x.dtype) for x in each.inputs] for each in group] for name, group in by_name.items()}
    recipe = Recipe(lambda module: module, None, BuildOptions(), cached=False)
    compiled = functools.cache(lambda: recipe.build(Source.of(observed)))  # after the first item, which may be bad
    names = [name for name, kind in kinds.items() if kind == kinds[signatures[0].name]]
    for name in names:
        for sample in data.samples(by_name[name], "Calibrating", last=name == names[-1]):
            entry = compiled().signatures[sample.signature.function]
            yield sample.signature.function, restarting(results_of, compiled().reset)(entry, sample.arrays)
        compiled().reset()


def _matcher(module: Module, patterns: Sequence[str]) -> Callable[[Op], bool]:
    """A layer's name also stands for the layers inside it."""
    chosen: set[tuple[str, str]] = set()
    origins = {(origin.layer, origin.op) for op in module.walk() if (origin := op.origin)} if patterns else set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"a layer to keep in float is given by its name, not as {type(pattern).__name__}")
        found = {
            (layer, op) for layer, op in origins if any(_is_named(x, pattern) for x in (op, *layer.split(";"), layer))
        }
        if not found:
            names = sorted({name for origin in origins for name in (short_name(origin[0]), origin[1]) if name})
            close = [name for name in names if pattern in name][:1] or difflib.get_close_matches(pattern, names, 1)
            guess = f" (did you mean {close[0]!r}?)" if close else ""
            raise UsageError(f"no layer or op is called {pattern!r}{guess}; `tosakit cost` lists them")
        chosen |= found
    return lambda op: bool(chosen) and (op.origin.layer, op.origin.op) in chosen


def _is_named(name: str, pattern: str) -> bool:
    return name == pattern or name.startswith((f"{pattern}.", f"{pattern}/")) or fnmatch.fnmatchcase(name, pattern)


def _listed(module: Module, reasons: Mapping[Op, str]) -> list[FloatLayer]:
    """A line for each source op that computes something, with its own reasons before any that it took from others."""
    by_source: dict[tuple[str, str], dict[str, None]] = {}
    for op in module.walk() if reasons else ():
        if op in reasons and op.name not in traits.VIEWS:
            by_source.setdefault((op.origin.layer, op.origin.op or op.name), {})[reasons[op]] = None
    return [
        FloatLayer(layer, op, "; ".join(filter(is_first_cause, found)) or next(iter(found)))
        for (layer, op), found in by_source.items()
    ]
