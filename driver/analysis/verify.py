"""Checking a compiled model against the framework that it came from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tosakit.analysis import shipped
from tosakit.analysis.oracles import Answers, Check, Oracle, worst
from tosakit.analysis.precision import Array
from tosakit.analysis.shipped import Shipped
from tosakit.analysis.verification import Verification
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.inputs.axes import Dims
from tosakit.inputs.datasets import DataSet
from tosakit.inputs.examples import Arrays, Supplier, seeded_calls, supplier_of
from tosakit.inputs.sources import Source
from tosakit.pipeline.spec import Passes
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import RunError, UnsupportedError, UsageError

_CALLS = 3  # in a row, so that state counts
_ITEMS_AT_ONCE = 16  # of a data set, for a model without state
_MOST_ORACLES = 4  # one for each shape, and each holds the model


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
    recipe = Recipe.of(passes, BuildOptions(target, backend, threads, tune, winograd))
    data = None if dataset is None else DataSet.of(dataset)
    return verify_source(model, recipe, supplier_of(inputs), reference, layers, tolerance, data, executable)


@dataclass(frozen=True)
class _Call:
    arrays: Arrays
    item: str | None = None

    @property
    def shapes(self) -> sizes.Shapes:
        return tuple(array.shape for array in self.arrays)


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
    ours = shipped.opened(executable if is_given else recipe.build(source), signature, recipe.options.threads)
    if is_given:
        _check_same_model(source, ours.sizes[0])
    checker = _Checker(source, None if is_given else recipe, ours, kernels, tolerance)
    with progress.step("Running both"):
        for calls in _rounds(source, ours, supplier, dataset):
            checker.check(calls)
    warnings = list(checker.doubts(varied=not supplier, layers=layers))
    checks = _check_layers(checker, recipe, warnings) if layers else []
    outputs = tuple(check for check, _ in checker.worst)
    item = next((call.item for check, call in checker.worst if check is worst(outputs)), None)
    return Verification(checker.oracle.name, checker.calls, outputs, tuple(checks), tuple(warnings), item, source.name)


def _check_nothing_is_built(recipe: Recipe, layers: bool) -> None:
    if layers:
        raise UsageError("an executable does not show its layers; leave it out, and they are compiled for the check")
    if recipe.builtin_passes != "default" or recipe.options != BuildOptions(threads=recipe.options.threads):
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


def _rounds(source: Source, ours: Shipped, supplier: Supplier | None, dataset: DataSet | None) -> Iterator[list[_Call]]:
    """The calls, in rounds that each start from the initial state."""
    carries = ours.stateful and ours.keeps_state
    if dataset:
        calls = (_Call(each.unpadded, each.name) for each in dataset.samples(ours.sizes, "Running both", last=True))
        if carries:
            yield list(calls)
            return
        for _, alike in itertools.groupby(calls, lambda call: call.shapes):
            yield from iter(lambda: list(itertools.islice(alike, 1 if ours.stateful else _ITEMS_AT_ONCE)), [])  # noqa: B023
    elif supplier:
        call = _Call(supplier(sizes.open_inputs(ours.sizes)))
        yield [call] * (_CALLS if carries else 1)
    else:
        for size in [*ours.sizes, *_padded_size(ours.sizes)]:
            yield list(map(_Call, seeded_calls(source, size, _CALLS if carries or not ours.stateful else 1)))


def _padded_size(choices: Sequence[Signature]) -> list[Signature]:
    """The largest size, less one along each axis that is padded."""
    largest = max(choices, key=sizes.elements)
    shapes = [list(spec.shape) for spec in largest.inputs]
    for position, axis in (place for padding in largest.padding for place in padding.inputs):
        shapes[position][axis] = max(shapes[position][axis] - 1, 1)
    inputs = tuple(replace(spec, shape=tuple(shape)) for spec, shape in zip(largest.inputs, shapes, strict=True))
    return [replace(largest, inputs=inputs)] if largest.padding else []


class _Checker:
    """Keeps each output's worst check, and no more of the calls than that needs."""

    oracle: Oracle

    def __init__(
        self, source: Source, recipe: Recipe | None, ours: Shipped, kernels: str | None, tolerance: float | None
    ) -> None:
        self.source, self.tolerance, self.calls = source, tolerance, 0
        self.worst: list[tuple[Check, _Call]] = []
        self._recipe, self._ours, self._kernels = recipe, ours, kernels
        self._outputs = ours.sizes[0].outputs
        self._oracles: dict[object, Oracle] = {}
        self._firsts: dict[int, Array] = {}
        self._changing: set[int] = set()
        self._finite: set[int] = set()
        self._stop = ""

    def check(self, calls: Sequence[_Call]) -> None:
        results = self._results(calls)
        calls, got = calls[: len(results)], _numbered(results)
        self.oracle = oracle = self._asked(calls, lambda run: _numbered(run(*call.arrays) for call in calls))
        if got.keys() != oracle.answers.keys():
            counts = len(got) // len(calls), len(oracle.answers) // len(calls)
            raise UnsupportedError(f"the compiled model has {counts[0]} outputs, and {oracle.name} gives {counts[1]}")
        for (index, at), output in got.items():
            check = oracle.judge((index, at), output, self._outputs[at].name, "", self.tolerance)
            if at == len(self.worst) or worst([self.worst[at][0], check]) is check:
                self.worst[at : at + 1] = [(check, calls[index])]
            expected = oracle.answers[index, at]
            if not np.array_equal(self._firsts.setdefault(at, expected), expected):
                self._changing.add(at)
            if np.isfinite(expected).any():
                self._finite.add(at)
        self.calls += len(calls)

    def _results(self, calls: Sequence[_Call]) -> list[list[Array]]:
        """Calls that we made up may be more than a language model's cache holds."""
        self._ours.reset()
        results: list[list[Array]] = []
        for call in calls:
            try:
                results.append(list(map(np.array, self._ours(*call.arrays))))
            except RunError as error:
                if not results or call.item or not self._ours.stateful:
                    raise
                self._stop = f"only {len(results)} of {len(calls)} calls in a row were checked, since {error}"
                break
        return results

    def source_at(self, call: _Call) -> Source:
        """A shipped file may have been compiled for other shapes than the model's own."""
        several = len(self._ours.sizes) > 1 or self._ours.sizes[0].padding
        if (self._recipe and not several) or not self.source.frontend.reference:
            return self.source
        return self.source.at(
            {spec.name: shape for spec, shape in zip(self._ours.sizes[0].inputs, call.shapes, strict=True)}
        )

    def _asked(self, calls: Sequence[_Call], question: Callable[[Reference], Answers]) -> Oracle:
        frontend = self.source.frontend
        takes_any = frontend.reference_resizes or not frontend.reference
        if not takes_any and len({call.shapes for call in calls}) > 1:
            raise UsageError("the model's framework loses its state when a shape changes; give items of one size")
        key = None if takes_any else calls[0].shapes
        if oracle := self._oracles.pop(key, None):
            oracle.ask(question)
        self._oracles = dict(list(self._oracles.items())[1 - _MOST_ORACLES :])
        self._oracles[key] = oracle or Oracle(self.source_at(calls[0]), self._recipe, self._kernels, question)
        return self._oracles[key]

    def doubts(self, *, varied: bool, layers: bool) -> Iterator[str]:
        """Why agreement might prove little."""
        constant, undefined = [], []
        for at, first in self._firsts.items():
            is_uniform = first.size > 1 and (first == first.flat[0]).all()
            if at not in self._finite:
                undefined.append(self._outputs[at].name)
            elif at not in self._changing and ((varied and self.calls > 1) or is_uniform):
                constant.append(self._outputs[at].name)
        remedy = "give real data with --input" + ("" if layers else ", or compare inner tensors with --layers")
        if len(constant) == len(self._outputs):
            yield f"every output is constant on these inputs, so agreement proves little; {remedy}"
        elif constant:
            yield f"constant on these inputs, and so hardly checked: {', '.join(map(repr, constant))}"
        if undefined:
            yield f"NaN or infinite throughout on these inputs, so hardly checked: {', '.join(map(repr, undefined))}"
        if self._stop:
            yield self._stop
        if self._ours.stateful and not self._ours.keeps_state:
            yield "under qemu each call starts from the initial state, so what the model carries over is unchecked"


def _check_layers(checker: _Checker, recipe: Recipe, warnings: list[str]) -> list[Check]:
    """The call that fared worst, from the initial state, on a second build that returns every source op's result."""
    culprit = worst(check for check, _ in checker.worst)
    call = next(call for check, call in checker.worst if check is culprit)
    source = checker.source_at(call)
    module, taps = source.load_layers()
    results = shipped.opened(recipe.build(Source.of(module)), None, recipe.options.threads)(*call.arrays)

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


def _numbered(calls: Iterable[Sequence[Array]]) -> Answers:
    return {(call, at): np.array(output) for call, outputs in enumerate(calls) for at, output in enumerate(outputs)}
