"""Checking a compiled model against the framework that it came from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tosakit.analysis import shipped
from tosakit.analysis.oracles import VERDICTS, Answers, Check, Oracle, Verdict, worst
from tosakit.analysis.rounds import Checker, rounds
from tosakit.building.callbacks import Callbacks
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.examples import Supplier, supplier_of
from tosakit.inputs.models.sources import Source
from tosakit.pipeline.spec import Passes
from tosakit.report import Report, units
from tosakit.report.document import Column, Document, Notes, Table
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True, repr=False)
class Verification(Report):
    """True if the compiled model agrees with `reference`. `worst_item` is the data set's item that fared worst."""

    reference: str
    calls: int
    outputs: tuple[Check, ...]
    layers: tuple[Check, ...]
    warnings: tuple[str, ...]
    worst_item: str | None = None
    _model: str = "the model"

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

    def to_dict(self) -> dict[str, Any]:
        first = self.first_divergence
        summary = {"ok": self.ok, "verdict": self.verdict, "first_divergence": first and asdict(first)}
        return summary | {key: value for key, value in asdict(self).items() if not key.startswith("_")}

    def _records(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.layers + self.outputs))

    def _document(self) -> Document:
        tables = [_table("Layer", self.layers), _table("Output", self.outputs)]
        return Document(
            self._model, "checked against its source", [*tables, Notes([*self._details(), self._conclusion()])]
        )

    def _details(self) -> Iterator[str]:
        for check in self.outputs:
            ours, theirs = check.float64_error, check.reference_float64_error
            if ours is not None and theirs is not None:
                further = "tosakit" if ours > theirs else self.reference
                yield (
                    f"{check.name}: against float64, tosakit is off by {ours:.3g} and {self.reference} by "
                    f"{theirs:.3g}, so {further} is further off."
                )
        if self.worst_item and self.verdict != "match":
            yield f"The worst item is {self.worst_item}."

    def _conclusion(self) -> str:
        against = f"{self.reference} over {units.counted(self.calls, 'call')}"
        if self.verdict == "match":
            return f"Matches {against}."
        if self.verdict == "close":
            if any(check.float64_error is not None for check in self.outputs + self.layers):
                return f"Close to {against}: the float type is the limit, and both are about as far from float64."
            return f"Close to {against}: further off than rounding, but no further than two right programs may be."
        if first := self.first_divergence:
            return f"Differs from {against}. The first to diverge is {first.op} in layer {first.name!r}."
        hint = "Each layer agrees when it is computed apart, so suspect a fusion or the state: try --backend iree."
        return f"Differs from {against}. {hint if self.layers else '--layers finds where it starts.'}"


def _table(title: str, checks: Sequence[Check]) -> Table:
    numbers = [Column(name, "{:.3g}".format) for name in ("Error", "Tolerance", "Extent")]
    rows = [
        [
            short_name(c.name),
            f"{c.op} {c.type}".strip() + f", {c.part}" * bool(c.part),
            c.error,
            c.tolerance,
            c.extent,
            c.verdict,
        ]
        for c in checks
    ]
    return Table(f"{title}s", [Column(title), Column("Value"), *numbers, Column("Verdict")], rows)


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
    dims: Dims | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    pad: Sequence[str] | None = None,
    context: int | None = None,
    tune: float = 0.0,
    winograd: bool = True,
    callbacks: Callbacks | None = None,
    dataset: Any = None,
    executable: Any = None,
) -> Verification:
    """Compile a model, and compare its outputs with its framework's. A disagreement is reported, not raised.

    `inputs` or a `dataset` replace the seeded random ones. `reference` picks LiteRT's "reference", "optimized" or
    "xnnpack" kernels. `layers` also compares every source op. `tolerance` is the error allowed, as a share of the
    extent. `executable` is what to check in place of a new build: a .vmfb, a C library, or what `compile` returned.
    """
    shaping: dict[str, Any] = {"dims": dims, "sizes": sizes, "pad": pad, "context": context}
    model = Source.of(source, example_inputs, input_shapes, signature, gradients, **shaping)
    recipe = Recipe.of(passes, BuildOptions(target, backend, threads, tune, winograd), callbacks)
    data = None if dataset is None else DataSet.of(dataset)
    return verify_source(model, recipe, supplier_of(inputs), reference, layers, tolerance, data, executable)


def verify_source(
    source: Source,
    recipe: Recipe,
    supplier: Supplier | None,
    kernels: str | None,
    layers: bool,
    tolerance: float | None,
    dataset: DataSet | None = None,
    executable: Any = None,
) -> Verification:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"the tolerance is a share of an output's extent, such as 1e-3, not {tolerance!r}")
    if supplier and dataset:
        raise UsageError("give inputs or a data set, not both")
    if source.is_compiled:
        raise UsageError(f"{source.model} is already compiled; give its source model, and this as --executable")
    is_given = executable is not None
    if is_given:
        _check_nothing_is_built(recipe, layers)
    signature = source.options.signature if is_given else None
    ours = shipped.opened(executable, signature, recipe.options.threads) if is_given else shipped.built(source, recipe)
    if is_given:
        _check_same_model(source, ours.sizes[0])
    checker = Checker(source, None if is_given else recipe, ours, kernels, tolerance)
    with progress.step("Running both"):
        for calls in rounds(source, ours, supplier, dataset):
            checker.check(calls)
    warnings = list(checker.doubts(varied=not supplier, layers=layers))
    checks = _check_layers(checker, recipe, warnings) if layers else []
    outputs = tuple(check for check, _ in checker.worst)
    item = next((call.item for check, call in checker.worst if check is worst(outputs)), None)
    return Verification(checker.oracle.name, checker.calls, outputs, tuple(checks), tuple(warnings), item, source.name)


def _check_nothing_is_built(recipe: Recipe, layers: bool) -> None:
    if layers:
        raise UsageError("an executable does not show its layers; leave it out, and they are compiled for the check")
    if (
        recipe.callbacks
        or recipe.builtin_passes != "default"
        or recipe.options != BuildOptions(threads=recipe.options.threads)
    ):
        raise UsageError("the executable is already compiled, so its passes, kernels and target are fixed")


def _check_same_model(source: Source, theirs: Signature) -> None:
    """Shapes may have been chosen when the executable was compiled. What cannot have been must agree."""
    if source.frontend.traces:  # an import takes seconds, and the framework names what does not fit
        return
    try:
        own = source.at({spec.name: spec.shape for spec in theirs.inputs} if source.frontend.reference else {}).load()
    except UsageError:
        own = source.load()
    found, wanted = ([(spec.name, spec.dtype) for spec in each.inputs] for each in (theirs, own.signatures[0]))
    if found != wanted:
        raise UsageError(
            f"the executable is of another model: it takes {sizes.described([theirs])}, and {source.name} takes "
            f"{sizes.described(own.signatures[:1])}"
        )


def _check_layers(checker: Checker, recipe: Recipe, warnings: list[str]) -> list[Check]:
    """The call that fared worst, from the initial state, on a second build that returns every source op's result."""
    culprit = worst(check for check, _ in checker.worst)
    call = next(call for check, call in checker.worst if check is culprit)
    source = checker.source_at(call)
    module, taps = source.load_layers()
    results = shipped.built(Source.of(module), recipe)(*call.arrays)

    def inner_tensors(reference: Reference) -> Answers:
        return reference.layers(call.arrays, [tap.key for tap in taps])

    with progress.step("Comparing layers"):
        oracle = Oracle(source, recipe, checker.oracle.kernels, inner_tensors)
        checks = [
            oracle.judge(tap.key, got, tap.origin.layer, tap.origin.op, checker.tolerance)
            for tap, got in zip(taps, results[len(results) - len(taps) :], strict=True)
            if tap.key in oracle.answers
        ]
    if len(checks) < len(taps) or not taps:
        warnings.append(f"{oracle.name} shows only {len(checks)} of {len(taps)} inner tensors; the rest are unchecked")
    return checks
