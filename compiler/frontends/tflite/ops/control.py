"""Ops that call subgraphs: loops, conditionals and composites."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Resource, Value, is_fixed, settled
from tosakit.compiler.lowerings.regions import tentatively
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, FileError, UnsupportedError


class _Closure:
    """Splits values into those that a region takes as arguments and those that it can see at compile time.

    The second kind keeps weights and shapes constant inside the region.
    """

    def __init__(self, values: Sequence[Value], unchanged: Callable[[int], bool]) -> None:
        self._values = list(values)
        self._passed = [i for i, value in enumerate(values) if not (unchanged(i) and _is_static(value))]

    def passed(self, values: Sequence[Value]) -> list[Tensor]:
        return _tensors([values[position] for position in self._passed])

    def complete(self, tensors: Sequence[Tensor]) -> list[Value]:
        passed = dict(zip(self._passed, tensors, strict=True))
        return [passed.get(position, value) for position, value in enumerate(self._values)]


def _is_static(value: Value) -> bool:
    return isinstance(value, Resource) or (isinstance(value, Tensor) and is_fixed(value))


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise UnsupportedError("only real tensors of fixed shape can pass through a loop or a conditional")
    return [value for value in values if isinstance(value, Tensor)]


def _flag(results: Sequence[Tensor]) -> Tensor:
    require([(x.size, x.dtype.kind) for x in results] == [(1, "b")], f"its condition must be one bool, not {results}")
    return results[0]


def _arguments(node: Node, skip: int = 0) -> list[Value]:
    return [settled(value) for value in node.values[skip:] if value is not None]


@lowering("WHILE", "STABLEHLO_WHILE", types="any", note="unrolled if shapes change and the trip count is fixed")
def while_(node: Node) -> list[Value]:
    cond_index, body_index = node.options.cond_subgraph_index, node.options.body_subgraph_index
    values, body = _arguments(node), node.scope.subgraph(body_index)

    def holds(values: Sequence[Value]) -> Tensor:
        return _flag(_tensors(node.scope.call(cond_index, values)))

    require(len(values) == len(body.inputs) == len(body.outputs), f"its body must take and give {len(values)} values")

    closure = _Closure(values, lambda position: body.inputs[position] == body.outputs[position])
    try:
        with tentatively():
            results = tosa.while_loop(
                lambda *carried: holds(closure.complete(carried)),
                lambda *carried: closure.passed(node.scope.call(body_index, closure.complete(carried))),
                closure.passed(values),
            )
        return closure.complete(results)
    except (UnsupportedError, BuildError) as error:
        # With the counter a constant on each turn, shapes that depend on it are known too.
        for _ in range(limits.MAX_UNROLLED_TURNS + 1):
            goes_on = holds(values).constant
            if goes_on is None:
                raise UnsupportedError(str(error)) from None
            if not goes_on.item():
                return values
            values = node.scope.call(body_index, values)
        limit = f"{limits.MAX_UNROLLED_TURNS:,} turns"
        raise UnsupportedError(f"{error}; and unrolled, the loop is over the limit of {limit}") from None


def _choose(node: Node, choices: Sequence[tuple[Tensor, int]], otherwise: int) -> list[Value]:
    """Call the first subgraph whose condition holds."""

    def call(values: Sequence[Value], conditions: Sequence[Tensor], subgraphs: Sequence[int]) -> list[Value]:
        if not conditions:
            return node.scope.call(otherwise, values)
        first, *others = conditions
        if first.constant is not None:
            return (
                node.scope.call(subgraphs[0], values) if first.constant.item() else call(values, others, subgraphs[1:])
            )
        closure, count = _Closure([*values, *others], lambda _: True), len(values)

        def then(*passed: Tensor) -> list[Tensor]:
            return _tensors(node.scope.call(subgraphs[0], closure.complete(passed)[:count]))

        def else_(*passed: Tensor) -> list[Tensor]:
            inner = closure.complete(passed)
            return _tensors(call(inner[:count], _tensors(inner[count:]), subgraphs[1:]))

        return list(tosa.cond_if(first, then, else_, closure.passed([*values, *others])))

    return call(_arguments(node, skip=1), [condition for condition, _ in choices], [index for _, index in choices])


@lowering("IF", types="any")
def if_(node: Node) -> list[Value]:
    return _choose(node, [(_flag([node.input(0)]), node.options.then_subgraph_index)], node.options.else_subgraph_index)


@lowering("STABLEHLO_CASE", types="any")
def case(node: Node) -> list[Value]:
    require(node.options.branch_subgraph_indices, "it has no branch")
    *branches, last = node.options.branch_subgraph_indices  # an index out of range takes the last
    if len(branches) > limits.MAX_NESTING:
        raise UnsupportedError(f"it has {len(branches) + 1} branches, and the limit is {limits.MAX_NESTING}")
    return _choose(
        node, [(_flag([tosa.equal(node.input(0), number)]), index) for number, index in enumerate(branches)], last
    )


@lowering(
    "STABLEHLO_COMPOSITE",
    ignores=["name", "composite_attributes", "composite_attributes_format", "version"],
    types="any",
    note="through its decomposition",
)
def composite(node: Node) -> list[Value]:
    return node.scope.call(node.options.decomposition_subgraph_index, _arguments(node))


@lowering("CALL_ONCE", note="evaluated at compile time, to give the variables their first values")
def call_once(node: Node) -> list[Value]:
    index = node.options.init_subgraph_index
    node.scope.state.initialize(index, lambda: node.scope.call(index, []))
    return []


@lowering("VAR_HANDLE", types="any")
def var_handle(node: Node) -> Resource:
    parts = (node.options.container, node.options.shared_name)
    return Resource("/".join(part.decode(errors="backslashreplace") for part in parts if part))


def _resource(node: Node) -> Resource:
    handle = node.value(0)
    if isinstance(handle, Resource):
        return handle
    if not isinstance(handle, Tensor) or handle.constant is None or handle.size != 1:
        raise FileError("its first input is not the handle of a variable")
    return Resource(f"#{handle.constant.item()}")  # old files number their variables


@lowering("READ_VARIABLE", types="any")
def read_variable(node: Node) -> Tensor:
    return node.scope.state.read(_resource(node))


@lowering("ASSIGN_VARIABLE", types="any")
def assign_variable(node: Node) -> list[Value]:
    node.scope.state.assign(_resource(node), node.input(1))
    return []
