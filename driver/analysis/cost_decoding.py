"""A language model's cost as formulas in the number of new tokens and the number that it has cached."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tosakit.compiler.cost.rows import COUNTS, Tally, total
from tosakit.compiler.cost.traffic import Precision, Width
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError

NEW = "seq"
_SEEN = "tokens seen"  # the cached ones and the new; no name of a user's has a space
_SIZES = {NEW: (2, 3, 5, 6, 8), _SEEN: (16, 15, 13, 12, 10)}


def count_decoding(
    source: Source,
    counter: Callable[[Module, Precision], Tally],
    rewrite: Callable[[Module], Module],
    widths: tuple[Width, Width],
    cached: str,
) -> Tally:
    """A call reads its cache only as far as it is filled, so it is counted as a call that just fills a smaller one."""
    import sympy  # which takes a second to import

    from tosakit.compiler.cost.formulas import as_formulas, largest

    named_widths = [width for width in widths if isinstance(width, str)]
    if (
        not all(name.isidentifier() for name in (cached, *named_widths))
        or {NEW, cached} & {*named_widths}
        or cached == NEW
    ):
        raise UsageError(f"context and the precisions need different words as their names, other than {NEW!r}")

    @functools.lru_cache(maxsize=1)  # a module holds all the weights
    def module_at(new: int, seen: int) -> Module:
        sized = replace(source, options=replace(source.options, context=seen))
        return rewrite(sized.at({"input_ids": (1, new)}).load())

    def count_at(sizes: dict[str, int]) -> Tally:
        precision = Precision.of(*(sizes[width] if isinstance(width, str) else width for width in widths))
        return counter(module_at(sizes[NEW], sizes[_SEEN]), precision)

    with progress.step("Counting at several sizes"):
        tally = as_formulas(count_at, _SIZES, named_widths)
    new, old, seen = map(sympy.Symbol, (NEW, cached, _SEEN))

    def renamed(formula: Any) -> Any:
        return None if formula is None else sympy.expand(formula.subs(seen, old + new))

    rows = tuple(replace(row, **{name: renamed(getattr(row, name)) for name in COUNTS}) for row in tally.rows)
    whole = total(rows)

    def summary(title: str, at: dict[Any, int]) -> str:
        flops, read, written = (sympy.sympify(x).subs(at) for x in (whole.flops, whole.bytes_read, whole.bytes_written))
        return f"{title}: {flops} FLOPs, {read} bytes read, {written} written."

    notes = [
        f"One call takes {NEW} new tokens after {cached} others. Each new token counts as attending to all of both.",
        *([summary("A prompt", {old: 0}), summary("One step", {new: 1})] if whole.flops is not None else []),
        "The cache is updated in place, and only its filled part counts towards the peak.",
    ]
    peak = largest(list(map(renamed, tally.live_bytes)), may_be_zero=[old])
    return Tally(rows, renamed(tally.parameter_bytes), peak, (*notes, *tally.assumptions[:-1]))
