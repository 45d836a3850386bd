"""Compiling, checking and timing several pipelines, back ends or models side by side."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tosakit.comparison import Comparison, Variant
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.cost.rows import total
from tosakit.compiling import Recipe
from tosakit.examples import Arrays, Supplier, calls_for, supplier_of
from tosakit.oracles import Oracle
from tosakit.pipeline import Plugins, catalog_with, optimize
from tosakit.pipeline_spec import Passes, resolve
from tosakit.profiling import Build, Profile, ir_diff, profile_build
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.differences import difference
from tosakit.runtime.executable import results_of
from tosakit.runtime.significance import paired_ratio
from tosakit.runtime.timing import interleave
from tosakit.sources import Source
from tosakit.verification import Check

_CALLS_CHECKED = 3
_SITTINGS = 3  # each has at least three rounds, and a confidence interval needs six
_VERDICTS = ("match", "close", "differs")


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
) -> Comparison:
    """Compile each model with each pipeline and back end, and set them beside the first.

    `source` and `backend` are one or a list. `passes` is a list of pipelines, such as `["none", "default"]`,
    which is also what is compared when nothing else varies.
    """
    sources = [Source.of(each, example_inputs) for each in _listed(source)]
    pipelines = [] if passes is None else _listed(passes)
    builds = [BuildOptions(target, each, threads) for each in _listed(backend)]
    return compare_sources(sources, pipelines, builds, supplier_of(inputs), seconds)


def compare_sources(
    sources: Sequence[Source],
    pipelines: Sequence[Passes],
    builds: Sequence[BuildOptions],
    supplier: Supplier | None,
    seconds: float,
    plugins: Plugins = (),
) -> Comparison:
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
    candidates = [c for source in sources for c in _candidates(source, named, builds, supplier, plugins)]

    calls = [functools.partial(candidate.build.executable, *candidate.arrays) for candidate in candidates]
    with progress.step("Timing"):
        sittings = [interleave(calls, seconds / _SITTINGS) for _ in range(_SITTINGS)]
    rounds = [[each for timing in timings for each in timing.rounds] for timings in zip(*sittings, strict=True)]

    variants = tuple(map(_variant, _names(candidates), candidates, rounds, itertools.repeat(rounds[0])))
    diffs = [
        ir_diff(f"IR, from {variants[0].name} to {variant.name}", candidates[0].build.optimized, other.build.optimized)
        for variant, other in zip(variants, candidates, strict=True)
        if (other.source.name, other.passes) != (candidates[0].source.name, candidates[0].passes)
    ]

    @functools.cache
    def profiles() -> dict[str, Profile]:
        pairs = zip(variants, candidates, strict=True)
        return {v.name: profile_build(v.name, c.build, c.arrays) for v, c in pairs if c.build.is_on_cpu}

    return Comparison(variants, tuple(diffs), profiles)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _candidates(
    source: Source,
    pipelines: Sequence[tuple[str, Passes]],
    builds: Sequence[BuildOptions],
    supplier: Supplier | None,
    plugins: Plugins,
) -> list[_Candidate]:
    imported, settings = source.load(), list(itertools.product(pipelines, builds))
    recipes = [
        Recipe(functools.partial(optimize, passes=passes, plugins=plugins), None, options, cached=False)
        for (_, passes), options in settings
    ]
    built = [Build.of(imported, recipe) for recipe in recipes]
    calls = calls_for(source, built[0].executable, supplier, _CALLS_CHECKED)

    def answers(run: Any) -> dict[Any, Any]:
        return {(call, position): y for call, arrays in enumerate(calls) for position, y in enumerate(run(*arrays))}

    try:
        oracle = Oracle(source, recipes[0], None, answers)
    except UnsupportedError as error:
        warnings.warn(str(error), stacklevel=4)
        oracle = None
    candidates = []
    first: dict[Any, Any] = {}
    for ((passes, _), options), build in zip(settings, built, strict=True):
        results = answers(functools.partial(_results, build))
        checks = [oracle.judge(key, y, "", "", None) for key, y in results.items()] if oracle else []
        same = all(difference(y, first[key]).error == 0 for key, y in results.items()) if first else None
        first = first or results
        reference = oracle.name if oracle else None
        candidates.append(_Candidate(source, passes, options.backend, build, calls[0], reference, checks, same))
    return candidates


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
        verdict=max((check.verdict for check in checks), key=_VERDICTS.index, default=None),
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
    )
