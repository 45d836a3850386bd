"""What a compiled model is checked against, and how far from it a right answer may lie."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.compiler.frameworks.litert.arithmetic import Arithmetic, arithmetic_of
from tosakit.inputs.frontends import tflite_bytes
from tosakit.inputs.sources import Source
from tosakit.runtime.abi.signature import type_name
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.differences import Difference, difference
from tosakit.runtime.executable import results_of

Array: TypeAlias = NDArray[Any]
Question: TypeAlias = Callable[[Reference], dict[Any, Array]]

_MIXED_SHARE = 0.03  # of the extent: LiteRT quantizes activations on the fly where we compute in float

Verdict: TypeAlias = Literal["match", "close", "differs"]
VERDICTS: tuple[Verdict, ...] = ("match", "close", "differs")


@dataclass(frozen=True)
class Check:
    """One output or inner tensor, in the call where it fared worst. `op` is empty for an output.

    `error` is the largest absolute difference, and `extent` the largest magnitude that the reference gave.
    """

    name: str
    op: str
    type: str
    error: float
    extent: float
    tolerance: float
    verdict: Verdict


class Oracle:
    """One reference's answers to a question. LiteRT's other kernels are asked only if we do not match."""

    def __init__(self, source: Source, recipe: Recipe, kernels: str | None, question: Question) -> None:
        self._source, self._question = source, question
        choices = source.frontend.exact_kernels
        if kernels is not None and not choices:
            raise UsageError("only a .tflite has a choice of reference kernels")
        if choices:
            self.kernels, reference, self.answers = self._first_able([kernels] if kernels else choices)
        else:
            reference = source.reference() if source.frontend.reference else _PlainIree(source, recipe)
            self.kernels, self.answers = None, question(reference)
        self.name = reference.name

    def judge(self, key: Any, got: Array, name: str, op: str, tolerance: float | None) -> Check:
        expected = self.answers[key]
        found = difference(got, expected, tolerance)
        verdict: Verdict = "match" if found.agrees else "differs"
        allowed = found.tolerance
        if (
            not found.agrees
            and tolerance is None
            and self.kernels
            and found.error <= (leeway := self._leeway(key, found))
        ):
            verdict, allowed = "close", leeway
        kind = type_name(got.dtype, got.shape)
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            kind += f", not {type_name(expected.dtype, expected.shape)}"
        return Check(name, op, kind, found.error, found.extent, allowed, verdict)

    def _first_able(self, candidates: Sequence[str]) -> tuple[str | None, Reference, dict[Any, Array]]:
        refusals = []
        for kernels in candidates:
            try:
                reference = self._source.reference(kernels)
                return kernels, reference, self._question(reference)
            except UnsupportedError as error:
                refusals.append(error)
        cause = textwrap.shorten(str(refusals[0]), 300)  # LiteRT repeats itself for each tensor
        raise UnsupportedError(f"the model compiles, but there is nothing to compare it with: {cause}")

    def _leeway(self, key: Any, found: Difference) -> float:
        """A model that is integer throughout has none against the reference kernels."""
        arithmetic = self._arithmetic
        if not arithmetic.floating and self.kernels == "reference":
            return 0.0
        expected = self.answers[key]
        spreads = [difference(other[key], expected).error for other in self._second_opinions if key in other]
        leeway = 2 * max((spread for spread in spreads if spread < float("inf")), default=0.0)
        if arithmetic.floating and arithmetic.quantized:
            return max(leeway, {"f": _MIXED_SHARE * found.extent, "b": 0.0}.get(expected.dtype.kind, 1.0))
        return leeway

    @functools.cached_property
    def _arithmetic(self) -> Arithmetic:
        return arithmetic_of(tflite_bytes(self._source.model))

    @functools.cached_property
    def _second_opinions(self) -> list[dict[Any, Array]]:
        opinions = []
        for kernels in self._source.frontend.exact_kernels:
            try:
                opinions += [self._question(self._source.reference(kernels))] if kernels != self.kernels else []
            except UnsupportedError:
                continue
        return opinions


class _PlainIree:
    """TOSA has no framework of its own, so it is checked by the route that leaves out our passes and our kernels."""

    name = "IREE's own kernels, with no passes"

    def __init__(self, source: Source, recipe: Recipe) -> None:
        if (recipe.builtin_passes, recipe.options.backend, recipe.options.target) == ("none", "iree", "host"):
            raise UsageError(f"TOSA is checked against {self.name}, so these settings would compare it with itself")
        plain = Recipe(lambda module: module, "none", BuildOptions(backend="iree", threads=1), recipe.cached)
        self._executable = plain.build(source)

    def __call__(self, *arrays: Array) -> list[Array]:
        return results_of(self._executable, arrays)

    def reset(self) -> None:
        self._executable.reset()

    def layers(self, arrays: Sequence[Array], keys: Sequence[str]) -> dict[str, Array]:
        return {}
