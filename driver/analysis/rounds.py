"""The calls that `verify` makes on both sides, and the worst that it sees in them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.analysis.oracles import Answers, Check, Oracle, worst
from tosakit.analysis.shipped import Shipped
from tosakit.building.compile import Recipe
from tosakit.compiler.frameworks import Reference
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.examples import Arrays, Supplier, seeded_calls
from tosakit.inputs.models.sources import Source
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import RunError, UnsupportedError, UsageError

_CALLS = 3  # in a row, so that state counts
_ITEMS_AT_ONCE = 16  # of a data set, for a model without state
_MOST_ORACLES = 4  # one for each shape, and each holds the model


@dataclass(frozen=True)
class Call:
    arrays: Arrays
    item: str | None = None

    @property
    def shapes(self) -> sizes.Shapes:
        return tuple(array.shape for array in self.arrays)


def rounds(source: Source, ours: Shipped, supplier: Supplier | None, dataset: DataSet | None) -> Iterator[list[Call]]:
    """The calls, in rounds that each start from the initial state."""
    carries = ours.stateful and ours.keeps_state
    if dataset:
        calls = (Call(each.unpadded, each.name) for each in dataset.samples(ours.sizes, "Running both", last=True))
        if carries:
            yield list(calls)
            return
        for _, alike in itertools.groupby(calls, lambda call: call.shapes):
            yield from iter(lambda: list(itertools.islice(alike, 1 if ours.stateful else _ITEMS_AT_ONCE)), [])  # noqa: B023
    elif supplier:
        call = Call(supplier(sizes.open_inputs(ours.sizes)))
        yield [call] * (_CALLS if carries else 1)
    else:
        for size in [*ours.sizes, *_shorter_sizes(ours.sizes)]:
            yield list(map(Call, seeded_calls(source, size, _CALLS if carries or not ours.stateful else 1)))


def _shorter_sizes(choices: Sequence[Signature]) -> list[Signature]:
    """The largest size at its next length, at one a third of the way up, and at its least."""
    largest = max(choices, key=sizes.elements)
    ranges = {axis.name: largest.accepted(axis) for axis in sizes.named_axes(largest)}
    picks = [{name: each[-2:][0] for name, each in ranges.items()}]
    picks += [{name: each[len(each) * thirds // 3] for name, each in ranges.items()} for thirds in (1, 0)]
    found = {(size := sizes.shortened(largest, pick)).inputs: size for pick in picks}
    return [size for inputs, size in found.items() if all(inputs != choice.inputs for choice in choices)]


class Checker:
    """Keeps each output's worst check, and no more of the calls than that needs."""

    oracle: Oracle

    def __init__(
        self, source: Source, recipe: Recipe | None, ours: Shipped, kernels: str | None, tolerance: float | None
    ) -> None:
        self.source, self.tolerance, self.calls = source, tolerance, 0
        self.worst: list[tuple[Check, Call]] = []
        self._recipe, self._ours, self._kernels = recipe, ours, kernels
        self._outputs = ours.sizes[0].outputs
        self._oracles: dict[object, Oracle] = {}
        self._firsts: dict[int, Array] = {}
        self._changing: set[int] = set()
        self._finite: set[int] = set()
        self._stop = ""

    def check(self, calls: Sequence[Call]) -> None:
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
            if not expected.size or np.isfinite(expected).any():
                self._finite.add(at)
        self.calls += len(calls)

    def _results(self, calls: Sequence[Call]) -> list[list[Array]]:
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

    def source_at(self, call: Call) -> Source:
        """A shipped file may have been compiled for other shapes than the model's own."""
        several = len(self._ours.sizes) > 1 or sizes.named_axes(self._ours.sizes[0])
        if (self._recipe and not several) or not self.source.frontend.reference:
            return self.source
        return self.source.at(
            {spec.name: shape for spec, shape in zip(self._ours.sizes[0].inputs, call.shapes, strict=True)}
        )

    def _asked(self, calls: Sequence[Call], question: Callable[[Reference], Answers]) -> Oracle:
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


def _numbered(calls: Iterable[Sequence[Array]]) -> Answers:
    return {(call, at): np.array(output) for call, outputs in enumerate(calls) for at, output in enumerate(outputs)}
