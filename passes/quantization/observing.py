"""Seeing a module's inner tensors while it runs on a data set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TypeAlias

from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Function
from tosakit.passes import Module, Tensor
from tosakit.passes.quantization.grids import Array

# Compiles a module and calls it on each item of a data set. It gives the function's symbol and its results.
Runner: TypeAlias = Callable[[Module], Iterable[tuple[str, list[Array]]]]


def exposing(module: Module, tensors: Collection[Tensor]) -> tuple[Module, dict[str, list[Tensor]]]:
    """A copy whose functions are each called by their symbol, and the tensors that each returns after its own."""
    copy, exposed = module.clone(), {}
    for function, twin in zip(module.functions, copy.functions, strict=True):
        if not function.is_public:
            continue
        pairs = [(x, y) for x, y in zip(_tensors(function), _tensors(twin), strict=True) if x in tensors]
        exposed[function.symbol] = [x for x, _ in pairs]
        results, attributes = [*twin.results, *(y for _, y in pairs)], twin.operation.attributes
        for name in [name for name in attributes if name == "res_attrs" or name.startswith("tosakit.")]:
            del attributes[name]
        twin.ops[-1].mlir.erase()
        with copy.mlir.context, ir.Location.unknown(), ir.InsertionPoint(twin.mlir):
            twin.returns(results)
    return copy, exposed


def observe(module: Module, tensors: Collection[Tensor], run: Runner) -> Iterator[tuple[Tensor, Array]]:
    copy, exposed = exposing(module, tensors)
    for symbol, results in run(copy):
        yield from zip(exposed[symbol][::-1], results[::-1], strict=False)


def roles(module: Module) -> dict[Tensor, Hashable]:
    """What each tensor is in the source model. The sizes of one function share their roles."""
    found: dict[Tensor, Hashable] = {}
    for function in module.functions:
        name, seen = function.signature.name, Counter[Hashable]()
        for x in _tensors(function):
            op = x.producer
            kind = (name, op.origin.layer, op.origin.op, op.name) if op else (name,)
            found[x] = kind, seen[kind]
            seen[kind] += 1
    return found


def _tensors(function: Function) -> list[Tensor]:
    return [*function.arguments, *(y for op in function.ops for y in op.results)]
