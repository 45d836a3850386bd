"""Holding a quantized module's results against those of the float one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.building.quantization.calls import Call, compiled, results_for
from tosakit.building.quantization.parts import is_shares, parts_of
from tosakit.compiler.cost.arithmetic import multiply_adds
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.cut import behind
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.core.traits import PRODUCTS
from tosakit.compiler.tosa.core.types import Array
from tosakit.passes.quantization.observing import exposing
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.executable import Executable

_RANKINGS = ("tosakit.non_max_suppression", "tosakit.top_k")
_WORK, _VALUES = 2 * 10**11, 1 << 24  # multiply-adds, and elements of the outputs, in all the calls
_FEWEST_CALLS, _FEWEST_VALUES = 4, 16
_MASKED = 1e30
_OFFSET_SHARE = 1 / 64
_RUINED = 1e6


@dataclass(frozen=True, eq=False)
class Part:
    """Some of an output: its `mask`, or all. `power` is the mean that its noise is held against."""

    name: str
    symbol: str
    position: int
    mask: Array | None
    power: float


class Judge:
    """Noise is a ratio of powers, for each of `parts`. For whole numbers it is the squared share that differ.

    Unless it `counts_offsets`, the mean of a part counts for little, since it says nothing about an input.
    """

    def __init__(self, module: Module, calls: Sequence[Call], *, counts_offsets: bool) -> None:
        functions = {function.symbol: function for function in module.functions}
        self.work = max((sum(map(multiply_adds, functions[x].walk())) for x in {x.symbol for x in calls}), default=0)
        elements = max((sum(y.size for y in function.results) for function in functions.values()), default=0)
        self.values_per_call = elements
        affordable = min(_WORK // max(self.work, 1), _VALUES // max(elements, 1))
        self._is_stateful, self._counts_offsets = bool(module.variables), counts_offsets
        self.calls = self.some(calls, max(affordable, _FEWEST_CALLS))
        found = Trial(module).results(self.calls)
        self._expected = {call: list(map(_unmasked, results)) for call, results in found}
        self.calls = list(self._expected)
        counts = Counter(call.symbol for call in self.calls)
        self.parts = [part for x in counts for part in self._parts(functions[x], counts[x] == max(counts.values()))]
        self.gives_only_shares = all(is_shares(y) for results in self._expected.values() for y in results)

    def some(self, calls: Sequence[Call], count: int) -> list[Call]:
        """Of each function. State needs the first ones."""
        chosen = set[Call]()
        for symbol in (symbols := {call.symbol for call in calls}):
            own, most = [call for call in calls if call.symbol == symbol], math.ceil(count / len(symbols))
            chosen.update(own[:most] if self._is_stateful else own[:: math.ceil(len(own) / most)])
        return [call for call in calls if call in chosen]

    def _parts(self, function: Function, is_usual: bool) -> Iterator[Part]:
        signature, ranked = function.signature, _ranked(function)
        names = [f"the output {spec.name!r}" for spec in signature.outputs] + [
            f"what {y.users[0]} ranks" for y in ranked
        ]
        for position, y in enumerate([*function.results[: len(signature.outputs)], *ranked]):
            if position < len(signature.outputs) and ranked and _follows(y, ranked):
                continue
            values = np.stack(
                [each[position] for call, each in self._expected.items() if call.symbol == function.symbol]
            )
            is_real = y.dtype.kind == "f" or signature.outputs[position].scale is not None
            for mask in [None, *(parts_of(y, values) if is_real else ())]:
                known = values if mask is None else values[:, mask]
                known = known[~np.isnan(known)].astype(np.float64)
                if known.size >= _FEWEST_VALUES or (known.size and is_usual and mask is None):
                    share = 1 if self._counts_offsets else _OFFSET_SHARE
                    power = known.var() + share * known.mean() ** 2 if is_real else math.nan
                    name = names[position] if mask is None else f"a part of {names[position]}"
                    if power:
                        yield Part(name, function.symbol, position, mask, power)

    def noise(self, trial: Trial, calls: Sequence[Call] | None = None) -> Array:
        totals, counts = np.zeros((2, len(self.parts)))
        for call, results in trial.results(self.calls if calls is None else calls):
            for at, part in enumerate(self.parts):
                if part.symbol == call.symbol:
                    expected, got = self._expected[call][part.position], results[part.position]
                    is_known = ~np.isnan(expected) & ~np.isnan(got)  # a size may depend on the data
                    is_known = is_known if part.mask is None else is_known & part.mask
                    errors = got[is_known].astype(np.float64) - expected[is_known]
                    totals[at] += np.count_nonzero(errors) if math.isnan(part.power) else np.square(errors).sum()
                    counts[at] += errors.size
        means, powers = totals / np.maximum(counts, 1), np.array([part.power for part in self.parts])
        return np.asarray(np.fmin(np.where(np.isnan(powers), np.square(means), means / powers), _RUINED))


class Trial:
    """A compiled module that takes and gives real numbers. `prepare` is called whenever its state starts anew."""

    def __init__(self, module: Module) -> None:
        self._signatures = {signature.function: signature for signature in module.signatures}
        ranked = {y for function in module.functions for y in _ranked(function)}
        self.executable = compiled(exposing(module, ranked)[0])
        self.prepare: Callable[[Executable], object] = lambda executable: None

    def results(self, calls: Sequence[Call]) -> Iterator[tuple[Call, list[Array]]]:
        """At their bounds, with NaN beyond a length. A result that is not a number comes as an infinity."""
        self._reset()
        for call, results in results_for(self.executable, calls, self._reset, self._arguments):
            signature = self._signatures[call.symbol]
            count = len(signature.plain.outputs)
            outputs = [_real(y, spec) for y, spec in zip(call.fit.cut(results[:count]), signature.outputs, strict=True)]
            yield call, [*outputs, *map(_unmasked, results[count:])]

    def _reset(self) -> None:
        self.executable.reset()
        self.prepare(self.executable)

    def _arguments(self, call: Call) -> list[Array]:
        pairs = zip(call.arguments(), self._signatures[call.symbol].plain.inputs, strict=True)
        return [spec.quantize(x) if x.dtype.kind == "f" != spec.dtype.kind else x for x, spec in pairs]


def _real(y: Array, spec: TensorSpec) -> Array:
    y = y.view(spec.dtype)
    real = np.full(spec.shape, np.nan, np.result_type(np.float32, y.dtype))
    real[tuple(map(slice, y.shape))] = np.where(np.isnan(y), np.inf, y) if spec.scale is None else spec.dequantize(y)
    return real


def _unmasked(y: Array) -> Array:
    return np.where(np.abs(y) < _MASKED, y, np.nan)


def _ranked(function: Function) -> list[Tensor]:
    """What the last steps of a detector sort. The least change can reorder their results, so these are judged."""
    rankings = [op for op in function.ops if op.name == "tosa.custom" and operator_of(op.mlir) in _RANKINGS]
    if not rankings:
        return []
    inner = behind(x for op in function.ops if op.name in PRODUCTS for x in op.operands)
    last = [op for op in rankings if op not in inner]
    first = [op for op in last if behind(op.operands).isdisjoint(last)]
    operands = {x for op in first for x in op.operands if x.dtype.kind == "f" and x.size > 1 and x.constant is None}
    return [x for x in (*function.arguments, *(y for op in function.ops for y in op.results)) if x in operands]


def _follows(y: Tensor, ranked: Sequence[Tensor]) -> bool:
    return any(user in behind([y]) for x in ranked for user in x.users if user.name == "tosa.custom")
