"""A module as layers that have an integer form, and ops that stay float, each with its reason."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tosakit.compiler.tosa.core.traits import (
    ACCESSES,
    CONSTANTS,
    CONTROL,
    CONVOLUTIONS,
    ELEMENTWISE,
    REDUCTIONS,
    TERMINATORS,
    VIEWS,
)
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Module, Op, Tensor
from tosakit.passes.matching import blocks_of
from tosakit.passes.quantization.arithmetic import FromIntegers, find_arithmetic, find_sum
from tosakit.passes.quantization.division import Divide, find_division
from tosakit.passes.quantization.layer import Layer, is_float, is_marked
from tosakit.passes.quantization.norms import Normalize, find_norm
from tosakit.passes.quantization.products import Matmul, find_product
from tosakit.passes.quantization.selections import Move, find_selection
from tosakit.passes.quantization.softmax import Softmax, find_softmax
from tosakit.passes.quantization.tables import find_tables

KEPT = "it was asked for"
TOO_LOSSY = "rounding it would lose too much"
_FASTER = "a CPU runs norms, divisions and attention faster in floats; with integer I/O they are integer"
_CONVERTS = "it converts between floats and whole numbers"
_NORMALIZES = "it takes a root, a logarithm or the inverse of a statistic, which no fixed scale can follow"
UNBOUNDED = "its values are not finite or span too much, as those of a mask do"
NEAR_FLOATS = "it is next to a layer that stays float, so rounding it would gain nothing"
_NEAR_SPREADING = "it is next to a normalization or a mask, so rounding it would gain nothing"
_SPREADING = frozenset({_FASTER, _NORMALIZES, UNBOUNDED, _NEAR_SPREADING})
_CARRIERS = (*ACCESSES, *CONTROL, "tosa.yield")  # they take whichever type their neighbours have
_DIVISIONS = ("tosa.reciprocal", "tosa.rsqrt", "tosa.pow", "tosa.log")


class Network:
    """`layers` are in program order. `floats` has the reason of each float op that is in none of them."""

    def __init__(self, module: Module, is_kept: Callable[[Op], bool] = lambda op: False) -> None:
        self.layers: list[Layer] = []
        self.floats: dict[Op, str] = {}
        for block in blocks_of(module):
            ops = [op for op in block.ops if _computes_on_floats(op)]
            self.floats |= {op: reason for op in ops if (reason := KEPT if is_kept(op) else _obstacle(op))}
            self._find([op for op in ops if op not in self.floats and not is_marked(op)])
        self._index()
        bounded = (x for x in self.layers if isinstance(x, Normalize) or (isinstance(x, Softmax) and not x.logarithm))
        self.normalizing = {layer.ops[-1] for layer in bounded}

    def _find(self, ops: Sequence[Op]) -> None:
        free, layers = dict.fromkeys(ops), []
        fellows: dict[Op, set[Op]] = defaultdict(set)  # the ops of the layers that an op is in

        def take(found: Iterable[Layer | None]) -> None:
            """An inner op that something else reads is left free, to be in that one's layer too."""
            for layer in found:
                if layer and all(op in free for op in layer.ops):
                    layers.append(layer)
                    for op in reversed(layer.ops):
                        fellows[op].update(layer.ops)
                        if op == layer.ops[-1] or all(x in fellows[op] and x not in free for x in op.result.users):
                            del free[op]

        def search(*finders: Callable[[Op], Layer | None]) -> Iterator[Layer | None]:
            return (finder(op) for op in list(free) for finder in finders if op in free)

        take(search(find_softmax, find_norm, find_division))
        for op in [op for op in free if _divides_by_statistic(op)]:
            self.floats[op] = _NORMALIZES
            del free[op]
        take(search(find_product, find_sum))
        take(find_tables(list(free)))
        take(search(find_arithmetic, find_selection))
        self.floats |= {op: _lacks_integer_form(op) for op in free}
        position = {op: index for index, op in enumerate(ops)}
        self.layers += sorted(layers, key=lambda layer: position[layer.ops[-1]])

    def _index(self) -> None:
        self.makers = {layer.output: layer for layer in self.layers}
        self._readers: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            for x in dict.fromkeys(layer.activations):
                self._readers[x].append(layer)

    def readers(self, x: Tensor) -> list[Layer]:
        return self._readers.get(x, [])

    def other_users(self, x: Tensor) -> list[Op]:
        """Those that read `x` as floats, the function's return among them."""
        inside = {op for layer in self.readers(x) for op in layer.ops}
        return [user for user in x.users if user not in inside or user in self.floats]

    def onward(self, x: Tensor) -> list[Layer]:
        """The layers that alone read `x` and each other, up to the first that leaves its grid."""
        chain: list[Layer] = []
        while len(readers := self.readers(x)) == 1 and not self.other_users(x):
            chain += readers
            if not readers[0].keeps_grid or readers[0].averages or not is_float(x := readers[0].output):
                break
        return chain

    def only_leaves(self, x: Tensor) -> bool:
        """Whether no integer layer computes with it."""
        return all(isinstance(y, Move) and y.only_moves and self.only_leaves(y.output) for y in self.readers(x))

    def better_in_floats(self) -> Iterator[tuple[Layer, str]]:
        """On a CPU. Attention is a softmax between two products of computed matrices."""
        for layer in self.layers:
            if isinstance(layer, Divide | Normalize):
                yield layer, _FASTER
            elif isinstance(layer, FromIntegers):
                yield layer, _CONVERTS
            elif isinstance(layer, Softmax) and isinstance(last := [layer, *self.onward(layer.output)][-1], Matmul):
                first: Layer | None = layer
                while first and not first.is_product:
                    x = max(first.activations, key=lambda x: x.size, default=None)
                    first = None if x is None else self.makers.get(x)
                yield from ((each, _FASTER) for each in (first, layer, last)) if isinstance(first, Matmul) else ()

    def without(self, layers: Collection[Layer]) -> Network:
        other = copy.copy(self)
        other.layers = [layer for layer in self.layers if layer not in layers]
        other._index()
        return other

    def leave_float(self, reasons: dict[Layer, str]) -> None:
        self.layers = [layer for layer in self.layers if layer not in reasons]
        self.floats |= {op: reason for layer, reason in reasons.items() for op in layer.ops}
        self._index()

    def spread_floats(self) -> None:
        """Leave float the cheap layers beside float ops, where integers would add rounding and save nothing.

        That takes all of a layer's inputs or all of its readers, but one input is enough after a normalization or mask.
        """

        def reasons_of(ops: Iterable[Op | None]) -> list[str | None]:
            return [reason if op and (reason := self.floats.get(op)) != KEPT else None for op in deciding(ops)]

        def deciding(ops: Iterable[Op | None]) -> Iterator[Op | None]:
            return (op for op in ops if op is None or op.name not in _CARRIERS or op in self.floats)

        count = None
        while count != len(self.layers):
            count, leaving = len(self.layers), {}
            for layer in (*reversed(self.layers), *self.layers):
                if layer.is_product or layer in leaving:
                    continue
                before, after = reasons_of(x.producer for x in layer.activations), reasons_of(layer.output.users)
                sides = [side for side in (before, after) if side and all(side)]
                if not _SPREADING.isdisjoint([*before, *(reason for side in sides for reason in side)]):
                    leaving[layer] = _NEAR_SPREADING
                elif sides:
                    leaving[layer] = NEAR_FLOATS
                self.floats |= dict.fromkeys(layer.ops, leaving[layer]) if layer in leaving else {}
            self.leave_float(leaving)


def is_first_cause(reason: str) -> bool:
    return reason not in (NEAR_FLOATS, _NEAR_SPREADING)


def _computes_on_floats(op: Op) -> bool:
    if op.name in (*CONSTANTS, *TERMINATORS, *_CARRIERS) or not any(
        x.dtype.kind == "f" for x in (*op.operands, *op.results)
    ):
        return False
    return not op.results or not compact.is_constant(op.result)


def _obstacle(op: Op) -> str | None:
    if others := [x for x in (*op.operands, *op.results) if x.dtype.kind == "f" and not is_float(x)]:
        return f"it is {others[0].dtype.name}, and only float32 is quantized"
    return _lacks_integer_form(op) if len(op.results) != 1 else None


def _lacks_integer_form(op: Op) -> str:
    if op.name in CONVOLUTIONS:
        return "its weights are computed"
    if op.name == "tosa.cast":
        return _CONVERTS
    return f"{op.attrs.get('operator_name', op.name)} has no integer form here"


def _divides_by_statistic(op: Op) -> bool:
    def follows_reduction(x: Tensor, steps: int) -> bool:
        maker = x.producer
        if maker is None or maker.name in REDUCTIONS or maker.name == "tosa.avg_pool2d":
            return maker is not None
        is_formula = steps > 0 and maker.name in (*ELEMENTWISE, *VIEWS)
        return is_formula and any(follows_reduction(each, steps - 1) for each in maker.operands if each.size == x.size)

    return op.name in _DIVISIONS and follows_reduction(op.operands[0], 6)
