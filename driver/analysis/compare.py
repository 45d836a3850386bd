"""Compiling, checking and timing several pipelines, back ends or models side by side."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tosakit.analysis import accuracy, layer_errors
from tosakit.analysis.oracles import VERDICTS, Check, Oracle
from tosakit.analysis.profile import Build, Profile, ir_diff, profile_build
from tosakit.analysis.side_by_side import Comparison, Variant
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.cost.rows import total
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.data.datasets import DataSet, Sample
from tosakit.inputs.models.examples import Arrays, Supplier, calls_for, supplier_of
from tosakit.inputs.models.sources import Source
from tosakit.measuring.differences import difference
from tosakit.measuring.significance import paired_ratio
from tosakit.measuring.timing import interleave, restarting
from tosakit.pipeline.optimize import Plugins, catalog_with, optimize
from tosakit.pipeline.spec import Passes, resolve
from tosakit.runtime.base import host, progress
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.executable import results_of, size_of

_CALLS_CHECKED = 3
_CALLS_BY_LAYER = 32
_ROUNDING_DB = 100  # an error below this is float32's own, and not worth tracing to a layer
_SITTINGS = 3  # each has at least three rounds, and a confidence interval needs six


@dataclass(frozen=True)
class _Candidate:
    """A variant that is compiled and checked, but not yet timed."""

    source: Source
    passes: str
    backend: str
    build: Build
    arrays: Arrays
    reference: str | None
    checks: Sequence[Check]
    same_as_first: bool | None


def compare(
    source: Any,
    example_inputs: Any = None,
    passes: Sequence[Passes] | None = None,
    target: str = "host",
    backend: str | Sequence[str] = "tuned",
    threads: int | None = None,
    *,
    inputs: Any = None,
    seconds: float = 3.0,
    dataset: Any = None,
) -> Comparison:
    """Compile each model with each pipeline and back end, and set them beside the first.

    `source` and `backend` are one or a list. `passes` is a list of pipelines, such as `["none", "default"]`,
    which is also what is compared when nothing else varies. On a `dataset`, each one's answers are held against the
    first's and against the labels.
    """
    sources = [Source.of(each, example_inputs) for each in _listed(source)]
    pipelines = [] if passes is None else _listed(passes)
    builds = [BuildOptions(target, each, threads) for each in _listed(backend)]
    data = None if dataset is None else DataSet.of(dataset, quantize=True)
    return compare_sources(sources, pipelines, builds, supplier_of(inputs), seconds, data=data)


def compare_sources(
    sources: Sequence[Source],
    pipelines: Sequence[Passes],
    builds: Sequence[BuildOptions],
    supplier: Supplier | None,
    seconds: float,
    plugins: Plugins = (),
    data: DataSet | None = None,
) -> Comparison:
    if supplier and data:
        raise UsageError("`inputs` gives one call's inputs, and `dataset` those of many; give only one of them")
    pipelines = pipelines or (["none", "default"] if len(sources) == len(builds) == 1 else ["default"])
    if len(sources) * len(pipelines) * len(builds) < 2:
        raise UsageError("there is nothing to compare: give two or more pipelines, back ends or models")
    if not 0 < seconds < math.inf:
        raise UsageError(f"the time to measure for must be a positive number of seconds, not {seconds!r}")
    catalog = catalog_with(plugins)
    spelled = [",".join(map(str, resolve(passes, catalog))) or "none" for passes in pipelines]  # which checks them
    named = [
        (passes if isinstance(passes, str) else text, passes) for passes, text in zip(pipelines, spelled, strict=True)
    ]
    candidates: list[_Candidate] = []
    samples: list[Sample] = []
    for source in sources:
        imported = source.load()
        if data and not samples:
            samples = list(itertools.islice(data.samples(imported.signatures), _CALLS_BY_LAYER))
            if fitting := [each for each in samples if each.signature == imported.signatures[0]]:
                supplier = functools.partial(accuracy.translated, fitting[0].unpadded, fitting[0].signature.inputs)
        candidates += _candidates(source, imported, named, builds, supplier, plugins)

    calls = [functools.partial(_restarting(each.build.executable), *each.arrays) for each in candidates]
    with progress.step("Timing"):
        sittings = [interleave(calls, seconds / _SITTINGS) for _ in range(_SITTINGS)]
    rounds = [[each for timing in timings for each in timing.rounds] for timings in zip(*sittings, strict=True)]

    variants = tuple(map(_variant, _names(candidates), candidates, rounds, itertools.repeat(rounds[0])))
    if data:
        variants = _measured_on(data, samples, variants, [candidate.build for candidate in candidates])
    diffs = [
        ir_diff(f"IR, from {variants[0].name} to {variant.name}", candidates[0].build.optimized, other.build.optimized)
        for variant, other in zip(variants, candidates, strict=True)
        if (other.source.name, other.passes) != (candidates[0].source.name, candidates[0].passes)
    ]

    @functools.cache
    def profiles() -> dict[str, Profile]:
        pairs = zip(variants, candidates, strict=True)
        return {v.name: profile_build(v.name, c.build, c.arrays) for v, c in pairs if c.build.is_on_cpu}

    return Comparison(variants, tuple(diffs), profiles, [host.processor_name(), f"target {builds[0].target}"])


def _measured_on(
    data: DataSet, samples: Sequence[Sample], variants: Sequence[Variant], builds: Sequence[Build]
) -> tuple[Variant, ...]:
    everything = data.samples(builds[0].imported.signatures, "Comparing answers", last=True)
    found = accuracy.accuracies([build.executable for build in builds], everything)
    measured = []
    for variant, build, each in zip(variants, builds, found, strict=True):
        has_drifted = min(each.snr_db.values()) < _ROUNDING_DB
        with progress.step("Comparing layers"):
            layers = layer_errors.layer_errors(builds[0], build, samples) if has_drifted else ()
        measured.append(replace(variant, **asdict(each), layers=layers))
    return tuple(measured)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _candidates(
    source: Source,
    imported: Module,
    pipelines: Sequence[tuple[str, Passes]],
    builds: Sequence[BuildOptions],
    supplier: Supplier | None,
    plugins: Plugins,
) -> list[_Candidate]:
    settings = list(itertools.product(pipelines, builds))
    recipes = [
        Recipe(functools.partial(optimize, passes=passes, plugins=plugins), None, options, cached=False)
        for (_, passes), options in settings
    ]
    built = [Build.of(imported, recipe) for recipe in recipes]
    calls = calls_for(source, built[0].executable, supplier, _CALLS_CHECKED)

    def answers(run: Callable[..., Sequence[Any]]) -> dict[Any, Any]:
        return {(call, position): y for call, arrays in enumerate(calls) for position, y in enumerate(run(*arrays))}

    try:
        oracle = Oracle(source, recipes[0], None, lambda reference: answers(_restarting(reference)))
    except UnsupportedError as error:
        warnings.warn(str(error), stacklevel=4)
        oracle = None
    candidates = []
    first: dict[Any, Any] = {}
    for ((passes, _), options), build in zip(settings, built, strict=True):
        results = answers(restarting(functools.partial(_results, build), build.executable.reset))
        checks = [oracle.judge(key, y, "", "", None) for key, y in results.items()] if oracle else []
        same = all(difference(y, first[key]).error == 0 for key, y in results.items()) if first else None
        first = first or results
        reference = oracle.name if oracle else None
        candidates.append(_Candidate(source, passes, options.backend, build, calls[0], reference, checks, same))
    return candidates


def _restarting(run: Any) -> Callable[..., Any]:
    return restarting(run, run.reset)


def _results(build: Build, *arrays: Any) -> Sequence[Any]:
    return results_of(build.executable, arrays)


def _names(candidates: Sequence[_Candidate]) -> list[str]:
    """What sets each apart from the others, and a number where nothing does."""
    traits = [(candidate.source.name, candidate.passes, candidate.backend) for candidate in candidates]
    varying = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    names = [" / ".join(itertools.compress(each, varying)) or each[1] for each in traits]
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _variant(name: str, candidate: _Candidate, rounds: Sequence[float], baseline: Sequence[float]) -> Variant:
    build, checks = candidate.build, candidate.checks
    tally, whole = build.program.tally, total(build.program.tally.rows)
    ratio = None if rounds is baseline else paired_ratio(rounds, baseline)
    ops = Counter(op.name for op in build.optimized.walk() if op.name.startswith("tosa.") and "const" not in op.name)
    return Variant(
        name=name,
        model=candidate.source.name,
        passes=candidate.passes,
        backend=candidate.backend,
        reference=candidate.reference,
        verdict=max((check.verdict for check in checks), key=VERDICTS.index, default=None),
        error=max((check.error for check in checks), default=None),
        identical=candidate.same_as_first,
        op_counts=dict(sorted(ops.items())),
        flops=whole.flops,
        bytes_read=whole.bytes_read,
        bytes_written=whole.bytes_written,
        kernels=build.program.kernels,
        dispatches=build.program.dispatches,
        parameter_bytes=tally.parameter_bytes,
        peak_activation_bytes=tally.peak_activation_bytes,
        compile_seconds=build.seconds,
        threads=build.executable.threads,
        seconds=statistics.median(rounds),
        ratio=ratio.median if ratio else None,
        ratio_interval=(ratio.low, ratio.high) if ratio else None,
        speed=ratio.verdict if ratio else None,
        movements=build.program.movements,
        module_bytes=size_of(build.executable),
    )
