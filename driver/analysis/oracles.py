"""What a compiled model is checked against, and how far from it a right answer may lie."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tosakit.analysis.precision import Part, PlainIree, small_parts
from tosakit.building.compile import Recipe
from tosakit.compiler.backend.iree import invocation
from tosakit.compiler.frameworks import Reference
from tosakit.compiler.frameworks.litert.arithmetic import Arithmetic, arithmetic_of
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.models.frontends import tflite_bytes
from tosakit.inputs.models.sources import Source
from tosakit.measuring.differences import Difference, difference
from tosakit.passes.quantization.pairs import rounds_computed_floats
from tosakit.runtime.abi.signature import type_name
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError

Answers: TypeAlias = dict[Any, Array]
Question: TypeAlias = Callable[[Reference], Answers]

_MIXED_SHARE = 0.03  # of the extent: a float beside a rounding boundary may be quantized to either side
_ROUNDING_FACTOR = 8  # by which the errors of two sound float32 programs may differ

Verdict: TypeAlias = Literal["match", "close", "differs"]
VERDICTS: tuple[Verdict, ...] = ("match", "close", "differs")


@dataclass(frozen=True)
class Check:
    """One output or inner tensor, in the call and the `part` where it fared worst. `op` is empty for an output.

    `error` is the largest absolute difference, and `extent` the largest magnitude that the reference gave. Where
    float64 was tried, `float64_error` and `reference_float64_error` are how far each side is from that.
    """

    name: str
    op: str
    type: str
    error: float
    extent: float
    tolerance: float
    verdict: Verdict
    part: str = ""
    float64_error: float | None = None
    reference_float64_error: float | None = None


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (VERDICTS.index(check.verdict), check.error))


class Oracle:
    """One reference's answers to a question. Other kernels, and float64, are asked only if we do not match."""

    def __init__(self, source: Source, recipe: Recipe | None, kernels: str | None, question: Question) -> None:
        """`recipe` is how the other side was compiled, if that is known."""
        self._source, self._question = source, question
        self._others: dict[str, Reference] = {}
        self._opinions: dict[str, Answers] = {}
        choices = source.frontend.exact_kernels
        if kernels is not None and not choices:
            raise UsageError("only a .tflite has a choice of reference kernels")
        if choices:
            self.kernels, self._reference, self.answers = self._first_able([kernels] if kernels else choices)
        else:
            self._reference = source.reference() if source.frontend.reference else self._unless_itself(recipe)
            self.kernels, self.answers = None, question(self._reference)
        self.name = self._reference.name

    def ask(self, question: Question) -> None:
        """Go on to other calls, from the initial state, without loading the model again."""
        self._reference.reset()
        self._question, self._opinions, self.answers = question, {}, question(self._reference)

    def allowance(self, key: Any) -> float:
        """How far from the answer a result may lie, for a check that is made elsewhere."""
        found = difference(self.answers[key], self.answers[key])
        return max(found.tolerance, self._leeway(key, Part(), found))

    def judge(self, key: Any, got: Array, name: str, op: str, tolerance: float | None) -> Check:
        expected = self.answers[key]
        kind = type_name(got.dtype, got.shape)
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            found, kind = (
                difference(got, expected, tolerance),
                f"{kind}, not {type_name(expected.dtype, expected.shape)}",
            )
            return Check(name, op, kind, found.error, found.extent, found.tolerance, "differs")
        parts = [Part()]
        if tolerance is None and expected.dtype.kind == "f" and not op and not self._arithmetic.quantized:
            parts += small_parts(expected, difference(expected, expected))
        return worst(self._judge_part(key, got, part, tolerance, (name, op, kind)) for part in parts)

    def _judge_part(self, key: Any, got: Array, part: Part, share: float | None, title: tuple[str, str, str]) -> Check:
        expected = self.answers[key]
        found = part.difference(got, expected, share)

        def check(verdict: Verdict, allowed: float, *from_float64: float) -> Check:
            return Check(*title, found.error, found.extent, allowed, verdict, str(part), *from_float64)

        if found.agrees:
            return check("match", found.tolerance)
        if share is None and found.error <= (leeway := self._leeway(key, part, found)):
            return check("close", leeway)
        can_widen = expected.dtype.kind == "f" and expected.itemsize < 8 and not self._arithmetic.quantized
        if not can_widen or (exact := self._opinion("in_float64").get(key)) is None or exact.shape != got.shape:
            return check("differs", found.tolerance)

        def gap(array: Array) -> float:
            return part.difference(array.astype(np.float64), exact.astype(np.float64)).error

        ours, theirs = gap(got), gap(expected)
        allowed = max(_ROUNDING_FACTOR * theirs, found.tolerance)
        if share is None and ours <= allowed < math.inf and found.error < math.inf:
            return check("close", allowed + theirs, ours, theirs)
        return check("differs", found.tolerance, ours, theirs)

    def _unless_itself(self, recipe: Recipe | None) -> Reference:
        """TOSA has no framework of its own."""
        if recipe and (recipe.builtin_passes, recipe.options.backend, recipe.options.target) == (
            "none",
            "iree",
            "host",
        ):
            raise UsageError(
                f"TOSA is checked against {PlainIree.name}, so these settings would compare it with itself"
            )
        return PlainIree(self._source, cached=not recipe or recipe.cached)

    def _first_able(self, candidates: Sequence[str]) -> tuple[str | None, Reference, Answers]:
        refusals = []
        for kernels in candidates:
            try:
                reference = self._source.reference(kernels)
                return kernels, reference, self._question(reference)
            except UnsupportedError as error:
                refusals.append(error)
        cause = textwrap.shorten(str(refusals[0]), 300)  # LiteRT repeats itself for each tensor
        raise UnsupportedError(f"the model compiles, but there is nothing to compare it with: {cause}")

    def _leeway(self, key: Any, part: Part, found: Difference) -> float:
        """A model that is integer throughout has none against the reference kernels."""
        arithmetic = self._arithmetic
        if not arithmetic.floating and self.kernels == "reference":
            return 0.0
        expected = self.answers[key]
        others = [self._opinion(kernels) for kernels in self._source.frontend.exact_kernels if kernels != self.kernels]
        others += [self._opinion("nudged")] if arithmetic.quantized and hasattr(self._reference, "nudged") else []
        spreads = [part.difference(other[key], expected).error for other in others if key in other]
        leeway = 2 * max((spread for spread in spreads if spread < math.inf), default=0.0)
        if arithmetic.floating and arithmetic.quantized:
            return max(leeway, {"f": _MIXED_SHARE * found.extent, "b": 0.0}.get(expected.dtype.kind, 1.0))
        return leeway

    @functools.cached_property
    def _arithmetic(self) -> Arithmetic:
        if self.kernels:
            return arithmetic_of(tflite_bytes(self._source.model))
        if getattr(self._reference, "quantizes", False):
            return Arithmetic(floating=True, quantized=True)
        is_mixed = not self._source.frontend.reference and rounds_computed_floats(self._source.load())
        return Arithmetic(floating=True, quantized=is_mixed)

    def _opinion(self, whose: str) -> Answers:
        """The answers of the reference "in_float64" or "nudged", or of some of LiteRT's kernels, if it runs."""
        if whose not in self._opinions:
            try:
                reference = self._others[whose] = self._others.get(whose) or self._open(whose)
                reference.reset()
                with invocation.trials():
                    self._opinions[whose] = self._question(reference)
            except Error:
                self._opinions[whose] = {}
        return self._opinions[whose]

    def _open(self, whose: str) -> Reference:
        """Each comes from the reference's own side, so that it shares no fault with our import."""
        if whose in self._source.frontend.exact_kernels:
            return self._source.reference(whose)
        if not hasattr(self._reference, whose):
            raise UnsupportedError(f"{self.name} has no other form")
        other: Reference = getattr(self._reference, whose)()
        return other
