"""The one rewrite driver. Passes, legalization and the CPU back end's preparations all run on it.

MLIR's greedy driver will not do: it visits a loop before its body, and crashes when a rule edits that body.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from iree.compiler import ir
from iree.compiler import rewrite as greedy

from tosakit.compiler.tosa import Block, Op, Origin
from tosakit.compiler.tosa.core import notes
from tosakit.compiler.tosa.core.editing import Edit, Editor, Pattern, definition_of
from tosakit.compiler.tosa.core.graph import address_of
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import ACCESSES, EFFECTS
from tosakit.runtime.base.errors import PassError

__all__ = ["Pattern", "Rewriter", "operator_of", "rewrite_all"]

# An endless run must rewrite what was rewritten, ever deeper. So only rewrites beyond this depth count towards
# the limits, of which the second keeps such a run from filling memory with weights.
_FREE_DEPTH = 8
_SPARE_REWRITES, _REWRITES_PER_OP = 1000, 8
_SPARE_ELEMENTS, _COPIES_OF_WEIGHTS = 1 << 26, 4


def rewrite_all(module: Module, patterns: Sequence[Pattern]) -> Counter[str]:
    """Apply `patterns` in place until none fires, and erase what is left unused. Returns each one's hits."""
    with Rewriter(module) as rewriter:
        rewriter.apply(patterns)
    return rewriter.hits


def operator_of(operation: ir.Operation) -> str:
    """An op's name, or a `tosa.custom`'s operator, as "tosakit.top_k". A pattern may name either."""
    if operation.name != "tosa.custom":
        return str(operation.name)
    return "{domain_name}.{operator_name}".format(**Op(operation).attrs)


@dataclass(frozen=True)
class Hit:
    pattern: Pattern
    op: str
    location: ir.Location

    def __str__(self) -> str:
        return f"{self.op} of {Origin.of(self.location)}"


class _Stop(BaseException):
    """No `except Exception` of a user's pass may catch it."""


class Rewriter:
    """Changes a module within a `with` block, at whose end the unused ops are erased.

    The block ends early after `stop_after` hits, which is how the one rewrite that breaks a model is found.
    """

    def __init__(self, module: Module, *, explain: bool = False, stop_after: int | None = None) -> None:
        self.module = module
        self.hits: Counter[str] = Counter()
        self.recent: deque[Hit] = deque(maxlen=32)
        self.reasons: dict[int, dict[str, str]] = {}  # if `explain`: each pattern's last, by the op's address
        self._explain, self._stop_after = explain, stop_after
        self._replaced: set[int] = set()
        self._lineage: dict[int, tuple[Pattern, int]] = {}  # who built an op, and at what depth
        self._deep_hits = self._deep_elements = 0
        self._scopes = ExitStack()

    def __enter__(self) -> Self:
        self._scopes.enter_context(self.module.mlir.context)
        self._scopes.enter_context(ir.Location.unknown())
        self._editor = Editor()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> bool:
        with self._scopes:
            if kind is None or kind is _Stop:
                self._erase_unused()
        return kind is _Stop

    def rewrite(self, op: Op, pattern: Pattern) -> bool:
        """Try `pattern` on this op, once. A replaced op stays until the end, so the caller's handles remain good."""
        if edit := self._replace(pattern, op.mlir):
            self._replaced.add(address_of(edit.target))
            self._stop_if_due()
        return edit is not None

    def apply(self, patterns: Sequence[Pattern]) -> None:
        """Try the patterns on every op, the earlier ones first, until none fires. A region comes before its op."""
        by_name = defaultdict(list)
        for pattern in patterns:
            for name in pattern.op_names:
                by_name[name].append(pattern)
        self._erase_unused()
        while self._sweep(dict(by_name)):  # a rule may look further than to an op's neighbours
            pass

    def _sweep(self, by_name: dict[str, list[Pattern]]) -> bool:
        wanted, before = {*by_name, "tosa.custom"}, self.hits.total()
        found = [op for function in self.module.functions for op in _within(function.operation, wanted)]
        pending = _by_address(reversed(found))
        while pending:
            key, operation = pending.popitem()
            names = dict.fromkeys((operator_of(operation), operation.name))
            maker = self._lineage[key][0] if key in self._lineage else None
            for pattern in (pattern for name in names for pattern in by_name.get(name, ())):
                if not (pattern.once and pattern is maker) and (edit := self._replace(pattern, operation)):
                    self._follow_up(edit, pending, wanted)
                    self._stop_if_due()
                    break
        return self.hits.total() > before

    def _replace(self, pattern: Pattern, operation: ir.Operation) -> Edit | None:
        edit = self._editor.attempt(pattern, operation)
        if isinstance(edit, str):
            if self._explain:
                reason = edit or f"returned None at {definition_of(pattern.function)}"
                self.reasons.setdefault(address_of(operation), {})[pattern.name] = reason
            return None
        self.hits[pattern.name] += 1
        self.recent.append(Hit(pattern, operation.name, operation.location))
        depth = 1 + max(self._lineage.get(address_of(op), (pattern, 0))[1] for op in (operation, edit.target))
        if depth > _FREE_DEPTH:
            self._require_progress(edit)
        for new in edit.created:
            self._lineage[address_of(new)] = pattern, depth
            self.reasons.pop(address_of(new), None)  # an erased op had this address
        for result, value in zip(edit.target.results, edit.values, strict=True):
            notes.hand_on(result, value)
            result.replace_all_uses_with(value)
        return edit

    def _follow_up(self, edit: Edit, pending: dict[int, ir.Operation], wanted: Container[str]) -> None:
        """Erase what the edit leaves unused, since rules count users, and queue the ops that it may have freed."""
        revisit = _by_address(use.owner.operation for value in edit.values for use in value.uses)
        created = _by_address(inner for new in edit.created for inner in _within(new, wanted))
        suspects = _by_address([*edit.created, edit.target])
        while suspects:
            key, operation = suspects.popitem()
            if operation is not edit.target and not _is_unused(operation):
                revisit[key] = operation
                continue
            suspects |= _by_address(x.owner.operation for x in operation.operands if isinstance(x, ir.OpResult))
            for gone in map(address_of, _within(operation)):
                for queue in (pending, revisit, created, suspects):
                    queue.pop(gone, None)
            operation.erase()
        for key, operation in revisit.items():
            if key not in created and operation.name in wanted:
                pending.setdefault(key, operation)
        pending.update(reversed(created.items()))

    def _stop_if_due(self) -> None:
        if self._stop_after is not None and self.hits.total() >= self._stop_after:
            raise _Stop

    def _erase_unused(self) -> None:
        # MLIR erases only pure ops. Backwards, an op goes before its operands and before the loop around it.
        for op in reversed(list(self.module.walk()) if self._replaced else []):
            if address_of(op.mlir) in self._replaced and not any(result.users for result in op.results):
                op.mlir.erase()
        if self._replaced and self.module.variables:
            used = {Op(op).attrs["name"] for op in _within(self.module.mlir.operation, ACCESSES)}
            for op in Block(self.module.mlir.body).ops:
                if op.name == "tosa.variable" and op.attrs["sym_name"] not in used:
                    op.mlir.erase()
        self._replaced.clear()
        config = greedy.GreedyRewriteConfig()
        # MLIR's TOSA folders are not all exact, and its merging of constants reaches into loops, which TOSA forbids.
        config.enable_folding = config.enable_constant_cse = False
        config.region_simplification_level = greedy.GreedySimplifyRegionLevel.DISABLED
        greedy.apply_patterns_and_fold_greedily(self.module.mlir, greedy.RewritePatternSet().freeze(), config)

    def _require_progress(self, edit: Edit) -> None:
        self._deep_hits += 1
        self._deep_elements += sum(Op(new).result.size for new in edit.created if new.name == "tosa.const")
        if self._deep_hits <= self._limits[0] and self._deep_elements <= self._limits[1]:
            return
        counts = Counter(hit.pattern for hit in self.recent)
        culprits = [pattern for pattern, count in counts.items() if count > 1] or [self.recent[-1].pattern]
        names = " and ".join(culprit.name for culprit in culprits)
        cause, remedy = (
            (f"the rules {names} undo each other", "let one decline what the other builds, or run them apart")
            if len(culprits) > 1
            else (f"the rule {names} matches what it builds", "let it decline that, or give @rule once=True")
        )
        lines = "".join(f"\n  {definition_of(culprit.function)}" for culprit in culprits)
        raise PassError(f"{cause}: still rewriting {self.recent[-1]} after {self.hits.total()} hits; {remedy}{lines}")

    @functools.cached_property
    def _limits(self) -> tuple[int, int]:
        """The most deep rewrites, and the most elements in their constants, by the module's size at the first."""
        ops = list(self.module.walk())
        weights = sum(op.result.size for op in ops if op.name == "tosa.const")
        return _SPARE_REWRITES + _REWRITES_PER_OP * len(ops), _SPARE_ELEMENTS + _COPIES_OF_WEIGHTS * weights


def _by_address(operations: Iterable[ir.Operation]) -> dict[int, ir.Operation]:
    return {address_of(operation): operation for operation in operations}


def _within(operation: ir.Operation, names: Container[str] | None = None) -> list[ir.Operation]:
    """The ops of its regions and then the op itself, or only those with these names."""
    if not operation.regions:
        return [operation] if names is None or operation.name in names else []
    found = []
    advance = ir.WalkResult.ADVANCE

    def visit(inner: ir.Operation) -> ir.WalkResult:
        if names is None or inner.name in names:
            found.append(inner)
        return advance

    operation.walk(visit, ir.WalkOrder.POST_ORDER)
    return found


def _is_unused(operation: ir.Operation) -> bool:
    for result in operation.results:
        for _ in result.uses:
            return False
    return all(inner.name.startswith("tosa.") and inner.name not in EFFECTS for inner in _within(operation))
