"""Static quantization: calibrate, give each tensor a grid, and lower the layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from tosakit.compiler.cost.arithmetic import multiply_adds
from tosakit.passes import Module, Op, Pass, Tensor, module_pass, tosa
from tosakit.passes.quantization import dynamic, equalization, interface, objections, pairs
from tosakit.passes.quantization.arithmetic import Add, Affine, Mul
from tosakit.passes.quantization.assignment import Assignment
from tosakit.passes.quantization.calibration import Calibration
from tosakit.passes.quantization.choices import DYNAMIC, EQUALIZED, FLOAT, Choices, Knob, Switchboard
from tosakit.passes.quantization.division import Divide
from tosakit.passes.quantization.grids import INT8, INT16, DType, Grid
from tosakit.passes.quantization.layer import Layer, is_float
from tosakit.passes.quantization.network import NEAR_FLOATS, TOO_LOSSY, Network
from tosakit.passes.quantization.norms import Normalize
from tosakit.passes.quantization.observing import roles
from tosakit.passes.quantization.products import Weighted
from tosakit.passes.quantization.softmax import Softmax
from tosakit.passes.quantization.stores import Store, stores_of
from tosakit.passes.quantization.tables import Table
from tosakit.runtime.base.errors import UsageError

_UNEVEN = "it joins values of very different sizes, such as boxes and their scores"
_MOST_UNEVEN = 16
_WORK_OF_AN_ELEMENT = 8  # multiply-adds


class StaticPlan:
    """How `module` becomes integers of `dtype`, but where `choices` say otherwise. Making the plan changes nothing."""

    def __init__(
        self,
        module: Module,
        dtype: DType,
        calibration: Calibration,
        is_kept: Callable[[Op], bool],
        choices: Choices,
        *,
        integer_io: bool,
    ) -> None:
        self._dtype, self._choices, self._integer_io = dtype, choices, integer_io
        self._public = [function for function in module.functions if function.is_public]
        self._arguments = [x for function in self._public for x in function.arguments if is_float(x)]
        self._ends = {*self._arguments, *(y for function in self._public for y in function.results if is_float(y))}
        self._network = network = Network(module, is_kept)
        stores, self._role_of = stores_of(module), roles(module)
        self._stores = [store for store in stores if is_float(store.reads[0])]
        earlier = {layer.output: layer.inputs[0] for layer in network.layers if layer.keeps_grid}
        if not integer_io:
            network.leave_float(dict(network.better_in_floats()))
        network.spread_floats()
        self._seen = calibration.of(module, self._role_of, self._wanted())
        self._seen.earlier = earlier
        self._loose = objections.beyond_calibration(self._arguments, stores, network, self._seen)
        network.leave_float({layer: reason for layer in network.layers if (reason := self._objection(layer))})
        sensitive = self._sensitive() if dtype == INT8 else set()
        self._tables = {layer: table for layer in network.layers if (table := self._hinders_gains(layer))}
        self._knobs = {layer: self._knob(layer, layer in sensitive) for layer in network.layers if not layer.keeps_grid}
        forms = {layer: choices.form(knob) for layer, knob in self._knobs.items()}
        for layer, table in self._tables.items():
            if EQUALIZED in self._knobs[layer].forms and forms[layer] != INT8.name and forms[table] == INT8.name:
                forms[table] = self._knobs[table].forms[1]
        network.leave_float({layer: TOO_LOSSY for layer, form in forms.items() if form in (DYNAMIC, FLOAT)})
        self.rounding_inputs = {layer.ops[0] for layer, form in forms.items() if form == DYNAMIC}
        self._settle_stores()
        self._ports = dict(self._port_knobs()) if integer_io else {}
        widths = {x: INT16 if choices.form(knob) == INT16.name else INT8 for x, knob in self._ports.items()}
        wide = {layer for layer in network.layers if dtype == INT8 and forms.get(layer) == INT16.name}
        self._grids = Assignment(network, self._seen, dtype, wide, widths, self._stores, self._ends)

    @property
    def floats(self) -> dict[Op, str]:
        return self._network.floats

    def as_pass(self) -> Pass:
        is_trial = isinstance(self._choices, Switchboard)  # in which floats pass between the layers
        layers = [layer for layer in self._network.layers if layer in self._knobs or not is_trial]
        placements = list(map(self._grids.alone if is_trial else self._grids.placement, layers))
        stored, ports = {store: self._grids.stored(store) for store in self._stores}, self._port_grids()
        ends = [[list(map(ports.get, side)) for side in (each.arguments, each.results)] for each in self._public]

        def result(layer: Layer, op: Op, y: Tensor) -> Tensor:
            return self._choices.result(self._knobs[layer], y, lambda: tosa.rebuild(op)) if layer in self._knobs else y

        @module_pass
        def quantize_layers(module: Module) -> None:
            borders = pairs.Borders(module)
            pairs.lower(borders, placements, result)
            if is_trial:
                for function, (inputs, outputs) in zip(self._public, ends, strict=True):
                    interface.imitate_integers(function, inputs, outputs, borders, self._choices)
                return
            for store, grid in stored.items():
                store.use_integers(module, grid, borders)
            for function, (inputs, outputs) in zip(self._public, ends, strict=True) if self._integer_io else ():
                interface.use_integers(function, inputs, outputs, borders, self._choices)
            pairs.cancel_pairs(module)

        return quantize_layers

    def _wanted(self) -> Iterator[Tensor]:
        yield from self._ends if self._integer_io else self._arguments
        for layer in self._network.layers:
            if not layer.keeps_grid or layer.inputs[0] not in self._network.makers:
                yield from layer.activations
            if not layer.keeps_grid:
                yield layer.output
        for store in self._stores:
            yield from (*store.reads, *store.sources)

    def _objection(self, layer: Layer) -> str | None:
        network, seen = self._network, self._seen
        if reason := objections.objection(layer, network, seen):
            return reason
        if reason := next((self._loose[x] for x in layer.activations if x in self._loose), None):
            return reason
        if layer.ops[0].name == "tosa.concat" and not self._integer_io and network.only_leaves(layer.output):
            peaks = [known.peak for x in (*layer.activations, layer.output) if (known := seen.range_of(x))]
            return _UNEVEN if max(peaks) > _MOST_UNEVEN * min(peaks) else None
        return None

    def _sensitive(self) -> set[Layer]:
        """The cheap layers that start with 16 bits: those around a norm or a division, and those in a recurrence."""
        network = self._network
        norms = [layer for layer in network.layers if isinstance(layer, Divide | Normalize)]
        found: set[Layer] = {
            each for norm in norms for each in network.readers(norm.output) if isinstance(each, Affine)
        }
        pending: list[Layer] = list(norms)
        while pending:
            found.add(layer := pending.pop())
            makers = (maker for x in layer.activations if (maker := network.makers.get(x)) and maker not in found)
            pending += [maker for maker in makers if not maker.is_product and not isinstance(maker, Softmax | Table)]
        recurring = {op for store in self._stores for op in store.cycle()}
        is_formula = (layer for layer in network.layers if isinstance(layer, Add | Affine | Mul | Table))
        return found | {layer for layer in is_formula if layer.ops[-1] in recurring}

    def _knob(self, layer: Layer, is_sensitive: bool) -> Knob:
        """A CPU is faster on floats than on int16, so only a model that has to stay integer takes that step."""
        widths = ["int16"] if is_sensitive or self._dtype == INT16 else ["int8", "int16"][: 1 + self._integer_io]
        work = sum(map(multiply_adds, layer.ops)) + _WORK_OF_AN_ELEMENT * layer.output.size
        origin = layer.ops[0 if layer.is_product else -1].origin
        if widths[0] == INT8.name and layer in self._tables:
            widths.insert(1, EQUALIZED)
        # From its last form on, the knob of its weights takes over.
        may_round = self._dtype == INT8 and not self._integer_io and isinstance(layer, Weighted)
        last = DYNAMIC if may_round and dynamic.gains_speed(layer.ops[0]) else FLOAT
        return Knob(self._role_of[layer.output], origin, (*widths, last), work)

    def _hinders_gains(self, layer: Layer) -> Layer | None:
        """The table before a layer whose input has a few loud channels. Only with more bits can it even them out."""
        if not isinstance(layer, Weighted):
            return None
        x = layer.inputs[0]
        while (maker := self._network.makers.get(x)) and maker.keeps_grid and maker.passes_gains:
            x = maker.inputs[0]
        hinders = isinstance(maker, Table) and equalization.is_uneven(self._seen.by_channel(layer.inputs[0]))
        return maker if hinders else None

    def _settle_stores(self) -> None:
        """A store holds integers if the layers on both its sides do."""
        count = None
        while count != len(self._stores):
            count = len(self._stores)
            self._network.spread_floats()
            for store in list(self._stores):
                if reason := self._store_objection(store):
                    self._stores.remove(store)
                    self.floats.update(dict.fromkeys(store.accesses, reason))

    def _store_objection(self, store: Store) -> str | None:
        network, sources = self._network, [x for x in store.sources if x.constant is None]
        known = [self._seen.range_of(x) for x in sources]
        constants = [array for array in (store.initial, *(x.constant for x in store.sources)) if array is not None]
        if reason := next((self._loose[x] for x in store.reads if x in self._loose), None):
            return reason
        if not all(known):
            return objections.UNSEEN
        peaks = [*(each.peak for each in known if each), *(abs(array).max(initial=0) for array in constants)]
        if not all(peak < objections.LARGEST for peak in peaks):
            return objections.UNBOUNDED
        neighbours = [*(x.producer for x in sources), *(user for x in store.reads for user in x.users)]
        has_layer = any(x in network.makers for x in sources) or any(map(network.readers, store.reads))
        return (
            NEAR_FLOATS if any(op in self.floats for op in neighbours) or not (has_layer or self._integer_io) else None
        )

    def _port_knobs(self) -> Iterator[tuple[Tensor, Knob]]:
        forms = tuple(dict.fromkeys([self._dtype.name, INT16.name]))
        for function in self._public:
            signature = function.signature
            sides = ("input", function.arguments, signature.inputs), ("output", function.results, signature.outputs)
            for side, tensors, specs in sides:
                for x, spec in zip(tensors, specs, strict=False):
                    if side == "input" and self._loose.get(x) == objections.ONLY_ZEROS:
                        raise UsageError(
                            f"the input {spec.name!r} is zero in all the calibration data, so it has no range; "
                            "calibrate on the values that it has in use, such as the state that earlier calls return"
                        )
                    seen = self._seen.range_of(x) if is_float(x) and x not in self._loose else None
                    if seen and seen.peak < objections.LARGEST:
                        yield x, Knob((signature.name, side, spec.name), tosa.Origin(spec.name, side, 0), forms, x.size)

    def _port_grids(self) -> dict[Tensor, interface.Port]:
        """All sizes take and return the same integers, since a caller sees only the first size's scales."""
        alike: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        for function in self._public:
            for position, x in enumerate([*function.arguments, *function.results]):
                alike[function.signature.name, position].append(x)
        ports: dict[Tensor, interface.Port] = {}
        for tensors in alike.values():
            if known := [x for x in tensors if x in self._ports]:
                grid: Grid = max(map(self._grids.port, known), key=lambda grid: grid.scale)
                ports = dict.fromkeys(tensors, interface.Port(grid, self._ports[known[0]])) | ports
        return ports
