"""Rules, and the adapter that runs them on MLIR's greedy driver."""

from __future__ import annotations

import difflib
import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler import rewrite as greedy

from tosakit.compiler.tosa import Op, Origin
from tosakit.compiler.tosa.module import Module
from tosakit.passes.engine.base import Decline, Outcome, Pass, count_ops, definition_of, name_of, options_of
from tosakit.passes.engine.edit import Edit, Editor
from tosakit.runtime.base.errors import PassError

# Rules that go past these will never stop. The second keeps them from filling memory with weights on the way.
_SPARE_REWRITES, _REWRITES_PER_OP = 1000, 8
_SPARE_ELEMENTS, _COPIES_OF_WEIGHTS = 1 << 26, 4


class Rule(Pass):
    """A function from an op to its replacement. As a pass, it is applied until it declines every op."""

    def __init__(self, function: Callable[..., Any], op_names: Sequence[str], once: bool) -> None:
        super().__init__(name_of(function), function.__doc__ or "", options_of(function, "op"))
        self._function = function
        self._op_names = tuple(dict.fromkeys(op_names))
        self._once = once

    def __call__(self, op: Op, **options: Any) -> Any:
        """Use the rule within another."""
        return self._function(op, **self.options | options)

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        return [self._function]

    def _run(self, module: Module, *, explain: bool) -> Outcome:
        return apply_rules(module, [self], explain=explain)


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

    def _run(self, module: Module, *, explain: bool) -> Outcome:
        return apply_rules(module, self._members, explain=explain)


def rule(*op_names: str, once: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Make a pass of a function that is given each op of these names, and returns its replacement or None.

    The replacement is a tensor, a list with one for each result, or `{later_op: replacement}` to
    replace an op further down instead. The function's other parameters are the pass's options.
    A rule is also given the ops that it builds, unless `once` is set.
    """
    if not op_names or not all(isinstance(name, str) for name in op_names):
        raise PassError('@rule needs the names of the ops that it rewrites, as in @rule("tosa.add")')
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


def apply_rules(module: Module, rules: Sequence[Rule], *, explain: bool = False) -> Outcome:
    """Apply `rules` until none matches. Ops whose results go unused are erased, even with no rules."""
    run = _Run(module, explain, several=len(rules) > 1)
    patterns = greedy.RewritePatternSet()
    for position, member in enumerate(rules):
        for op_name in member._op_names:
            _require_op(member, op_name)
            patterns.add(op_name, functools.partial(run.visit, member), benefit=len(rules) - position)
    config = greedy.GreedyRewriteConfig()
    config.use_top_down_traversal = True
    config.max_iterations = -1  # `_Run` has the limits, and can say which rules broke them
    # MLIR's TOSA folders are not all exact, and its merging of constants reaches into loops, which TOSA forbids.
    config.enable_folding = config.enable_constant_cse = False
    config.region_simplification_level = greedy.GreedySimplifyRegionLevel.DISABLED
    greedy.apply_patterns_and_fold_greedily(module.mlir, patterns.freeze(), config)
    if run.failure is not None:
        raise run.failure
    return Outcome(run.hits, run.last_hit(), run.declines(module))


def _require_op(member: Rule, op_name: str) -> None:
    if op_name.startswith("tosa.") and op_name != "tosa.yield" and ir.Context.current.is_registered_operation(op_name):
        return
    from iree.compiler.dialects import tosa as dialect

    names = {getattr(kind, "OPERATION_NAME", "") for kind in vars(dialect).values()} - {"tosa.yield"}
    close = difflib.get_close_matches(f"tosa.{op_name.lower().removeprefix('tosa.')}", names, 1)
    raise PassError(
        f"the rule {member.name} is for {op_name!r}, which is not a TOSA op that can be rewritten"
        + (f"; did you mean {close[0]!r}?" if close else "")
        + f"\n  {definition_of(member._function)}"
    )


class _Run:
    """The state of one application of the greedy driver."""

    def __init__(self, module: Module, explain: bool, *, several: bool) -> None:
        self.hits = 0
        self.failure: BaseException | None = None
        self._module, self._explain, self._several = module, explain, several
        self._editor = Editor()
        self._recent: deque[Rule] = deque(maxlen=32)
        self._reasons: dict[int, dict[Rule, str]] = {}
        self._makers: dict[int, Rule] = {}  # by address, so each new op overwrites the entry of an erased one
        self._elements = 0
        self._most_hits = _SPARE_REWRITES + _REWRITES_PER_OP * count_ops(module).total()
        self._last: tuple[str, ir.Location] | None = None

    def visit(self, member: Rule, view: ir.OpView, rewriter: greedy.PatternRewriter) -> bool:
        """True means "no match" to the driver. No exception may pass through its C++, so one ends all matching."""
        if self.failure is not None:
            return True
        try:
            operation = view.operation
            if member._once and self._makers.get(hash(operation)) is member:
                return True
            edit = self._editor.attempt(member.name, member._function, member.options, operation)
            if isinstance(edit, str):
                if self._explain:
                    self._reasons.setdefault(hash(operation), {})[member] = edit
                return True
            self._count(member, operation, edit)
            for new in edit.created:
                self._makers[hash(new)] = member
                self._reasons.pop(hash(new), None)
            self._commit(edit, rewriter)
            return False
        except BaseException as error:
            self.failure = error
            return True

    def last_hit(self) -> str:
        return f"{self._last[0]} of {Origin.of(self._last[1])}" if self._last else ""

    def declines(self, module: Module) -> list[Decline]:
        """The last reason of each rule for each op that is still there."""
        return [
            Decline(op.name, op.origin, f"{member.name}: {reason}" if self._several else reason)
            for op in (module.walk() if self._reasons else ())
            for member, reason in self._reasons.get(hash(op.mlir), {}).items()
        ]

    @staticmethod
    def _commit(edit: Edit, rewriter: greedy.PatternRewriter) -> None:
        # The driver has not heard of the new ops, and would leave them to its next sweep over the whole module.
        # It does revisit the producers of whatever an erased op read.
        if results := [result for new in reversed(edit.created) for result in new.results]:
            before = ir.InsertionPoint(edit.target)
            rewriter.erase_op(ir.Operation.create("builtin.unrealized_conversion_cast", operands=results, ip=before))
        rewriter.replace_op(edit.target, edit.values)

    def _count(self, member: Rule, operation: ir.Operation, edit: Edit) -> None:
        self.hits += 1
        self._recent.append(member)
        self._last = operation.name, operation.location
        self._elements += sum(Op(new).result.size for new in edit.created if new.name == "tosa.const")
        fills_memory = self._elements > _SPARE_ELEMENTS and self._elements > self._most_elements
        if self.hits <= self._most_hits and not fills_memory:
            return
        culprits = [culprit for culprit, count in Counter(self._recent).items() if count > 1] or [member]
        names = " and ".join(culprit.name for culprit in culprits)
        cause, remedy = (
            (f"the rules {names} undo each other", "let one decline what the other builds, or run them apart")
            if len(culprits) > 1
            else (f"the rule {names} matches what it builds", "let it decline that, or give @rule once=True")
        )
        lines = "".join(f"\n  {definition_of(culprit._function)}" for culprit in culprits)
        raise PassError(f"{cause}: still rewriting {self.last_hit()} after {self.hits} hits; {remedy}{lines}")

    @functools.cached_property
    def _most_elements(self) -> int:
        weights = sum(op.result.size for op in self._module.walk() if op.name == "tosa.const")
        return _SPARE_ELEMENTS + _COPIES_OF_WEIGHTS * weights
