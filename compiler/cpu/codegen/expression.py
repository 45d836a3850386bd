"""A group of elementwise ops as one formula, which any kernel can evaluate in registers."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen.elementwise import COSTS, FLOAT32_ONLY, REDUCTIONS, RULES
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame
from tosakit.compiler.cpu.codegen.rescale import Range, Rescale
from tosakit.compiler.cpu.codegen.tables import look_up
from tosakit.compiler.cpu.codegen.value import F16, F32, F64, I16, I32, Index, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.core.traits import ALIASES, PARAMETERS
from tosakit.compiler.tosa.core.types import Array, DType, Shape, element_name
from tosakit.compiler.tosa.ops.control import custom_options
from tosakit.compiler.tosa.ops.real import is_softmax_term, is_square_root

_ELEMENTS = {"i1", "i8", "i16", "i32", "i64", "f16", "f32", "f64"}
# Other ops are widened to float32 before they get here.
_ON_HALVES = ("tosa.cast", "tosa.select", "tosakit.bitcast")
_SHORT_COST = 5
_RANGED_SIZE = 1 << 16  # the most elements of a constant whose range is worth finding


def is_supported(*tensors: Tensor) -> bool:
    return all(element_name(tensor.dtype) in _ELEMENTS and tensor.dtype.kind != "u" for tensor in tensors)


def data_operands(op: Op) -> list[Tensor]:
    operands = op.operands
    return operands[:1] if op.name in ALIASES else operands[: len(operands) - len(PARAMETERS.get(op.name, ()))]


def _rule_name(op: Op) -> str:
    if op.name == "tosa.exp" and op.result.dtype == F32 and is_softmax_term(op.result):
        return "exp_of_negative"
    return "sqrt" if is_square_root(op) else operator_of(op.mlir)


def _attributes(op: Op) -> dict[str, Any]:
    return custom_options(op) if op.name == "tosa.custom" else op.attrs


def is_elementwise(op: Op) -> bool:
    name = _rule_name(op)
    if name not in RULES and name not in PARAMETERS:
        return False
    data, operands = data_operands(op), op.operands
    if name in FLOAT32_ONLY and data[0].dtype == F64:
        return False
    if name not in _ON_HALVES and data[0].dtype == F16:
        return False
    if name == "tosa.rescale" and data[0].dtype.itemsize > 4:
        return False
    return is_supported(op.result, *data) and all(x.constant is not None for x in operands[len(data) :])


@dataclass(eq=False)
class Node:
    """An op, or with no inputs a leaf. `view` is what a leaf reads, or where a rescale finds its channel."""

    name: str
    dtype: DType
    inputs: list[Node] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    view: View | None = None
    range: Range = (None, None)

    def __post_init__(self) -> None:
        if self.range[0] is None and self.dtype.kind == "i":
            self.range = (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)


class Expression:
    """`result` in terms of `ops`, which are in order. `seed` is a value that the kernel itself supplies.

    Every view is broadcast to the shape of the op that reads it, which has as many elements as `shape`.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        result: Tensor,
        shape: Shape,
        seed: Tensor | None = None,
        seed_range: Range = (None, None),
    ) -> None:
        self.shape = shape
        self.seed = Node("seed", (result if seed is None else seed).dtype, range=seed_range)
        self._nodes = {} if seed is None else {seed: self.seed}
        for op in ops:
            self._nodes[op.result] = self._node_for(op)
        self.root = self._operand(result, result.shape)
        self.nodes = in_order(self.root)

    def extend(self, op: Op) -> None:
        """Make the result of one more op the expression's result."""
        self.root = self._nodes[op.result] = self._node_for(op)
        self.nodes = in_order(self.root)

    @classmethod
    def reading(cls, view: View) -> Expression:
        """Just the elements of a view."""
        expression = cls([], view.base, view.shape, seed=view.base)
        expression.root = Node("load", view.dtype, view=view)
        expression.nodes = [expression.root]
        return expression

    @property
    def views(self) -> list[View]:
        return [node.view for node in self.nodes if node.view]

    @property
    def inputs(self) -> set[Tensor]:
        return {view.base for view in self.views if view.base.constant is None}

    @property
    def cost(self) -> int:
        """Roughly, in instructions for each vector."""
        return sum(COSTS.get(node.name, 1) for node in self.nodes if node.inputs)

    @property
    def is_short(self) -> bool:
        """A longer one runs in a loop of its own, after the tiles: a copy for each register costs compile time."""
        return self.cost <= _SHORT_COST

    def fits(self, domain: Sequence[int]) -> bool:
        """Whether a kernel may loop over this shape."""
        return all(view.reshape(domain) for view in self.views)

    def _operand(self, tensor: Tensor, shape: Shape) -> Node:
        if tensor in self._nodes:
            return self._nodes[tensor]
        view = View.of(tensor)
        extremes: Range = None, None
        if (data := view.constant) is not None:
            if not any(data.strides) or data.size == 1:
                number = data.flat[0].item()
                return Node("number", tensor.dtype, attrs={"number": number}, range=(number, number))
            if data.dtype.kind == "i" and data.size <= _RANGED_SIZE:
                extremes = int(data.min()), int(data.max())
        elif not view.broadcast_to(self._spread(shape)).reshape(self.shape):
            view = View.dense(tensor)
        return Node("load", tensor.dtype, view=view.broadcast_to(self._spread(shape)), range=extremes)

    def _spread(self, shape: Shape) -> Shape:
        """Ops on the result of a reduction have one column, and are spread over the whole row."""
        return shape if np.prod(shape) == np.prod(self.shape) else (*shape[:-1], self.shape[-1])

    def _node_for(self, op: Op) -> Node:
        result, data = op.result, data_operands(op)
        inputs = [self._operand(x, x.shape if op.name in (*ALIASES, *REDUCTIONS) else result.shape) for x in data]
        if op.name in ALIASES:
            return inputs[0]
        parameters = zip(PARAMETERS.get(op.name, ()), op.operands[len(data) :], strict=True)
        attrs = _attributes(op) | {
            name: x.numpy() if name == "table" or x.size > 1 else x.numpy().item() for name, x in parameters
        }
        if op.name == "tosa.rescale":
            return self._rescale(op, inputs[0], attrs)
        if op.name == "tosa.clamp" and inputs[0].name == "tosa.rescale" and not inputs[0].attrs["output_unsigned"]:
            return _clamped(inputs[0], op.attrs["min_val"], op.attrs["max_val"])
        name = _rule_name(op)
        return Node(name, result.dtype, inputs, attrs, range=_range_after(name, inputs, attrs, result.dtype))

    def _rescale(self, op: Op, x: Node, attrs: dict[str, Any]) -> Node:
        dtype, unsigned = op.result.dtype, attrs["output_unsigned"]
        limits = np.iinfo(f"u{dtype.itemsize}" if unsigned else dtype)
        input_zp, output_zp, x_range = attrs["input_zp"], attrs["output_zp"], x.range
        if attrs["input_unsigned"]:
            input_zp, x_range = input_zp % (1 << 8 * x.dtype.itemsize), (0, (1 << 8 * x.dtype.itemsize) - 1)
        multiplier, shift = (np.asarray(attrs[name], np.int64).reshape(-1) for name in ("multiplier", "shift"))
        channels = op.result.shape[-1] if multiplier.size > 1 else 1
        if channels != self.shape[-1] or channels == 1:
            x_range = (np.min(x_range[0]), np.max(x_range[1]))
        x_range = (np.asarray(x_range[0], np.int64) - input_zp, np.asarray(x_range[1], np.int64) - input_zp)
        double = attrs["rounding_mode"] == "DOUBLE_ROUND"
        zero_point = output_zp % (limits.max + 1) if unsigned else output_zp
        rescale = Rescale(multiplier, shift, double, zero_point, limits.min, limits.max)
        view = View.whole(Tensor(multiplier)).broadcast_to(self._spread(op.result.shape)) if channels > 1 else None
        attrs |= {"rescale": rescale, "x_range": x_range, "input_zp": input_zp}
        least, most = rescale.range(x_range)
        return Node(op.name, dtype, [x], attrs, view, (None, None) if unsigned else (least.min(), most.max()))


def _clamped(node: Node, low: int, high: int) -> Node:
    """A rescale saturates anyway, so a clamp after it only moves the bounds."""
    rescale = node.attrs["rescale"]
    rescale = replace(rescale, low=min(max(rescale.low, low), high), high=max(min(rescale.high, high), low))
    return replace(node, attrs=node.attrs | {"rescale": rescale}, range=tuple(np.clip(node.range, low, high)))


def _range_after(name: str, inputs: Sequence[Node], attrs: dict[str, Any], dtype: DType) -> Range:
    if dtype.kind != "i" or any(node.dtype.kind != "i" for node in inputs) or attrs.get("input_unsigned"):
        return None, None
    (low, high), (other_low, other_high) = (
        (int(np.min(x.range[0])), int(np.max(x.range[1]))) for x in (inputs[0], inputs[-1])
    )
    if name == "tosa.add":
        low, high = low + other_low, high + other_high
    elif name == "tosa.sub":
        low, high = low - other_high, high - other_low
    elif name == "tosa.mul" and not attrs["shift"]:
        products = [a * b for a in (low, high) for b in (other_low, other_high)]
        low, high = min(products), max(products)
    elif name in ("tosa.maximum", "tosa.minimum"):
        choose = max if name == "tosa.maximum" else min
        low, high = choose(low, other_low), choose(high, other_high)
    elif name != "tosa.cast":
        return None, None
    return (low, high) if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max else (None, None)


def in_order(root: Node, known: Container[Node] = ()) -> list[Node]:
    """What must be computed to have `root`, operands first."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order and node not in known:
            for operand in node.inputs:
                visit(operand)
            order[node] = None

    visit(root)
    return list(order)


class Evaluator:
    """An expression inside one kernel, which loops over `domain` and puts the result in `destination`."""

    def __init__(
        self,
        frame: Frame,
        expression: Expression,
        domain: Shape,
        destination: View | None,
        written: Shape | None = None,
    ) -> None:
        self._frame, self._expression = frame, expression
        self._destination = destination and reshaped(destination, written or domain)
        self._views = {node: reshaped(node.view, domain) for node in expression.nodes if node.view}
        self._views |= {node: frame.placed(view) for node, view in self._views.items() if node.name == "load"}

    def store(self, position: Sequence[Index], lanes: int, known: dict[Node, Value]) -> None:
        assert self._destination
        value = self.evaluate(self._expression.root, position, lanes, known)
        self._frame.store(self._destination, position, value.broadcast(lanes))

    def finish(self, position: Sequence[Index], seed: Value) -> None:
        """Apply the expression to a vector that the kernel has computed, and store it."""
        self.store(position, seed.lanes, {self._expression.seed: seed})

    def prefetch(self, position: Sequence[Index], count: int) -> None:
        """Start fetching what `count` elements from this position will be read from and stored to."""
        loaded = [view for node, view in self._views.items() if node.name == "load" and all(view.strides[-2:])]
        for view in filter(None, [self._destination, *loaded]):
            if view.strides[-1] == 1 and self._frame.is_far(view):
                for offset in range(0, count, CACHE_LINE // view.dtype.itemsize):
                    (self._frame.address(view, position) + offset).prefetch()

    def evaluate(self, node: Node, position: Sequence[Index], lanes: int, known: dict[Node, Value]) -> Value:
        """A scalar where the value is the same in every lane. `known` gains all that is computed."""
        if node not in known:
            operands = [self.evaluate(operand, position, lanes, known) for operand in node.inputs]
            known[node] = self._compute(node, operands, position, lanes)
        return known[node]

    def _compute(self, node: Node, operands: list[Value], position: Sequence[Index], lanes: int) -> Value:
        frame, attrs = self._frame, node.attrs
        if node.name == "number" and node.dtype == F16:
            return frame.code.constant(np.float16(attrs["number"]).view(I16), I16).bitcast(F16)
        if node.name == "number":
            return frame.code.constant(attrs["number"], node.dtype)
        if node.name == "load":
            return frame.load(self._views[node], position, lanes)
        if node.name == "tosa.table":
            return look_up(frame, operands[0], attrs["table"])
        if node.name != "tosa.rescale":
            width = max(operand.lanes for operand in operands)
            return RULES[node.name](*(operand.broadcast(width) for operand in operands), dtype=node.dtype, **attrs)

        def per_channel(array: Array) -> Value:
            if np.all(array == array.flat[0]):
                return frame.code.constant(array.flat[0], array.dtype, lanes)
            return frame.load(frame.placed(replace(self._views[node], base=Tensor(array))), position, lanes)

        x = operands[0].broadcast(lanes).convert(I32, unsigned=attrs["input_unsigned"])
        x = x - attrs["input_zp"] if attrs["input_zp"] else x
        return frame.target.rescale(attrs["rescale"], x, attrs["x_range"], per_channel).convert(node.dtype)


def reshaped(view: View, shape: Sequence[int]) -> View:
    """For a view that is known to fit."""
    result = view.reshape(shape)
    assert result, f"{view} does not fit {shape}"
    return result
