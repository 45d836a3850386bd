"""Removing work that is done twice, or for nothing."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from tosakit.compiler.tosa.core.traits import ACCESSES, CONSTANTS, EFFECTS
from tosakit.passes import Module, Op, Tensor, module_pass, rewrite
from tosakit.passes.matching import blocks_of

_SMALL_CONSTANT = 16


@module_pass
def merge_duplicates(module: Module) -> None:
    """Compute equal ops once, and store equal weights once.

    Unlike MLIR's `cse`, it never makes a loop or a branch read a value from outside, which TOSA forbids.
    """
    for block in blocks_of(module):
        merge_equal(block.ops)


@module_pass
def remove_dead_code(module: Module) -> None:
    """Erase the ops whose results are not used. Every pass written in Python ends by doing this."""


def merge_equal(ops: Iterable[Op]) -> None:
    """`ops` are of one block, in order."""
    first_of: dict[Hashable, Op] = {}
    for op in ops:
        if op.name == "tosa.const_shape" or op.name in (*EFFECTS, *ACCESSES) or not op.name.startswith("tosa."):
            continue
        results = op.mlir.results
        if len(results) != 1 or op.regions:
            continue
        key = (op.name, results[0].type, _attributes(op), *map(_identity, op.operands))
        first = first_of.setdefault(key, op)
        if first is not op and not _is_small_constant(op):
            _replace(op, first)


def _replace(op: Op, first: Op) -> None:
    rewrite(op, lambda _: first.result)


def _is_small_constant(op: Op) -> bool:
    """Shapes, zero points and the like read better beside their users, and cost nothing."""
    return op.name == "tosa.const" and math.prod(op.result.mlir.type.shape) <= _SMALL_CONSTANT


def _identity(x: Tensor) -> Hashable:
    producer = x.producer
    return (x.mlir.type, _attributes(producer)) if producer and producer.name in CONSTANTS else x


def _attributes(op: Op) -> Hashable:
    """MLIR keeps one copy of each attribute, so these compare bit for bit without reading the weights."""
    attributes = op.mlir.attributes
    return tuple((name, attributes[name]) for name in attributes)
