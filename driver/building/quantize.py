"""From a float model to an integer one, or to one with small weights."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tosakit.building.quantization import schemes
from tosakit.building.quantization.calls import Calls
from tosakit.building.quantization.judge import Judge
from tosakit.building.quantization.made_up import made_up_calls
from tosakit.building.quantization.schemes import LEVELS, STATIC, Quantizer, Reasons
from tosakit.building.quantization.search import Outcome, search
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.filled import filled_variables
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.sources import Source
from tosakit.passes.quantization.choices import Choices
from tosakit.passes.quantization.network import KEPT, TOO_LOSSY, is_first_cause
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError

_LAYERS_IN_MESSAGE = 3
_MOST_DB = 1000
# The most weights with which a model is run on made-up inputs. Made-up text says little about a language model.
_MOST_WEIGHTS, _MOST_WEIGHTS_FOR_TOKENS = 1 << 28, 1 << 25


@dataclass(frozen=True)
class FloatLayer:
    """A source op that stays float."""

    layer: str
    op: str
    reason: str


@dataclass(frozen=True)
class Repair:
    """A source op, an input or an output that got a more precise form than the scheme's."""

    layer: str
    op: str
    form: str


@dataclass(frozen=True)
class Quantization:
    """`snr_db` is that of the worst part of any output, or None if the module was not run."""

    module: Module
    floats: list[FloatLayer]
    repairs: list[Repair]
    snr_db: float | None


def quantize(
    source: Any,
    scheme: str = "int8",
    calibration: Any = None,
    *,
    integer_io: bool = False,
    keep_float: str | Iterable[str] = (),
    example_inputs: Any = None,
    min_snr_db: float | None = None,
) -> Module:
    """A new module: `source`, which is a module or anything that `load` takes, in fewer bits.

    `scheme` is "int8" or "int16", which need a data set as `calibration`, or "int8-dynamic", "int4-dynamic",
    "int8-weights", "int4-weights" or "float16-weights". The result takes and returns floats, unless `integer_io`.
    `keep_float` names layers or source ops to leave alone, and may hold `*`.
    Layers get more bits until every output meets the scheme's floor, or `min_snr_db`. A warning says which did, and
    what else stays float, and why.
    A Python model that needs `example_inputs` is traced with the first item of `calibration` if there are none.
    """
    data = None if calibration is None else DataSet.of(calibration)
    result = quantize_source(Source.of(source, example_inputs), scheme, data, integer_io, keep_float, min_snr_db)
    floats = ((each, each.reason) for each in result.floats if each.reason not in (KEPT, TOO_LOSSY))
    if lines := _grouped((each, f"now {each.form}") for each in result.repairs):
        warnings.warn(f"these layers got more bits, which gives {result.snr_db:.1f} dB:{lines}", stacklevel=2)
    if lines := _grouped(floats):
        warnings.warn(f"these layers stay float:{lines}", stacklevel=2)
    return result.module


def _grouped(entries: Iterable[tuple[FloatLayer | Repair, str]]) -> str:
    by_remark: dict[str, list[str]] = {}
    for each, remark in entries:
        by_remark.setdefault(remark, []).append(_name(each.op, each.layer))
    return "".join(f"\n  {_some_of(names)}: {remark}" for remark, names in by_remark.items())


def _name(op: str, layer: str) -> str:
    return f"{op} {short_name(layer)!r}".lstrip()


def _some_of(names: Sequence[str]) -> str:
    more = len(names) - _LAYERS_IN_MESSAGE
    return ", ".join(names[:_LAYERS_IN_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def quantize_source(
    source: Source,
    scheme: str,
    data: DataSet | None,
    integer_io: bool,
    keep_float: str | Iterable[str],
    min_snr_db: float | None,
) -> Quantization:
    _check_options(scheme, data, integer_io, min_snr_db)
    original = _load(source, data)
    is_kept = _matcher(original, [keep_float] if isinstance(keep_float, str) else list(keep_float))
    module = schemes.prepared(original, scheme, integer_io)
    del original
    calls = Calls(module, data) if data else None
    if calls and scheme.startswith("int4"):
        calls.hold_out()
    is_asked = min_snr_db is not None
    judge = _judge(module, calls, is_asked=is_asked)
    quantizer = Quantizer(
        scheme, calls, is_kept, integer_io=integer_io, is_measured=judge is not None, keeps_caches=is_asked
    )
    if judge is None:
        outcome = Outcome(*quantizer(module, choices := Choices()), choices, np.zeros(0))
    else:
        standard = schemes.standard_of(scheme, min_snr_db, integer_io=integer_io, has_data=calls is not None)
        outcome = search(module, quantizer, judge, standard)
        _require_floor(outcome, judge, scheme, standard.floor, is_asked=is_asked)
    floats, repairs = _float_layers(outcome.notes), _repairs(outcome.choices)
    if not (outcome.choices.rounded or floats or repairs):
        warnings.warn(f"{source.name} has no float layers that {scheme} could make smaller", stacklevel=3)
    return Quantization(outcome.module, floats, repairs, outcome.snr_db if judge and judge.parts else None)


def _judge(module: Module, calls: Calls | None, *, is_asked: bool) -> Judge | None:
    if filled_variables(module) and not (calls or is_asked):
        return None  # made-up sources and tokens say little of a text, and each trial is a whole compilation
    weights = {op.mlir.attributes["values"]: op.result.size for op in module.walk() if op.name == "tosa.const"}
    takes_floats = any(spec.dtype.kind == "f" for signature in module.signatures for spec in signature.inputs)
    if not (
        calls or is_asked or sum(weights.values()) <= (_MOST_WEIGHTS if takes_floats else _MOST_WEIGHTS_FOR_TOKENS)
    ):
        return None
    with progress.step("Running the float model"):
        try:
            judge = Judge(module, calls.kept if calls else made_up_calls(module), counts_offsets=is_asked)
        except Error:
            if calls or is_asked:
                raise
            return None  # it has a custom op, say, which its weights do not depend on
    if is_asked and not judge.parts:
        raise UsageError(
            "the model's outputs are all zero or not finite, so they have no SNR; calibrate on real inputs"
        )
    return judge


def _require_floor(outcome: Outcome[Reasons], judge: Judge, scheme: str, floor: float, *, is_asked: bool) -> None:
    if outcome.snr_db < floor:
        culprits = [_name(knob.origin.op, knob.origin.layer) for knob in outcome.culprits]
        has_ports = any(knob.origin.op in ("input", "output") for knob in outcome.culprits)
        remedy = "take and return floats, or split what differs in size" if has_ports else "keep those in float"
        raise UnsupportedError(
            f"{scheme} leaves {judge.parts[outcome.noise.argmax()].name} only {outcome.snr_db:.1f} dB of SNR, and the "
            f"floor is {floor:g}. The loss is in {_some_of(list(dict.fromkeys(culprits))) or 'the model as a whole'}; "
            f"{remedy}, or lower the floor with min_snr_db (--min-snr-db)"
        )
    if is_asked and outcome.choices.levels and not outcome.choices.rounded:
        names = [_name(each.op, each.layer) for each in _repairs(outcome.choices)]
        raise UnsupportedError(
            f"{floor:g} dB leaves nothing to quantize: {_some_of(names)} would all stay float; ask for less"
        )


def _repairs(choices: Choices) -> list[Repair]:
    """A layer that went to floats may have had its weights raised after that, which comes last."""
    raised = [knob for key, knob in choices.asked.items() if choices.levels.get(key)]
    forms = {(knob.origin.layer, knob.origin.op): choices.form(knob) for knob in raised}
    return [Repair(layer, op, form) for (layer, op), form in forms.items()]


def _load(source: Source, data: DataSet | None) -> Module:
    try:
        return source.load()
    except UsageError:
        lacks_examples = source.frontend.traces and source.options.example_inputs is None
        for example in data.examples() if data and lacks_examples else ():
            with contextlib.suppress(Error):
                return replace(source, options=replace(source.options, example_inputs=example)).load()
        raise


def _check_options(scheme: str, data: DataSet | None, integer_io: bool, min_snr_db: float | None) -> None:
    if not isinstance(scheme, str) or scheme not in LEVELS:
        raise UsageError(f"there is no scheme {scheme!r}; choose from {', '.join(LEVELS)}")
    if scheme in STATIC and data is None:
        raise UsageError(
            f"{scheme} needs calibration data, about a hundred real inputs; give those, or choose int8-weights"
        )
    if scheme not in STATIC and integer_io:
        raise UsageError(f"{scheme} computes in floats, so it cannot take integers; choose int8 or int16")
    is_number = isinstance(min_snr_db, numbers.Real) and not isinstance(min_snr_db, bool)
    if min_snr_db is not None and not (is_number and math.fabs(min_snr_db) <= _MOST_DB):
        raise UsageError(f"the least SNR is a number of decibels up to {_MOST_DB}, such as 30, not {min_snr_db!r}")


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


def _float_layers(reasons: Reasons) -> list[FloatLayer]:
    """A line for each source op, with its own reasons before any that it took from others."""
    by_source: dict[tuple[str, str], dict[str, None]] = {}
    for origin, reason in reasons:
        by_source.setdefault((origin.layer, origin.op), {})[reason] = None
    return [
        FloatLayer(layer, op, "; ".join(filter(is_first_cause, found)) or next(iter(found)))
        for (layer, op), found in by_source.items()
    ]
