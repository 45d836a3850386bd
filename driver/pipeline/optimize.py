"""Running a pipeline of passes on a module."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from tosakit.compiler.tosa.core.module import Module
from tosakit.passes import Pass
from tosakit.passes.engine.base import Decline, count_ops, describe, is_built_in, run_pass
from tosakit.passes.engine.catalog import Catalog
from tosakit.passes.engine.structure import structure_of
from tosakit.pipeline.spec import Passes, resolve
from tosakit.runtime.base.errors import PassError, UsageError

Plugins: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class PassReport:
    """What one pass did. `hits` is None for MLIR's passes; `op_changes` maps op names to the change in their count."""

    name: str
    hits: int | None
    seconds: float
    op_changes: dict[str, int]
    declines: list[Decline]


def optimize(
    module: Module,
    passes: Passes = "default",
    *,
    plugins: Plugins = (),
    verify_each: bool | Sequence[ArrayLike] = False,
    on_pass: Callable[[PassReport, Module], object] | None = None,
    tolerance: float | None = None,
    dataset: Any = None,
) -> Module:
    """A new module: `module` after `passes`, which is text such as "default,my-rule" or a list of names and rules.

    `plugins` are Python files whose passes may be named. `verify_each` runs the model after each
    pass that changed it, on random inputs, on the arrays given or on a `dataset`. It raises
    `MismatchError` at the first that changes an output by more than `tolerance`, a share of its largest value.
    `on_pass` gets each pass's report, and the module as it then is.
    """
    if not isinstance(module, Module):
        raise UsageError(f"optimize takes a module, not {type(module).__name__}; get one from tosakit.load")
    steps = resolve(passes, catalog_with(plugins))
    result = module.clone()
    checks: dict[str, Any] = {"verify_each": verify_each, "tolerance": tolerance, "dataset": dataset}
    for report in run_steps(result, steps, **checks, explain=lambda _: on_pass is not None):
        if on_pass is not None:
            on_pass(report, result.clone())
    return result


def catalog_with(plugins: Plugins) -> Catalog:
    return Catalog([plugins] if isinstance(plugins, str | os.PathLike) else plugins)


def is_builtin(passes: Passes) -> bool:
    """Whether `passes` is text that names no user's code, so that it and tosakit's version decide the result."""
    return isinstance(passes, str) and all(map(is_built_in, resolve(passes, Catalog())))


def run_steps(
    module: Module,
    steps: Sequence[Pass],
    *,
    verify_each: bool | Sequence[ArrayLike] = False,
    tolerance: float | None = None,
    dataset: Any = None,
    explain: Callable[[Pass], bool],
) -> Iterator[PassReport]:
    """Change `module` in place, with a report after each pass."""
    checker, has_inputs = None, hasattr(verify_each, "__len__")
    if has_inputs or verify_each:
        from tosakit.pipeline.check import NumericsChecker  # the runtime and the back end are slow to import

        checker = NumericsChecker(module, verify_each if has_inputs else None, dataset, tolerance)
    elif tolerance is not None or dataset is not None:
        raise UsageError("a tolerance or a data set is for checking each pass; add verify_each=True")
    undoing = _UndoDetector(module, steps)
    counts = count_ops(module)
    for position, step in enumerate(steps):
        started = time.perf_counter()
        outcome = run_pass(step, module, explain=explain(step))
        seconds = time.perf_counter() - started
        before, counts = counts, count_ops(module)
        yield PassReport(str(step), outcome.hits, seconds, _changes(before, counts), outcome.declines)
        undoing.check(position, str(outcome.last_hit or ""))
        if checker is not None:
            checker.check(module, step, outcome.hits)


def _changes(before: Counter[str], after: Counter[str]) -> dict[str, int]:
    return {name: after[name] - before[name] for name in sorted(before | after) if after[name] != before[name]}


class _UndoDetector:
    """Finds a user's pass that does nothing but take back what the one before it did."""

    def __init__(self, module: Module, steps: Sequence[Pass]) -> None:
        self._module, self._steps = module, steps
        self._states: dict[int, object] = {}
        self.check(-1, "")

    def check(self, position: int, last_hit: str) -> None:
        if not any(self._is_pair(first) for first in (position - 1, position, position + 1)):
            return
        states = self._states
        states[position] = structure_of(self._module)
        if self._is_pair(position - 1) and states[position] == states[position - 2] != states[position - 1]:
            first, second = self._steps[position - 1 : position + 1]
            if first._functions != second._functions:
                raise PassError(
                    f"the passes {describe(first)} and {describe(second)} undo each other"
                    f"{last_hit and f' on {last_hit}'}: after both, the module is as it was before them; drop one"
                )

    def _is_pair(self, first: int) -> bool:
        return 0 <= first < len(self._steps) - 1 and not any(map(is_built_in, self._steps[first : first + 2]))
