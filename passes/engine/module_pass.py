"""Passes that see the whole module at once: Python functions, and MLIR's own."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.editing import definition_of, name_of
from tosakit.compiler.tosa.core.graph import borrowed_handles
from tosakit.compiler.tosa.core.module import new_context
from tosakit.compiler.tosa.core.rewriting import Rewriter
from tosakit.compiler.tosa.core.traits import TERMINATORS
from tosakit.passes.engine.base import Pass, file_of, line_of, options_of, pattern_of, summarize
from tosakit.passes.engine.rules import Rule
from tosakit.runtime.base.errors import PassError, UsageError

_running: ContextVar[tuple[str, Rewriter] | None] = ContextVar("running", default=None)


class ModulePass(Pass):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(name_of(function), function.__doc__ or "", options_of(function, "module"))
        self._function = function

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        return [self._function]

    def _run(self, rewriter: Rewriter) -> None:
        module = rewriter.module
        token = _running.set((self.name, rewriter))
        try:
            with borrowed_handles():
                answer: object = self._function(module, **self.options)
        except PassError:
            raise
        except (Exception, SystemExit) as error:
            where = line_of(error, file_of(self._function))
            raise PassError(f"the pass {self.name} failed: {summarize(error)}\n  {where}") from error
        finally:
            _running.reset(token)
        if answer is not None and answer is not module:
            raise PassError(
                f"the pass {self.name} returned a value of type {type(answer).__name__}; change the module with "
                f"`rewrite`, and return nothing\n  {definition_of(self._function)}"
            )


def module_pass(function: Callable[..., None]) -> Pass:
    """Make a pass of a function that is given the module once, and changes it with `rewrite`.

    The function's other parameters are the pass's options. Unused ops are erased when it returns.
    """
    return ModulePass(function)


def rewrite(op: Op, function: Callable[[Op], Any]) -> bool:
    """Within a module pass, apply a rule or a function like one to this op, once. False if it declines."""
    running = _running.get()
    if running is None:
        raise PassError("`rewrite` is for a @module_pass; a rule returns its replacement instead")
    if not isinstance(op, Op) or not callable(function):
        raise UsageError("`rewrite` takes an op, then a rule or a function of that op")
    name, rewriter = running
    if op._module is not rewriter.module.mlir:
        raise UsageError(f"{op} is not of the module that the pass was given; find the op in that one")
    if op.name in TERMINATORS:
        raise UsageError(f"{op.name} cannot be replaced; rewrite the producers of its operands")
    body, options = (function._function, function.options) if isinstance(function, Rule) else (function, {})
    token = _running.set(None)
    try:
        return rewriter.rewrite(op, pattern_of(name, body, options))
    finally:
        _running.reset(token)


class MlirPass(Pass):
    """A pass of MLIR or IREE, in MLIR's own notation."""

    _counts_hits = False

    def __init__(self, text: str) -> None:
        """Raises ValueError, with MLIR's message, if there is no such pass."""
        super().__init__(text, "", {})
        context = new_context()
        self._pipeline = f"builtin.module({text})"
        try:
            manager = PassManager.parse(self._pipeline, context)
            # Only running it tells that a pass is for functions. With an empty module, nothing else can go wrong.
            manager.run(ir.Module.create(ir.Location.unknown(context)).operation)
        except (ValueError, ir.MLIRError):
            self._pipeline = f"builtin.module(func.func({text}))"
            PassManager.parse(self._pipeline, context)

    def _run(self, rewriter: Rewriter) -> None:
        try:
            PassManager.parse(self._pipeline).run(rewriter.module.mlir.operation)
        except ir.MLIRError as error:
            cause = error.error_diagnostics[0].message if error.error_diagnostics else error.message
            raise PassError(f"MLIR's pass {self.name} failed: {cause}") from None
