"""The values that a module's tensors take on the calibration data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from tosakit.passes import Module, Tensor
from tosakit.passes.quantization.layer import is_float
from tosakit.passes.quantization.observing import Runner, observe
from tosakit.passes.quantization.statistics import Statistics


class Calibration:
    """Runs once, for the first plan, which rounds the most. Later plans of the same module find their ranges here."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._by_role: dict[Hashable, Statistics] | None = None

    def of(self, module: Module, role_of: Mapping[Tensor, Hashable], wanted: Iterable[Tensor]) -> Seen:
        if self._by_role is None:
            twins = defaultdict[Hashable, list[Tensor]](list)
            for x in {_before_clamps(x)[0] for x in wanted if is_float(x) and x.constant is None}:
                twins[role_of[x]].append(x)
            seen: dict[Tensor, Statistics] = {}
            for tensors in twins.values():
                widths = {x.shape[-1] if x.rank else 1 for x in tensors}
                seen |= dict.fromkeys(tensors, Statistics(widths.pop() if len(widths) == 1 else 1))
            for x, array in observe(module, seen, self._run):
                seen[x].add(array)
            self._by_role = {role_of[x]: each for x, each in seen.items() if each.calls}
        return Seen({x: self._by_role[role] for x, role in role_of.items() if role in self._by_role})


class Seen:
    """`earlier` leads from a tensor to one that holds all its values."""

    def __init__(self, statistics: Mapping[Tensor, Statistics]) -> None:
        self._statistics = statistics
        self.earlier: Mapping[Tensor, Tensor] = {}

    def own(self, x: Tensor) -> Statistics | None:
        source, bounds = _before_clamps(x)
        seen = self._statistics.get(source)
        for low, high in bounds:
            seen = seen and seen.clamped(low, high)
        return seen

    def by_channel(self, x: Tensor) -> Statistics | None:
        seen = self.own(x)
        return seen if seen and (len(seen.low),) == x.shape[-1:] else None

    def range_of(self, x: Tensor) -> Statistics | None:
        while (seen := self.own(x)) is None and x in self.earlier:
            x = self.earlier[x]
        return seen


def _before_clamps(x: Tensor) -> tuple[Tensor, list[tuple[float, float]]]:
    """The tensor whose statistics also give those of `x`, and the bounds on the way."""
    bounds: list[tuple[float, float]] = []
    while (op := x.producer) and op.name in ("tosa.clamp", "tosa.reshape"):
        if op.operands[0].shape[-1:] != x.shape[-1:]:
            break
        bounds[:0] = [(op.attrs["min_val"], op.attrs["max_val"])] if op.name == "tosa.clamp" else []
        x = op.operands[0]
    return x, bounds
