"""Checking a compiled model against the framework that it came from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.analysis.oracles import VERDICTS, Array, Check, Oracle, Verdict
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.inputs.examples import Arrays, Supplier, calls_for, supplier_of
from tosakit.inputs.sources import Source
from tosakit.pipeline.spec import Passes
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.base.terminal import printable, table
from tosakit.runtime.executable import manifest_of, results_of

_CALLS = 3  # in a row, so that state counts


@dataclass(frozen=True)
class Verification:
    """True if the compiled model agrees with `reference`."""

    reference: str
    calls: int
    outputs: tuple[Check, ...]
    layers: tuple[Check, ...]
    warnings: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        return max((check.verdict for check in self.outputs + self.layers), key=VERDICTS.index, default="match")

    @property
    def ok(self) -> bool:
        return self.verdict != "differs"

    @property
    def first_divergence(self) -> Check | None:
        return next((check for check in self.layers if check.verdict == "differs"), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        parts = [_table("Output", self.outputs), self._conclusion()]
        return "\n\n".join([_table("Layer", self.layers), *parts] if self.layers else parts)

    def _conclusion(self) -> str:
        against = f"{self.reference} over {self.calls} call{'s' * (self.calls > 1)}"
        if self.verdict == "match":
            return f"Matches {against}."
        if self.verdict == "close":
            return f"Close to {against}: further off than rounding, but no further than LiteRT's own kernels may be."
        if first := self.first_divergence:
            return printable(f"Differs from {against}. The first to diverge is {first.op} in layer {first.name!r}.")
        hint = "Each layer agrees when it is computed apart, so suspect a fusion or the state: try --backend iree."
        return f"Differs from {against}. {hint if self.layers else '--layers finds where it starts.'}"


def _table(title: str, checks: tuple[Check, ...]) -> str:
    rows = [
        (
            _shortened(c.name),
            f"{c.op} {c.type}".strip(),
            f"{c.error:.3g}",
            f"{c.tolerance:.3g}",
            f"{c.extent:.3g}",
            c.verdict,
        )
        for c in checks
    ]
    return table([title, "Value", "Error", "Tolerance", "Extent", "Verdict"], rows, "<<>>>")


def _shortened(name: str, limit: int = 48) -> str:
    """A converter names a fused layer after every op in it."""
    return name if len(name) <= limit else f"...{name[3 - limit :]}"


def verify(
    source: Any,
    example_inputs: Any = None,
    passes: Passes = "default",
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    gradients: bool = False,
    inputs: Any = None,
    reference: str | None = None,
    layers: bool = False,
    tolerance: float | None = None,
) -> Verification:
    """Compile a model, and compare its outputs with its framework's. A disagreement is reported, not raised.

    `inputs` replace the seeded random ones. `reference` picks LiteRT's "reference", "optimized" or "xnnpack"
    kernels. `layers` also compares every source op. `tolerance` is the error allowed, as a share of the extent.
    """
    model = Source.of(source, example_inputs, input_shapes, signature, gradients)
    recipe = Recipe.of(passes, BuildOptions(target, backend, threads))
    return verify_source(model, recipe, supplier_of(inputs), reference, layers, tolerance)


def verify_source(
    source: Source,
    recipe: Recipe,
    supplier: Supplier | None,
    kernels: str | None,
    layers: bool,
    tolerance: float | None,
) -> Verification:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"the tolerance is a share of an output's extent, such as 1e-3, not {tolerance!r}")
    executable = recipe.build(source)
    calls = calls_for(source, executable, supplier, 1 if supplier and not manifest_of(executable).stateful else _CALLS)
    with progress.step("Running both"):
        got = _numbered(results_of(executable, call) for call in calls)
        oracle = Oracle(source, recipe, kernels, lambda run: _numbered(run(*call) for call in calls))
        if got.keys() != oracle.answers.keys():
            counts = len(got) // len(calls), len(oracle.answers) // len(calls)
            raise UnsupportedError(f"the compiled model has {counts[0]} outputs, and {oracle.name} gives {counts[1]}")
        outputs = [
            _worst(oracle.judge((call, at), got[call, at], spec.name, "", tolerance) for call in range(len(calls)))
            for at, spec in enumerate(executable.outputs)
        ]
    warnings = list(_doubts(oracle, outputs, len(calls), varied=not supplier, layers=layers))
    checks = _check_layers(source, recipe, calls[0], oracle.kernels, tolerance, warnings) if layers else []
    return Verification(oracle.name, len(calls), tuple(outputs), tuple(checks), tuple(warnings))


def _check_layers(
    source: Source, recipe: Recipe, arrays: Arrays, kernels: str | None, tolerance: float | None, warnings: list[str]
) -> list[Check]:
    """One call from the initial state, on a second build that returns every source op's result."""
    module, taps = source.load_layers()
    results = results_of(recipe.build(Source.of(module)), arrays)

    def inner_tensors(reference: Reference) -> dict[Any, Array]:
        return reference.layers(arrays, [tap.key for tap in taps])

    with progress.step("Comparing layers"):
        oracle = Oracle(source, recipe, kernels, inner_tensors)
        checks = [
            oracle.judge(tap.key, got, tap.origin.layer, tap.origin.op, tolerance)
            for tap, got in zip(taps, results[len(results) - len(taps) :], strict=True)
            if tap.key in oracle.answers
        ]
    if len(checks) < len(taps) or not taps:
        warnings.append(f"{oracle.name} shows only {len(checks)} of {len(taps)} inner tensors; the rest are unchecked")
    return checks


def _numbered(calls: Iterable[Sequence[Array]]) -> dict[tuple[int, int], Array]:
    return {(call, at): np.array(output) for call, outputs in enumerate(calls) for at, output in enumerate(outputs)}


def _worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (VERDICTS.index(check.verdict), check.error))


def _doubts(oracle: Oracle, outputs: Sequence[Check], calls: int, *, varied: bool, layers: bool) -> Iterator[str]:
    """Why agreement might prove little."""
    constant, undefined = [], []
    for at, check in enumerate(outputs):
        values = np.stack([oracle.answers[call, at].reshape(-1) for call in range(calls)])
        if not np.isfinite(values).any():
            undefined.append(check.name)
        elif (values == values[0]).all() if varied else values.size > 1 and (values == values[0, 0]).all():
            constant.append(check.name)
    remedy = "give real data with --input" + ("" if layers else ", or compare inner tensors with --layers")
    if len(constant) == len(outputs):
        yield f"every output is constant on these inputs, so agreement proves little; {remedy}"
    elif constant:
        yield f"constant on these inputs, and so hardly checked: {', '.join(map(repr, constant))}"
    if undefined:
        yield f"NaN or infinite throughout on these inputs, and so hardly checked: {', '.join(map(repr, undefined))}"
