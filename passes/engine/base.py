"""What every kind of pass has in common."""

from __future__ import annotations

import copy
import functools
import inspect
import shlex
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from iree.compiler import ir

from tosakit.compiler.tosa import Op, Origin
from tosakit.compiler.tosa.core.editing import Declined, Pattern, definition_of, name_of
from tosakit.compiler.tosa.core.graph import address_of
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Hit, Rewriter
from tosakit.runtime.base import errors
from tosakit.runtime.base.errors import PassError, UnsupportedError, UsageError


@dataclass(frozen=True)
class Decline:
    """An op that a rule looked at and left alone."""

    op: str
    origin: Origin
    reason: str


def decline(reason: str) -> NoReturn:
    """End the rule and leave the op as it is. `--explain` shows the reason."""
    raise Declined(reason)


@dataclass(frozen=True)
class Outcome:
    """What one run of a pass did. MLIR's own passes count no hits."""

    hits: int | None
    last_hit: Hit | None
    declines: list[Decline]


class Pass(ABC):
    """A step of a pipeline. `rule`, `group` and `module_pass` make one."""

    _counts_hits = True

    def __init__(self, name: str, doc: str, defaults: dict[str, Any]) -> None:
        self.name = name
        self.doc = inspect.cleandoc(doc)
        self.options = dict(defaults)
        self._defaults = defaults

    def with_options(self, **options: Any) -> Self:
        """The same pass with other values for its keyword arguments."""
        if unknown := sorted(options.keys() - self.options.keys()):
            offered = f"its options are {', '.join(self.options)}" if self.options else "it takes none"
            raise UsageError(f"the pass {self.name} has no option {unknown[0]!r}; {offered}")
        changed = copy.copy(self)
        changed.options = self.options | options
        return changed

    @abstractmethod
    def _run(self, rewriter: Rewriter) -> None:
        """Change the rewriter's module in place. After an error it is in no state to be used."""

    @property
    def _changed_options(self) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if value is not self._defaults[key]}

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        """The Python code behind the pass."""
        return []

    def __str__(self) -> str:
        """As it is written in a pipeline."""
        return spell(self.name, self._changed_options)

    def __repr__(self) -> str:
        return f"<pass {self}>"


def spell(name: str, options: dict[str, Any]) -> str:
    values = [str(value).lower() if isinstance(value, bool) else shlex.quote(str(value)) for value in options.values()]
    return f"{name}{{{' '.join(map('{}={}'.format, options, values))}}}" if options else name


def run_pass(step: Pass, module: Module, *, explain: bool = False, stop_after: int | None = None) -> Outcome:
    """Run one pass in place, or only its first `stop_after` rewrites, and check that it leaves valid IR."""
    if missing := [key for key, value in step.options.items() if value is inspect.Parameter.empty]:
        raise UsageError(f"the pass {step.name} needs a value for {missing[0]}; write {step.name}{{{missing[0]}=...}}")
    with Rewriter(module, explain=explain, stop_after=stop_after) as rewriter:
        step._run(rewriter)
    try:
        module.verify()
    except errors.BuildError as error:
        raise PassError(f"the pass {describe(step)} left {error}") from None
    declines = [
        Decline(op.name, op.origin, reason if name == step.name else f"{name}: {reason}")
        for op in (module.walk() if rewriter.reasons else ())
        for name, reason in rewriter.reasons.get(address_of(op.mlir), {}).items()
    ]
    hits = rewriter.hits.total() if step._counts_hits else None
    return Outcome(hits, rewriter.recent[-1] if hits else None, declines)


def pattern_of(
    name: str, function: Callable[..., Any], options: dict[str, Any], op_names: Sequence[str] = (), once: bool = False
) -> Pattern:
    """A pass's function for the driver. What the builder refuses is a decline, and an exception names its line."""

    def guarded(op: Op) -> Any:
        try:
            return function(op, **options)
        except Declined:
            raise
        except UnsupportedError as reason:
            raise Declined(str(reason)) from None
        except (Exception, SystemExit) as error:
            where = line_of(error, file_of(function))
            raise PassError(f"the rule {name} failed on {op}: {summarize(error)}\n  {where}") from error

    guarded.__wrapped__ = function  # type: ignore[attr-defined]
    return Pattern(guarded, op_names, name, once, strict=is_ours(function))


def is_built_in(step: Pass) -> bool:
    return all(map(is_ours, step._functions))


def is_ours(function: Callable[..., Any]) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return (getattr(function, "__module__", None) or "").startswith("tosakit.")


def describe(step: Pass) -> str:
    """The pass's name, and where a user defined it."""
    return step.name if is_built_in(step) else f"{step.name} ({', '.join(map(definition_of, step._functions))})"


def options_of(function: Callable[..., Any], subject: str) -> dict[str, Any]:
    """Every parameter after the first is an option."""
    signature = inspect.signature(function)
    try:
        signature.bind_partial(subject)
    except TypeError:
        raise PassError(f"{name_of(function)} ({definition_of(function)}) must take the {subject} first") from None
    named = [p for p in list(signature.parameters.values())[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {parameter.name: parameter.default for parameter in named}


def line_of(error: BaseException, file: str | None) -> str:
    """The innermost line of `file` that led to `error`, with its text."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
    return f"{frame.filename}:{frame.lineno}: {frame.line or ''}".removesuffix(": ")


def file_of(function: Callable[..., Any]) -> str | None:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)


def summarize(error: BaseException) -> str:
    """For an error in a user's code. The exit that a signal asks for is not one, and goes on its way."""
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
        raise error
    return str(error) if isinstance(error, errors.Error) else "".join(traceback.format_exception_only(error)).strip()


def count_ops(module: Module) -> Counter[str]:
    """How many ops of each name the module holds."""
    counts: Counter[str] = Counter()
    advance = ir.WalkResult.ADVANCE

    def visit(operation: ir.Operation) -> ir.WalkResult:
        counts[operation.name] += 1
        return advance

    module.mlir.operation.walk(visit)
    return counts
