"""The precisions that a search chooses among, and a form of the module in which they can be tried without compiling."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tosakit.passes import Module, Tensor, tosa
from tosakit.passes.quantization.grids import Array
from tosakit.runtime.abi.signature import TensorSpec

FLOAT = "float"
EQUALIZED = "int8-equalized"
DYNAMIC = "int8-dynamic"


@dataclass(frozen=True)
class Knob:
    """Something that is rounded: a layer, some weights, an input or an output. All sizes of a model share it.

    `forms` run from the cheapest to the most precise. `cost` is the work or the bytes that a later form takes more of.
    """

    key: Hashable
    origin: tosa.Origin
    forms: tuple[str, ...]
    cost: float


class Choices:
    """How many forms each knob is raised by. Building a module notes here the knobs that it has."""

    def __init__(self, levels: Mapping[Hashable, int] | None = None) -> None:
        self.levels = dict(levels or {})
        self.asked: dict[Hashable, Knob] = {}
        self.rounded: dict[Hashable, Knob] = {}  # those that round something in the module

    def form(self, knob: Knob) -> str:
        self.asked.setdefault(knob.key, knob)
        return knob.forms[min(self.levels.get(knob.key, 0), len(knob.forms) - 1)]

    def next_form(self, knob: Knob) -> str | None:
        later = knob.forms[self.levels.get(knob.key, 0) + 1 :]
        return later[0] if later else None

    def result(self, knob: Knob, rounded: Tensor, exact: Callable[[], Tensor]) -> Tensor:
        """What the module goes on with."""
        self.rounded.setdefault(knob.key, knob)
        return rounded


class Switchboard(Choices):
    """Has the module compute each knob both ways. The function `setter` says which of them are rounded."""

    def __init__(self, levels: Mapping[Hashable, int], module: Module) -> None:
        super().__init__(levels)
        self._positions: dict[Hashable, int] = {}
        most = sum(1 for _ in module.walk()) + sum(len(each.arguments) for each in module.functions)
        self._switches = module.variable("switches", np.zeros(2 * most, np.int32))
        self.setter = ""

    def result(self, knob: Knob, rounded: Tensor, exact: Callable[[], Tensor]) -> Tensor:
        position = self._positions.setdefault(knob.key, len(self._positions))
        return tosa.select(self._switches.read()[position] > 0, super().result(knob, rounded, exact), exact())

    def add_setter(self, module: Module) -> None:
        with module.function("switch", [TensorSpec("on", self._switches.shape, np.dtype(np.int32))]) as function:
            self._switches.write(function.arguments[0])
            function.returns([function.arguments[0][:1]])
        self.setter = function.symbol

    def setting(self, on: Iterable[Knob]) -> Array:
        """The setter's argument."""
        switches = np.zeros(self._switches.shape, np.int32)
        switches[[self._positions[knob.key] for knob in on]] = 1
        return switches
