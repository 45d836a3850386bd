"""Checks on how a model's ops and subgraphs refer to each other, made before anything is built."""

from __future__ import annotations

from tosakit.compiler.frontends.tflite.model import Model, Subgraph
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError, UnsupportedError


def check_structure(model: Model) -> None:
    for subgraph in model.subgraphs:
        _check_order(subgraph)
    measures: dict[int, tuple[int, int]] = {}
    for index in range(len(model.subgraphs)):
        ops, depth = _measure(model, index, (), measures)
        if depth > limits.MAX_NESTING:
            raise _too_deep()
        if ops > limits.MAX_OPS:
            raise UnsupportedError(f"it expands to {ops:,} ops, and the limit is {limits.MAX_OPS:,}")


def _check_order(subgraph: Subgraph) -> None:
    """Ops run in the file's order, so reading what a later op writes is how a cycle shows."""
    unwritten = {index for operator in subgraph.operators for index in operator.outputs} - set(subgraph.inputs)
    for operator in subgraph.operators:
        for index in unwritten.intersection(operator.inputs):
            if not subgraph.tensors[index].is_variable:
                raise FileError(
                    f"it is damaged: {operator.name} reads tensor {subgraph.tensors[index].name!r} before it is"
                    " computed, so the graph has a cycle or is out of order"
                )
        unwritten.difference_update(operator.outputs)


def _measure(model: Model, index: int, callers: tuple[int, ...], known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The number of ops in a subgraph with its calls expanded, and how deep those calls nest."""
    if not 0 <= index < len(model.subgraphs):
        raise FileError(f"it is damaged: subgraph {index} is out of range, as there are {len(model.subgraphs)}")
    if index in callers:
        raise FileError(f"it is damaged: subgraph {index} calls itself, so the graph has a cycle")
    if len(callers) > limits.MAX_NESTING:
        raise _too_deep()
    if index not in known:
        operators = model.subgraphs[index].operators
        calls = [_measure(model, callee, (*callers, index), known) for op in operators for callee in op.callees]
        known[index] = len(operators) + sum(ops for ops, _ in calls), max((1 + depth for _, depth in calls), default=0)
    return known[index]


def _too_deep() -> UnsupportedError:
    return UnsupportedError(f"its subgraphs nest deeper than the limit of {limits.MAX_NESTING}")


def reachable(model: Model, roots: list[int]) -> list[int]:
    """These subgraphs and all that they call."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for index in found:  # grows as it goes
        callees = {callee for operator in model.subgraphs[index].operators for callee in operator.callees} - seen
        found += sorted(callees)
        seen |= callees
    return found
