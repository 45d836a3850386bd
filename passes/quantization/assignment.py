"""Giving each tensor the grid that it is written on, and each layer the grids that it reads."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tosakit.passes import Tensor
from tosakit.passes.quantization import equalization, ranges
from tosakit.passes.quantization.calibration import Seen
from tosakit.passes.quantization.grids import INT8, INT16, Array, DType, Grid
from tosakit.passes.quantization.layer import Layer, is_float
from tosakit.passes.quantization.network import Network
from tosakit.passes.quantization.pairs import Placement
from tosakit.passes.quantization.products import Weighted
from tosakit.passes.quantization.selections import Clamp, Join, Move
from tosakit.passes.quantization.softmax import Softmax
from tosakit.passes.quantization.statistics import Statistics
from tosakit.passes.quantization.stores import Store
from tosakit.passes.quantization.tables import Table


class Assignment:
    """Layers compute on `dtype`, but those that are `wide` on int16. `ports` and `stores` hold integers too."""

    def __init__(
        self,
        network: Network,
        seen: Seen,
        dtype: DType,
        wide: Collection[Layer],
        ports: Mapping[Tensor, DType],
        stores: Sequence[Store],
        ends: Collection[Tensor],
    ) -> None:
        self._network, self._seen, self._dtype, self._wide, self._ports = network, seen, dtype, wide, ports
        self._read_from = {x: store for store in stores for x in store.reads}
        self._written_to = {self._before_moves(x): store for store in reversed(stores) for x in store.sources}
        fixed = {*ends, *self._read_from, *self._written_to, *(x for store in stores for x in store.sources)}
        self._gains = equalization.gains_of(network.without(wide), seen, fixed, dtype)
        self._written: dict[Tensor, Grid | None] = {}
        self._chosen: dict[tuple[Tensor, DType, bool], Grid] = {}
        self._stored: dict[Store, Grid] = {}

    def placement(self, layer: Layer) -> Placement:
        inputs = {x: self._read(layer, x) for x in layer.activations}
        if isinstance(layer, Weighted):
            seen = self._seen.by_channel(layer.inputs[0])
            layer.samples = seen.rows if seen else None
            if inputs[layer.inputs[0]].dtype == INT8 and all(x in self._network.floats for x in layer.output.users):
                return Placement(layer, inputs, None, INT8)
        target = self._as_written(layer.output) if is_float(layer.output) else None
        return Placement(layer, inputs, target, self._dtype_of(layer))

    def alone(self, layer: Layer) -> Placement:
        """With only the rounding that is the layer's own. One that can widen would do so for a reader that had to."""
        placement = self.placement(layer)
        if placement.target is None or placement.target.dtype == INT16 or not layer.can_widen:
            return placement
        if isinstance(layer, Weighted) and placement.dtype == INT8:
            return placement._replace(target=None)
        return placement._replace(target=self._grid(layer.output, INT16, placement.target.gains))

    def port(self, x: Tensor) -> Grid:
        written = self._as_written(x)
        return written if written and written.dtype == self._ports[x] else self._grid(x, self._ports[x], None)

    def stored(self, store: Store) -> Grid:
        if store not in self._stored:
            tensors = (*store.reads, *store.sources)
            known = [seen for x in tensors if x.constant is None and (seen := self._seen.range_of(x))]
            constants = [array for array in (store.initial, *(x.constant for x in tensors)) if array is not None]
            dtype = INT16 if self._dtype == INT16 or self._is_wanted_wide(store.reads) else INT8
            self._stored[store] = ranges.whole_range(Statistics.spanning(known, constants), dtype)
        return self._stored[store]

    def _dtype_of(self, layer: Layer) -> DType:
        is_wide = self._is_wanted_wide([layer.output]) if layer.keeps_grid else layer in self._wide
        return INT16 if is_wide else self._dtype

    def _read(self, layer: Layer, x: Tensor) -> Grid:
        written, dtype = self._as_written(x), self._dtype_of(layer)
        gains = self._gains.get(x) if dtype == self._dtype else None
        fits = written and written.gains is gains and (written.dtype == dtype or layer.reads_either_width)
        return written if written and (fits or layer.keeps_grid) else self._grid(x, dtype, gains)

    def _as_written(self, x: Tensor) -> Grid | None:
        """None for what comes as floats."""
        if x not in self._written:
            maker = self._network.makers.get(x)
            if x in self._read_from:
                self._written[x] = self.stored(self._read_from[x])
            elif maker is None:
                self._written[x] = self._grid(x, self._ports[x], None) if x in self._ports and not x.producer else None
            else:
                self._written[x] = self._read(maker, maker.inputs[0]) if maker.keeps_grid else self._target(maker)
        return self._written[x]

    def _target(self, maker: Layer) -> Grid:
        x, dtype = maker.output, self._dtype_of(maker)
        gains, is_plain = self._gains.get(x), maker not in self._wide
        if maker.can_widen and self._dtype == INT8:
            can_narrow = is_plain or gains is None or maker.takes_gains
            dtype = INT16 if not can_narrow or self._is_wanted_wide([x]) or self._may_be_wide(x) else INT8
        if (store := self._written_to.get(x)) and self.stored(store).dtype == dtype:
            return self.stored(store)
        return self._grid(x, dtype, gains if dtype == self._dtype or (maker.passes_gains and is_plain) else None)

    def _grid(self, x: Tensor, dtype: DType, gains: Array | None) -> Grid:
        if (key := (x, dtype, gains is None)) not in self._chosen:
            self._chosen[key] = self._choose(x, dtype, gains)
        return self._chosen[key]

    def _choose(self, x: Tensor, dtype: DType, gains: Array | None) -> Grid:
        seen, later, maker = self._seen.range_of(x), self._network.onward(x), self._network.makers.get(x)
        assert seen is not None
        reader = later[-1] if later else None
        joined = self._as_written(reader.output) if isinstance(reader, Join) and x.producer else None
        if joined and joined.dtype == dtype and gains is None:
            return joined  # so that joining converts nothing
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
            return Grid.spanning(-unclamped.peak, unclamped.peak, dtype, gains)
        if dtype == INT16:
            grid = ranges.whole_range(seen, INT16, gains)
            return Grid.spanning(0, reader.reach(grid.scale * 32767), INT16) if isinstance(reader, Table) else grid
        is_answer = any(user.name == "func.return" for y in self._on_same_grid(x) for user in y.users)
        if is_answer and isinstance(maker, Softmax) and not maker.logarithm:
            return Grid(1 / 256, -128, INT8)
        if is_answer or isinstance(reader, Softmax):  # the largest values are the ones that count
            return ranges.whole_range(seen, INT8, gains)
        return ranges.least_error(seen, gains, reader.function if isinstance(reader, Table) else np.asarray)

    def _before_moves(self, x: Tensor) -> Tensor:
        while isinstance(maker := self._network.makers.get(x), Move) and maker.only_moves:
            x = maker.inputs[0]
        return x

    def _on_same_grid(self, x: Tensor) -> list[Tensor]:
        tensors = [x]
        for each in tensors:
            tensors += [layer.output for layer in self._network.readers(each) if layer.keeps_grid]
        return tensors

    def _is_wanted_wide(self, tensors: Sequence[Tensor]) -> bool:
        """By a wide layer or port, which may be on the other side of a store."""
        pending, met = list(tensors), set(tensors)
        while pending:
            for y in self._on_same_grid(pending.pop()):
                if self._ports.get(y) == INT16 or any(layer in self._wide for layer in self._network.readers(y)):
                    return True
                fresh = set(store.reads) - met if (store := self._written_to.get(y)) else set()
                met |= fresh
                pending += fresh
        return False

    def _may_be_wide(self, x: Tensor) -> bool:
        """Whether only softmaxes and float ops read it, so that 16 bits cost nothing."""
        tensors = self._on_same_grid(x)
        readers = [layer for each in tensors for layer in self._network.readers(each)]
        takes_int16 = (isinstance(each, Softmax) or (isinstance(each, Move) and each.only_moves) for each in readers)
        return not any(y in self._ports or y in self._written_to for y in tensors) and all(takes_int16)
