"""Telling whether a pass changed what a module computes."""

from __future__ import annotations

from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.notes import PREFIX


def structure_of(module: Module) -> int:
    """Equal for two states of a module that differ only in locations, unused ops, or the order and sharing of ops."""
    return _block(module.mlir.body, {})


def _block(block: ir.Block, digests: dict[ir.Value, int]) -> int:
    for position, argument in enumerate(block.arguments):
        digests[argument] = hash((position, str(argument.type)))
    effects: list[int] = []
    for operation in block.operations:
        # Attributes are unique within a context, so their hashes stand for the weights without reading them.
        attributes = tuple(
            (name, hash(operation.attributes[name])) for name in operation.attributes if not name.startswith(PREFIX)
        )
        regions = tuple(_block(inner, digests) for region in operation.regions for inner in region.blocks)
        operands = tuple(digests.get(operand) for operand in operation.operands)
        name = operation.operation.name
        digest = hash((name, attributes, regions, operands, len(effects) * (name == "tosa.variable_read")))
        for position, result in enumerate(operation.results):
            digests[result] = hash((digest, position, hash(result.type)))
        if not operation.results:
            effects.append(digest)
    return hash(tuple(effects))
