"""Calling a rule on one op, and checking its answer before the module is changed."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa import Op, Tensor, const
from tosakit.compiler.tosa.graph import borrowed_handles
from tosakit.passes.engine.base import definition_of, file_of, is_ours, line_of, summarize
from tosakit.runtime.base.errors import PassError, UnsupportedError


class _Declined(Exception):
    pass


class _Mistake(Exception):
    """The rule ran to its end, but its answer cannot be used."""


def decline(reason: str) -> NoReturn:
    """End the rule and leave the op as it is. `--explain` shows the reason."""
    raise _Declined(reason)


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

    def attempt(
        self, name: str, function: Callable[..., Any], options: dict[str, Any], operation: ir.Operation
    ) -> Edit | str:
        """The edit that `function` makes of the op, or its reason for making none."""
        returned = _ReturnLine(function)
        try:
            with borrowed_handles(), self._at_end, operation.location:
                with returned:
                    answer = function(Op(operation), **options)
                if answer is None:
                    return f"returned None at {returned}"
                target, values = _replacement(operation, answer)
            return self._place(operation, target, values)
        except (_Declined, UnsupportedError) as reason:
            return str(reason)
        except _Mistake as mistake:
            raise PassError(f"the rule {name} failed on {Op(operation)}: {mistake}\n  {returned}") from None
        except (Exception, SystemExit) as error:
            where = line_of(error, file_of(function))
            raise PassError(f"the rule {name} failed on {Op(operation)}: {summarize(error)}\n  {where}") from error
        finally:
            for leftover in reversed(list(self._block.operations)):
                leftover.erase()

    def _place(self, operation: ir.Operation, target: ir.Operation, values: list[ir.Value]) -> Edit:
        created = [view.operation for view in self._block.operations]
        known = {*operation.operands, *(result for new in created for result in new.results)}
        for value in (*values, *(operand for new in created for operand in new.operands)):
            if value not in known and not _is_available(value, operation):
                raise _Mistake(
                    "the replacement uses a tensor of another module, the op's own result or a later one; "
                    "build it from what comes before the op"
                )
        for new in created:
            new.move_before(operation)
        for new in created:
            try:
                new.verify()
            except ir.MLIRError as error:
                raise _Mistake(f"it built invalid IR: {error.error_diagnostics[0].message}") from None
        return Edit(target, values, created)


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


class _ReturnLine:
    """Where a user's function returned, which places a wrong answer and explains a decline that gives no reason."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._watches = not is_ours(function) and sys.getprofile() is None
        self._code = getattr(inspect.unwrap(function), "__code__", None) if self._watches else None
        self._frame: FrameType | None = None

    def __enter__(self) -> None:
        if self._watches:
            sys.setprofile(self._watch)

    def __exit__(self, *_: object) -> None:
        if self._watches:
            sys.setprofile(None)

    def _watch(self, frame: FrameType, *_: Any) -> None:
        """A frame remembers its last line, so the function can run unwatched, at full speed."""
        if frame.f_code is self._code:
            self._frame = frame
            sys.setprofile(None)

    def __str__(self) -> str:
        if self._frame is None:
            return definition_of(self._function)
        file, line = self._frame.f_code.co_filename, self._frame.f_lineno
        return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
