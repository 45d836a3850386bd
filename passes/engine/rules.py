"""Rules and groups of them: the passes that the rewrite driver applies until they decline every op."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.editing import Pattern, definition_of, name_of
from tosakit.compiler.tosa.core.rewriting import Rewriter
from tosakit.compiler.tosa.core.traits import CONSTANTS, TERMINATORS
from tosakit.passes.engine.base import Pass, options_of, pattern_of
from tosakit.runtime.base.errors import PassError

_EVERY_OP = "*"


class Rule(Pass):
    """A function from an op to its replacement. As a pass, it is applied until it declines every op."""

    def __init__(self, function: Callable[..., Any], op_names: Sequence[str], once: bool) -> None:
        super().__init__(name_of(function), function.__doc__ or "", options_of(function, "op"))
        self._function = function
        self._op_names = op_names
        self._once = once

    def __call__(self, op: Op, **options: Any) -> Any:
        """Use the rule within another."""
        return self._function(op, **self.options | options)

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        return [self._function]

    def _pattern(self) -> Pattern:
        op_names = {name for given in self._op_names for name in _ops_meant(given, self)}
        return pattern_of(self.name, self._function, self.options, sorted(op_names), self._once)

    def _run(self, rewriter: Rewriter) -> None:
        rewriter.apply([self._pattern()])


class Group(Pass):
    """Rules that are applied together."""

    def __init__(self, name: str, rules: Sequence[Rule], doc: str) -> None:
        super().__init__(name, doc, {key: value for member in rules for key, value in member.options.items()})
        self._rules = rules

    @property
    def _members(self) -> list[Rule]:
        changed = self._changed_options
        return [r.with_options(**{key: changed[key] for key in r.options if key in changed}) for r in self._rules]

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        return [member._function for member in self._rules]

    def _run(self, rewriter: Rewriter) -> None:
        rewriter.apply([member._pattern() for member in self._members])


def rule(*op_names: str, once: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Make a pass of a function that is given each op of these names, and returns its replacement or None.

    The replacement is a tensor, a list with one for each result, or `{later_op: replacement}` to
    replace an op further down instead. The function's other parameters are the pass's options.
    A rule is also given the ops that it builds, unless `once` is set. The name "*" stands for every op
    but the constants.
    """
    if not op_names or not all(isinstance(name, str) for name in op_names):
        raise PassError('@rule needs the names of the ops that it rewrites, as in @rule("tosa.add"), or "*" for all')
    return lambda function: Rule(function, op_names, once)


def group(name: str, *rules: Pass, doc: str = "") -> Pass:
    """One pass that applies all of `rules` until none has anything left to do. The earlier ones are tried first."""
    if not isinstance(name, str) or not rules:
        raise PassError('a group needs a name and rules, as in group("tidy", first, second)')
    members: list[Rule] = []
    for member in rules:
        if not isinstance(member, Rule | Group):
            raise PassError(f"the group {name} can hold only rules, and {member!r} is not one")
        members += [member] if isinstance(member, Rule) else member._members
    return Group(name, members, doc)


@functools.cache
def _tosa_ops() -> frozenset[str]:
    from iree.compiler.dialects import tosa as dialect  # which is slow to import

    names = (getattr(kind, "OPERATION_NAME", "") for kind in vars(dialect).values())
    return frozenset(name for name in names if name.startswith("tosa.") and name not in TERMINATORS)


def _ops_meant(op_name: str, member: Rule) -> frozenset[str]:
    if op_name == _EVERY_OP:
        return _tosa_ops().difference(CONSTANTS)
    if op_name.startswith("tosa.") and op_name != "tosa.yield" and ir.Context.current.is_registered_operation(op_name):
        return frozenset([op_name])
    close = difflib.get_close_matches(f"tosa.{op_name.lower().removeprefix('tosa.')}", _tosa_ops(), 1)
    raise PassError(
        f"the rule {member.name} is for {op_name!r}, which is not a TOSA op that can be rewritten"
        + (f"; did you mean {close[0]!r}?" if close else "")
        + f"\n  {definition_of(member._function)}"
    )
