"""Static quantization: calibrate, give each tensor a grid, and lower the layers."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Module, Op, Pass, Tensor, module_pass
from tosakit.passes.quantization import equalization, interface, pairs, ranges
from tosakit.passes.quantization.grids import INT8, INT16, DType, Grid
from tosakit.passes.quantization.layer import Layer, is_float, value_of
from tosakit.passes.quantization.network import UNBOUNDED, Network
from tosakit.passes.quantization.observing import Runner, observe, roles
from tosakit.passes.quantization.products import Weighted
from tosakit.passes.quantization.selections import Clamp, Join, Move
from tosakit.passes.quantization.softmax import MASKS_FROM, Softmax
from tosakit.passes.quantization.statistics import Statistics
from tosakit.passes.quantization.tables import Table

_UNSEEN = "no item of the calibration data reached it"
_TOO_STEEP = "it is too steep for a table on the range of its input"
_UNEVEN = "it joins values of very different sizes, such as boxes and their scores"
_LARGEST, _MOST_UNEVEN = 1e8, 16


class StaticPlan:
    """How `module` becomes integers of `dtype`. Making the plan runs the calibration, and changes nothing."""

    def __init__(
        self, module: Module, dtype: DType, run: Runner, is_kept: Callable[[Op], bool], *, integer_io: bool
    ) -> None:
        self._dtype = dtype
        self._network = network = Network(module, is_kept)
        self._public = [function for function in module.functions if function.is_public]
        self._arguments = [x for function in self._public for x in function.arguments if is_float(x)]
        results = [y for function in self._public for y in function.results if is_float(y)]
        self._integer_io = {*self._arguments, *results} if integer_io else set()
        network.spread_floats()
        self._earlier = {layer.output: layer.inputs[0] for layer in network.layers if layer.keeps_grid}
        self._seen = self._calibrate(module, run)
        network.leave_float({layer: reason for layer in network.layers if (reason := self._objection(layer))})
        network.spread_floats()
        fixed = {*self._arguments, *results}
        self._gains = equalization.gains_of(network, self._statistics, fixed, dtype)
        self._grids: dict[Tensor, Grid] = {}
        for layer in network.layers:
            self._prepare(layer)
        self._borders = self._port_grids()

    @property
    def floats(self) -> dict[Op, str]:
        return self._network.floats

    @property
    def changes_anything(self) -> bool:
        return bool(self._network.layers or self._borders)

    def as_pass(self) -> Pass:
        @module_pass
        def quantize_layers(module: Module) -> None:
            borders = pairs.Borders(module)
            ends = [(function, [self._borders.get(y) for y in function.results]) for function in self._public]
            pairs.lower(borders, self._network.layers, self._grids, self._dtype)
            for function, grids in ends if self._integer_io else ():
                interface.use_integers(function, list(map(self._borders.get, function.arguments)), grids, borders)
            pairs.cancel_pairs(module)

        return quantize_layers

    def _port_grids(self) -> dict[Tensor, Grid]:
        """All sizes take and return the same integers, since a caller sees only the first size's scales."""
        ports: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        for function in self._public:
            for position, x in enumerate([*function.arguments, *function.results]):
                ports[function.signature.name, position].append(x)
        borders: dict[Tensor, Grid] = {}
        for tensors in ports.values():
            if grids := [self._grid(x) for x in tensors if x in self._integer_io and self._is_bounded(x)]:
                borders = dict.fromkeys(tensors, max(grids, key=lambda grid: grid.scale)) | borders
        return borders

    def _calibrate(self, module: Module, run: Runner) -> dict[Tensor, Statistics]:
        network, wanted = self._network, set(self._integer_io)
        for layer in network.layers:
            is_first = not layer.keeps_grid or layer.inputs[0] not in network.makers
            wanted.update(layer.activations * is_first, [layer.output] * (not layer.keeps_grid))
        role_of, twins = roles(module), defaultdict[Hashable, list[Tensor]](list)
        for x in {self._before_clamps(x)[0] for x in wanted if is_float(x)}:
            twins[role_of[x]].append(x)
        seen: dict[Tensor, Statistics] = {}
        for tensors in twins.values():
            widths = {x.shape[-1] if x.rank else 1 for x in tensors}
            seen |= dict.fromkeys(tensors, Statistics(widths.pop() if len(widths) == 1 else 1))
        for x, array in observe(module, seen, run):
            seen[x].add(array)
        return {x: each for x, each in seen.items() if each.calls}

    @staticmethod
    def _before_clamps(x: Tensor) -> tuple[Tensor, list[tuple[float, float]]]:
        """The tensor whose statistics also give those of `x`, and the bounds on the way."""
        bounds: list[tuple[float, float]] = []
        while (op := x.producer) and op.name in ("tosa.clamp", "tosa.reshape"):
            if op.operands[0].shape[-1:] != x.shape[-1:]:
                break
            bounds[:0] = [(op.attrs["min_val"], op.attrs["max_val"])] if op.name == "tosa.clamp" else []
            x = op.operands[0]
        return x, bounds

    def _statistics(self, x: Tensor) -> Statistics | None:
        source, bounds = self._before_clamps(x)
        seen = self._seen.get(source)
        for low, high in bounds:
            seen = seen and seen.clamped(low, high)
        return seen

    def _range_of(self, x: Tensor) -> Statistics | None:
        """Those of an earlier tensor will do where the grid has stayed the same."""
        while (seen := self._statistics(x)) is None and x in self._earlier:
            x = self._earlier[x]
        return seen

    def _is_bounded(self, x: Tensor) -> bool:
        seen = self._range_of(x)
        return seen is not None and seen.peak < _LARGEST

    def _objection(self, layer: Layer) -> str | None:
        tensors = [x for x in (*layer.activations, layer.output) if is_float(x)]
        known = [seen for x in tensors if (seen := self._range_of(x))]
        if len(known) < len(tensors):
            return _UNSEEN
        if not all(seen.peak < _LARGEST for seen in known) or _has_extreme_constant(layer):
            return UNBOUNDED
        if not layer.is_product and any(map(self._is_masked, tensors)):
            return UNBOUNDED
        if isinstance(layer, Table) and not layer.suits(known[0].rows):
            return _TOO_STEEP
        if layer.ops[0].name == "tosa.concat" and self._may_be_wide(layer.output):
            peaks = [seen.peak for seen in known]
            return _UNEVEN if max(peaks) > _MOST_UNEVEN * min(peaks) else None
        return None

    def _is_masked(self, x: Tensor) -> bool:
        """Whether a softmax reads it, and a mask that came in as an input has put some scores far below the rest."""
        seen = self._range_of(x) if any(isinstance(each, Softmax) for each in self._network.readers(x)) else None
        return seen is not None and seen.low.min() < min(MASKS_FROM / 2, -10 * seen.high.max())

    def _prepare(self, layer: Layer) -> None:
        for x in (*layer.activations, layer.output):
            if is_float(x):
                self._grid(x)
        if isinstance(layer, Weighted):
            seen = self._statistics(layer.inputs[0])
            is_by_channel = seen is not None and (len(seen.low),) == layer.inputs[0].shape[-1:]
            layer.samples = seen.rows if seen and is_by_channel else None

    def _grid(self, x: Tensor) -> Grid:
        if x not in self._grids:
            maker = self._network.makers.get(x)
            self._grids[x] = self._grid(maker.inputs[0]) if maker and maker.keeps_grid else self._choose_grid(x, maker)
        return self._grids[x]

    def _choose_grid(self, x: Tensor, maker: Layer | None) -> Grid:
        seen, later = self._range_of(x), self._network.onward(x)
        assert seen is not None
        reader = later[-1] if later else None
        if isinstance(reader, Join) and x not in self._arguments:
            return self._grid(reader.output)  # so that joining converts nothing
        unclamped = seen
        for layer in later:
            seen = seen.clamped(*layer.bounds) if isinstance(layer, Clamp) else seen
        if not seen.peak:
            origin = maker.ops[0].origin if maker else x.producer.origin if x.producer else "an input"
            warnings.warn(
                f"{origin} gave nothing but zeros on the calibration data, so its range is a guess; "
                "calibrate on inputs like the real ones, scaled as the model expects",
                stacklevel=1,
            )
            return Grid.spanning(-unclamped.peak, unclamped.peak, self._dtype)
        gains = self._gains.get(x)
        if self._dtype == INT16 or (maker and maker.can_widen and self._may_be_wide(x)):
            grid = ranges.whole_range(seen, INT16, gains)
            return Grid.spanning(0, reader.reach(grid.scale * 32767), INT16) if isinstance(reader, Table) else grid
        is_answer = any(user.name == "func.return" for y in self._on_same_grid(x) for user in y.users)
        if is_answer and isinstance(maker, Softmax) and not maker.logarithm:
            return Grid(1 / 256, -128, INT8)
        if is_answer or isinstance(reader, Softmax):  # the largest values are the ones that count
            return ranges.whole_range(seen, INT8, gains)
        return ranges.least_error(seen, gains, reader.function if isinstance(reader, Table) else np.asarray)

    def _on_same_grid(self, x: Tensor) -> list[Tensor]:
        tensors = [x]
        for each in tensors:
            tensors += [layer.output for layer in self._network.readers(each) if layer.keeps_grid]
        return tensors

    def _may_be_wide(self, x: Tensor) -> bool:
        """Whether only softmaxes and float ops read it, so that 16 bits cost nothing."""
        tensors = self._on_same_grid(x)
        readers = [layer for each in tensors for layer in self._network.readers(each)]
        takes_int16 = (isinstance(each, Softmax) or (isinstance(each, Move) and each.only_moves) for each in readers)
        return self._integer_io.isdisjoint(tensors) and all(takes_int16)


def _has_extreme_constant(layer: Layer) -> bool:
    """This finds a mask also where it hid nothing in the calibration data."""
    if isinstance(layer, Softmax) or layer.keeps_grid:
        return False
    constants = [value_of(x) for op in layer.ops for x in op.operands if is_float(x) and compact.is_constant(x)]
    lowest = -_LARGEST if layer.is_product else MASKS_FROM
    return not all(lowest < value.min() and value.max() < _LARGEST for value in constants)
