"""Costs as polynomials in named dimensions.

A module's shapes are static, so the model is counted at several sizes and the counts are interpolated exactly.
The result is then checked at further sizes, and refused if it is off by even one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sympy

from tosakit.compiler.cost.rows import COUNTS, Row, Tally
from tosakit.runtime.base.errors import UnsupportedError

_MAX_DEGREE = 3
_CHECKS = 2
# Uneven steps, so that a count that rounds to a stride or a patch cannot pass for a polynomial.
_STEPS = (0, 1, 3, 4, 6, 7)
_ROOM_BELOW = 16

Point = tuple[int, ...]


def as_formulas(
    count_at: Callable[[dict[str, int]], Tally], dimensions: Mapping[str, Sequence[int]], widths: Sequence[str]
) -> Tally:
    """`count_at` counts the model with a size for each name. `dimensions` has the sizes to try, from `sizes_near`."""
    names = [*dimensions, *dict.fromkeys(widths)]
    sizes = [dimensions.get(name) or sizes_near(2) for name in names]
    base = tuple(axis[0] for axis in sizes)

    @functools.cache
    def tally(point: Point) -> Tally:
        return count_at(dict(zip(names, point, strict=True)))

    def counts(point: Point) -> list[int]:
        if outline(point) != outline(base):
            raise refusal(point, "it has other ops there")
        by_row = [getattr(row, name) or 0 for row in tally(point).rows for name in COUNTS]
        return [*by_row, tally(point).parameter_bytes, *tally(point).live_bytes]

    def outline(point: Point) -> object:
        return [(row.layer, row.op) for row in tally(point).rows], len(tally(point).live_bytes)

    def refusal(point: Point, cause: str) -> UnsupportedError:
        where = ", ".join(f"{name}={size}" for name, size in zip(names, point, strict=True))
        return UnsupportedError(
            f"no formula gives this model's cost at {where}: {cause}; count it at each size instead"
        )

    def predicts(grid: Sequence[Sequence[int]], point: Point) -> bool:
        return _interpolate(grid, counts, [Fraction(size) for size in point]) == counts(point)

    grid = []
    for axis, candidates in enumerate(sizes):
        for degree in range(_MAX_DEGREE + 1):
            line = [candidates[: degree + 1] if other == axis else [size] for other, size in enumerate(base)]
            if degree + 1 == len(candidates):  # the model takes no other size
                break
            if predicts(line, point := (*base[:axis], candidates[degree + 1], *base[axis + 1 :])):
                break
        else:
            raise refusal(point, f"it is no polynomial in {names[axis]}, as when a stride rounds a size")
        grid.append(candidates[: degree + 1])
    for check in range(1, _CHECKS + 1):
        if not predicts(grid, point := tuple(axis[-check % len(axis)] for axis in sizes)):
            raise refusal(point, "it departs from the polynomial that fits the other sizes")

    ring, *variables = sympy.ring([sympy.Symbol(name) for name in names], sympy.QQ)
    formulas = iter([ring(polynomial).as_expr() for polynomial in _interpolate(grid, counts, variables)])
    rows = []
    for row in tally(base).rows:
        flops, *rest = itertools.islice(formulas, len(COUNTS))
        rows.append(Row(row.layer, row.op, "", None if row.flops is None else flops, *rest))
    ranges = ", ".join(f"{name} from {min(axis)} to {max(axis)}" for name, axis in dimensions.items())
    notes = [f"The formulas were fitted to, and then checked at, sizes with {ranges}."] if ranges else []
    parameters, *alive = formulas
    return Tally(tuple(rows), parameters, largest(alive), (*tally(base).assumptions, *notes), tuple(alive))


def largest(polynomials: Sequence[Any], may_be_zero: Sequence[Any] = ()) -> Any:
    """Their maximum, without those that another exceeds at every size. Sizes start at 1, unless they `may_be_zero`."""
    distinct = list(dict.fromkeys(polynomials))
    from_one = {name: name + 1 for each in distinct for name in each.free_symbols if name not in may_be_zero}
    terms = {each: sympy.expand(each.xreplace(from_one)).as_coefficients_dict() for each in distinct}

    def covers(upper: Any, lower: Any) -> bool:
        return all(terms[upper].get(term, 0) >= terms[lower].get(term, 0) for term in {*terms[upper], *terms[lower]})

    kept: list[Any] = []
    for each in distinct:
        if not any(covers(other, each) for other in kept):
            kept = [*(other for other in kept if not covers(each, other)), each]
    return kept[0] if len(kept) == 1 else sympy.Max(*kept, evaluate=False)


def sizes_near(example: int, least: int = 2, most: float = math.inf) -> list[int]:
    """Downwards where there is room, as a model may take nothing larger. A size of 1 broadcasts, so it is left out."""
    if example < _ROOM_BELOW:
        wanted = [max(example, 2) + step for step in (*_STEPS, 2 * _STEPS[-1] - 1)]
    else:
        wanted = [*(example - step for step in _STEPS), example // 2]
    spare = range(example - len(wanted), example + len(wanted))
    return [size for size in dict.fromkeys([*wanted, *spare]) if max(least, 2) <= size <= most][: len(wanted)]


def _interpolate(grid: Sequence[Sequence[int]], counts: Callable[[Point], list[int]], at: Sequence[Any]) -> list[Any]:
    """Lagrange's formula for each count, at numbers or at symbols."""
    terms = []
    for point in itertools.product(*grid):
        factors = zip(at, point, grid, strict=True)
        weight = math.prod((x - other) / (own - other) for x, own, axis in factors for other in axis if other != own)
        terms.append([weight * count for count in counts(point)])
    return [sum(column) for column in zip(*terms, strict=True)]
