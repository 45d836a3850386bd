"""Calling a rule on one op, and checking its answer before the module is changed."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa import Op, Tensor, const
from tosakit.compiler.tosa.core.attributes import to_python
from tosakit.compiler.tosa.core.graph import address_of, borrowed_handles
from tosakit.compiler.tosa.core.traits import CONSTANTS, DEFAULTS
from tosakit.runtime.base.errors import PassError


class Declined(Exception):
    """A rule leaves its op as it is, for this reason."""


class _Mistake(Exception):
    """The rule ran to its end, but its answer cannot be used."""


@dataclass(eq=False)
class Pattern:
    """A function from an op to its replacement, or None, and the ops that it is for.

    With `once`, it is not given the ops that it built. If it is `strict`, an attribute that it has not read stops it.
    """

    function: Callable[[Op], Any]
    op_names: Sequence[str] = ()
    name: str = ""
    once: bool = False
    strict: bool = True

    def __post_init__(self) -> None:
        self.name = self.name or name_of(self.function)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("_").replace("_", "-")


def definition_of(function: Callable[..., Any]) -> str:
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


@dataclass(frozen=True)
class Edit:
    """A rule's answer: `values` stand in for the results of `target`, and `created` are in place already."""

    target: ir.Operation
    values: list[ir.Value]
    created: list[ir.Operation]


class Editor:
    """Rules build in a block of their own, so one that declines halfway leaves nothing behind."""

    def __init__(self) -> None:
        self._draft = ir.Module.create()
        self._block = self._draft.body
        self._at_end = ir.InsertionPoint(self._block)

    def attempt(self, pattern: Pattern, operation: ir.Operation) -> Edit | str:
        """The edit that `pattern` makes of the op, or its reason for making none."""
        try:
            with borrowed_handles() as handles, self._at_end, operation.location:
                if (answer := pattern.function(Op(operation))) is None:
                    return ""
                target, values = _replacement(operation, answer)
                edit = Edit(target, values, [view.operation for view in self._block.operations])
                if pattern.strict and not target.regions:  # a loop has no such attributes, and its rule may erase ops
                    _require_read(edit, [op for op in handles if isinstance(op, Op) and op.name not in CONSTANTS])
            _place(edit, operation)
            return edit
        except Declined as reason:
            return str(reason)
        except _Mistake as mistake:
            where = definition_of(pattern.function)
            raise PassError(f"the rule {pattern.name} failed on {Op(operation)}: {mistake}\n  {where}") from None
        finally:
            for leftover in reversed(list(self._block.operations)):
                leftover.erase()


def _place(edit: Edit, operation: ir.Operation) -> None:
    known = {*operation.operands, *(result for new in edit.created for result in new.results)}
    for value in (*edit.values, *(operand for new in edit.created for operand in new.operands)):
        if value not in known and not _is_available(value, operation):
            raise _Mistake(
                "the replacement uses a tensor of another module, the op's own result or a later one; "
                "build it from what comes before the op"
            )
    for new in edit.created:
        new.move_before(operation)
    for new in edit.created:
        try:
            new.verify()
        except ir.MLIRError as error:
            raise _Mistake(f"it built invalid IR: {error.error_diagnostics[0].message}") from None


def _require_read(edit: Edit, seen: Sequence[Op]) -> None:
    """Decline if the replacement goes around an op whose meaning hangs on an attribute that the rule did not read."""
    read: defaultdict[int, set[str]] = defaultdict(set)
    for op in seen:
        read[address_of(op.mlir)] |= op._read
    kept = {*edit.values, *(operand for new in edit.created for operand in new.operands)}
    bypassed = [(edit.target, read.pop(address_of(edit.target), set()))]
    for operation, keys in bypassed:
        for key, value in _unusual_attributes(operation):
            # Ops of other dialects come from MLIR's own conversions, which are handed the whole op.
            if key not in keys and all(new.name.startswith("tosa.") for new in edit.created):
                raise Declined(f"it does not read the {key} of {operation.name}, which is {value}")
        for operand in operation.operands:
            is_dropped = isinstance(operand, ir.OpResult) and operand not in kept
            if is_dropped and (address := address_of(operand.owner.operation)) in read:
                bypassed.append((operand.owner.operation, read.pop(address)))


def _unusual_attributes(operation: ir.Operation) -> Iterator[tuple[str, Any]]:
    attributes = operation.attributes
    for key, usual in DEFAULTS.items():
        if key in attributes and (value := to_python(attributes[key])) != usual and operation.name != "tosa.rescale":
            yield key, value
    if "acc_type" in attributes:
        accumulator = attributes["acc_type"].value
        if isinstance(accumulator, ir.FloatType) and accumulator != operation.results[0].type.element_type:
            yield "acc_type", accumulator


def _replacement(operation: ir.Operation, answer: Any) -> tuple[ir.Operation, list[ir.Value]]:
    if isinstance(answer, dict):
        if len(answer) != 1 or not isinstance(later := next(iter(answer)), Op):
            raise _Mistake("a dict must hold one entry, {later_op: replacement}")
        if later.mlir != operation and not _dominates(operation, later.mlir):
            raise _Mistake(f"it can replace the op or a later one, but not {later}")
        if not later.results:
            raise _Mistake(f"{later.name} has no result to replace")
        operation, answer = later.mlir, answer[later]
    items = list(answer) if isinstance(answer, list | tuple) else [answer]
    if len(items) != len(operation.results):
        raise _Mistake(f"it returned {len(items)} values for {len(operation.results)} result(s)")
    return operation, [_value(item, result) for item, result in zip(items, operation.results, strict=True)]


def _value(item: Any, result: ir.Value) -> ir.Value:
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biuf":
        item = const(item)
    if not isinstance(item, Tensor):
        remedy = "return its `.result`" if isinstance(item, Op) else "return a tensor, or None to decline"
        raise _Mistake(f"it returned a value of type {type(item).__name__}; {remedy}")
    value = item.mlir
    if value == result:
        raise _Mistake("it returned the op's own result; return None to decline, or a changed op from `tosa.rebuild`")
    if str(value.type) != str(result.type):  # as text, since a stray tensor may be of another context
        wanted = Tensor(result) if isinstance(result.type, ir.ShapedType) else result.type
        raise _Mistake(f"it returned {item} in place of {wanted}; keep the result's shape and type")
    return value


def _is_available(value: ir.Value, operation: ir.Operation) -> bool:
    if isinstance(value.owner, ir.Block):
        return any(around.block == value.owner for around in _enclosing(operation))
    return _dominates(value.owner.operation, operation)


def _dominates(first: ir.Operation, second: ir.Operation) -> bool:
    """Whether `first` comes before `second`, in its block or in one around it."""
    # Asking MLIR renumbers the whole block after each edit, so follow the graph for a few steps first.
    nearby = [second]
    for _ in range(8):
        owners = (operand.owner for op in nearby[:16] for operand in op.operands)
        nearby = [owner.operation for owner in owners if not isinstance(owner, ir.Block)]
        if first in nearby:
            return True
    beside = next((around for around in _enclosing(second) if around.block == first.block), None)
    return beside is not None and first != beside and bool(first.is_before_in_block(beside))


def _enclosing(operation: ir.Operation) -> Iterator[ir.Operation]:
    while operation.name != "func.func":
        yield operation
        operation = operation.parent
