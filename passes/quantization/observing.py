"""Seeing a module's inner tensors while it runs on a data set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Function
from tosakit.passes import Module, Tensor, tosa
from tosakit.passes.quantization.grids import Array

# Compiles a module and calls it on each item of a data set. It gives the function's symbol and its results.
Runner: TypeAlias = Callable[[Module], Iterable[tuple[str, list[Array]]]]

_MOST_TURNS, _LOG_ELEMENTS = 64, 1 << 18


def exposing(module: Module, tensors: Collection[Tensor]) -> tuple[Module, dict[str, list[Tensor]]]:
    """A copy whose functions are each called by their symbol, and the tensors that each returns after its own."""
    copy, exposed = module.clone(), {}
    for function, twin in zip(module.functions, copy.functions, strict=True):
        if not function.is_public:
            continue
        pairs = [(x, y) for x, y in zip(_own(function), _own(twin), strict=True) if x in tensors]
        exposed[function.symbol] = [x for x, _ in pairs]
        attributes = twin.operation.attributes
        for name in [name for name in attributes if name == "res_attrs" or name.startswith("tosakit.")]:
            del attributes[name]
        _also_return(twin, lambda pairs=pairs: [y for _, y in pairs])  # type: ignore[misc]
    return copy, exposed


def _also_return(function: Function, build: Callable[[], Sequence[Tensor]]) -> None:
    results = function.results
    function.ops[-1].mlir.erase()
    with function.operation.context, ir.Location.unknown(), ir.InsertionPoint(function.mlir):
        function.returns([*results, *build()])


class _Log:
    """The values of a tensor inside a loop or a branch: the last few of a call, and the extremes of all."""

    def __init__(self, module: Module, x: Tensor) -> None:
        turns = min(max(_LOG_ELEMENTS // x.size, 2), _MOST_TURNS)
        self._values = module.variable("values", np.zeros((1, turns, x.size), np.float32))
        self._extremes = module.variable("extremes", np.full((2, x.size), -np.inf, np.float32))
        self._count = module.variable("count", np.zeros((1, 1), np.int32))
        block = x.producer.mlir.block if x.producer else x.mlir.owner
        with module.mlir.context, ir.Location.unknown(), ir.InsertionPoint.at_block_terminator(block):
            count, row = self._count.read(), x.reshape(1, -1)
            turn = count - tosa.intdiv(count, turns) * turns
            self._values.write(tosa.scatter(self._values.read(), turn, row[None]))
            self._extremes.write(tosa.maximum(self._extremes.read(), tosa.concat([row, -row], 0)))
            self._count.write(count + 1)

    def drain(self) -> list[Tensor]:
        kept = [variable.read() for variable in (self._values, self._extremes, self._count)]
        self._count.write(tosa.full((1, 1), 0, np.int32))
        return kept

    @staticmethod
    def arrays(values: Array, extremes: Array, count: Array) -> Array:
        has_lost_some = count.item() > values.shape[1]
        return np.stack([*values[0, : count.item()], extremes[0], -extremes[1]])[: None if has_lost_some else -2]


def observe(module: Module, tensors: Collection[Tensor], run: Runner) -> Iterator[tuple[Tensor, Array]]:
    """A tensor inside a loop comes as a stack of its values."""
    copy, exposed = exposing(module, tensors)
    logged: dict[str, list[Tensor]] = {}
    for function, twin in zip(module.functions, copy.functions, strict=True):
        pairs = [(x, y) for x, y in zip(_inner(function), _inner(twin), strict=True) if x in tensors]
        logged[function.symbol], logs = [x for x, _ in pairs], [_Log(copy, y) for _, y in pairs]
        if logs and function.is_public:
            _also_return(twin, lambda logs=logs: [y for log in logs for y in log.drain()])  # type: ignore[misc]
    for symbol, results in run(copy):
        for x in reversed(logged[symbol]):
            results, log = results[:-3], results[-3:]
            if len(rows := _Log.arrays(*log)):
                yield x, rows.reshape(-1, *x.shape)
        yield from zip(exposed[symbol][::-1], results[::-1], strict=False)


def roles(module: Module) -> dict[Tensor, Hashable]:
    """What each tensor is in the source model. The sizes of one function share their roles, and so do its copies."""
    found: dict[Tensor, Hashable] = {}
    for function in module.functions:
        name, seen = function.signature.name, Counter[Hashable]()
        for x in (*_own(function), *_inner(function)):
            op = x.producer
            kind = (name, op.origin.layer, op.origin.op, op.name) if op else (name,)
            found[x] = kind, seen[kind]
            seen[kind] += 1
    return found


def _own(block: tosa.Block) -> list[Tensor]:
    return [*block.arguments, *(y for op in block.ops for y in op.results)]


def _inner(function: Function) -> list[Tensor]:
    return [x for op in function.walk() for block in op.regions for x in _own(block)]
