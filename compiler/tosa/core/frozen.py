"""Handles on IR that no longer changes. Each asks MLIR once, where planning would ask the same dozens of times."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from iree.compiler import ir

from tosakit.compiler.tosa.core.graph import Block, Op, Tensor, address_of


def frozen(block: Block) -> Block:
    """Whatever is reached from the result equals the plain handle on it, and is stale after any edit."""
    return _Block(block.mlir, _Handles(block))


class _Handles:
    def __init__(self, block: Block) -> None:
        self._owner = block  # which keeps the module alive
        self._tensors: dict[ir.Value, Tensor] = {}
        self._ops: dict[int, Op] = {}

    def tensor(self, value: ir.Value) -> Tensor:
        if (found := self._tensors.get(value)) is None:
            found = self._tensors[value] = _Tensor(value, self)
        return found

    def op(self, operation: ir.Operation) -> Op:
        address = address_of(operation.operation)
        if (found := self._ops.get(address)) is None:
            found = self._ops[address] = _Op(operation, self, address)
        return found


class _Tensor(Tensor):
    def __init__(self, value: ir.Value, handles: _Handles) -> None:
        super().__init__(value)
        self._handles, self._source, self._hash = handles, value, hash(value)

    @cached_property
    def size(self) -> int:
        return super().size

    @cached_property
    def producer(self) -> Op | None:
        owner = self._source.owner
        return None if isinstance(owner, ir.Block) else self._handles.op(owner)

    @cached_property
    def _users(self) -> list[Op]:
        return list(dict.fromkeys(self._handles.op(use.owner) for use in self._source.uses))

    @property
    def users(self) -> list[Op]:
        return self._users.copy()

    def __hash__(self) -> int:
        return self._hash


class _Op(Op):
    def __init__(self, operation: ir.Operation, handles: _Handles, address: int) -> None:
        super().__init__(operation)
        self._handles, self._address = handles, address

    @cached_property
    def _operands(self) -> list[Tensor]:
        return list(map(self._handles.tensor, self.mlir.operands))

    @cached_property
    def _results(self) -> list[Tensor]:
        return list(map(self._handles.tensor, self.mlir.results))

    @cached_property
    def _attrs(self) -> dict[str, Any]:
        return dict(super().attrs)

    @property
    def operands(self) -> list[Tensor]:
        return self._operands.copy()

    @property
    def results(self) -> list[Tensor]:
        return self._results.copy()

    @property
    def result(self) -> Tensor:
        return self._results[0]

    @property
    def attrs(self) -> dict[str, Any]:
        return self._attrs.copy()

    @property
    def regions(self) -> list[Block]:
        return [_Block(block, self._handles) for region in self.mlir.regions for block in region.blocks]

    def __hash__(self) -> int:
        return self._address


class _Block(Block):
    def __init__(self, block: ir.Block, handles: _Handles) -> None:
        super().__init__(block)
        self._handles = handles

    @property
    def arguments(self) -> list[Tensor]:
        return list(map(self._handles.tensor, self.mlir.arguments))

    @property
    def ops(self) -> list[Op]:
        return list(map(self._handles.op, self.mlir.operations))
