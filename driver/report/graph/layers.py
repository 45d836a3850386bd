"""A module as plain data to draw: a node for each source op, with the TOSA ops that it has become."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from tosakit.compiler.cost.arithmetic import multiply_adds
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.cut import from_constants, reads_of
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.traits import ALIASES, CONSTANTS


@dataclass
class Node:
    """`key` finds it again in another state of the module, and `digests` tell whether it has changed there.

    `work` is a rough count of operations for each layer that the node holds, which is one but for a loop.
    """

    key: Hashable
    kind: str
    layer: str
    shape: str = ""
    tag: str = ""
    ops: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)


def nodes_of(module: Module, tag: str = "") -> list[Node]:
    """Of the first function, in order, with its inputs and outputs. Ops with different values of `tag` stay apart."""
    function = module.functions[0]
    signature, body = function.signature.plain, function.ops[:-1]
    nodes = [
        Node(("input", spec.name), "input", spec.name, repr(x))
        for spec, x in zip(signature.inputs, function.arguments, strict=True)
    ]
    homes: dict[Tensor, int] = {x: position for position, x in enumerate(function.arguments)}
    positions: dict[Hashable, int] = {}
    nameless: Counter[str] = Counter()
    fixed = from_constants(body)
    for op in (op for op in body if op not in fixed):
        origin, name, value = op.origin, op.name.removeprefix("tosa."), str(op.tags.get(tag, "")) if tag else ""
        nameless[name] += 1
        key = (origin, value, None if origin.index >= 0 else (name, nameless[name]))
        if (position := positions.setdefault(key, len(nodes))) == len(nodes):
            nodes.append(Node(key, origin.op or name, short_name(origin.layer), tag=value))
        node = nodes[position]
        _add(node, op)
        sources = (homes[x] for x in reads_of(op) if x in homes)
        node.sources = list(dict.fromkeys([*node.sources, *(source for source in sources if source != position)]))
        homes |= dict.fromkeys(op.results, position)
    for spec, y in zip(signature.outputs, function.results, strict=True):
        nodes.append(
            Node(("output", spec.name), "output", spec.name, repr(y), sources=[homes[y]] if y in homes else [])
        )
    return nodes


def _add(node: Node, op: Op) -> None:
    name, results = op.name.removeprefix("tosa."), ", ".join(map(repr, op.results))
    node.shape = results or node.shape
    node.ops.append(name)
    node.lines.append(f"{name} → {results}" if results else name)
    for inner in ops_within(op):
        if inner.name not in CONSTANTS:
            node.work[short_name(inner.origin.layer)] += _work(inner)
            operands = (
                _digest(x.producer) if x.producer and x.constant is not None else repr(x) for x in inner.operands
            )
            node.digests.append(hash((_digest(inner), *operands)))


def _work(op: Op) -> int:
    return 1 if op.name in ALIASES else multiply_adds(op) + sum(y.size for y in op.results)


def _digest(op: Op) -> Hashable:
    """MLIR keeps one copy of each attribute, so weights are compared without being read."""
    attributes = op.mlir.attributes
    return op.name, *(attributes[key] for key in attributes if "." not in key), *(y.type for y in op.mlir.results)
