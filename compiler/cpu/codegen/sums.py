"""Float sums whose error grows with the logarithm of their length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import Index, Value, lesser

_BLOCK = 16
SHORT_SUM = 64  # up to this many terms, one running total will do


def long_sum(
    code: Code,
    count: int,
    zeros: Sequence[Value],
    add: Callable[[list[Value], Index], list[Value]],
    end: Index | None = None,
) -> list[Value]:
    """Totals of `count` terms or up to `end`, in blocks of blocks. `add` adds one more, and is traced once."""

    def total(start: Index, stop: Index, span: int) -> list[Value]:
        totals = list(zeros)
        for first in code.loop(start, stop, span, totals):
            if span == 1:
                totals[:] = add(totals, first)
            else:
                parts = total(first, lesser(first + span, stop), span // _BLOCK)
                totals[:] = [so_far + part for so_far, part in zip(totals, parts, strict=True)]
        return totals

    span = 1
    while count > max(span * _BLOCK, SHORT_SUM):
        span *= _BLOCK
    return total(0, count if end is None else end, span)
