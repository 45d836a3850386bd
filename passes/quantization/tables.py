"""Any formula of one value, such as swish or GELU, as a table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.patterns.formula import Formula, of_one_tensor
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import only_user
from tosakit.passes.quantization.arithmetic import LINEAR
from tosakit.passes.quantization.grids import INT8, INT16, Array, Grid, Quantized, rescale
from tosakit.passes.quantization.layer import Layer, is_float

_UNRULY = tuple(f"tosa.{name}" for name in ("ceil", "cos", "floor", "log", "pow", "reciprocal", "rsqrt", "sin"))
_KNOT_STEPS = 128  # between the entries of an int16 table


class Table(Layer):
    def __init__(self, formula: Formula) -> None:
        super().__init__(formula.ops, formula.inputs)
        self.function = formula.at

    def suits(self, samples: Array) -> bool:
        """Whether rounding these inputs to 8 bits leaves an error of less than a tenth of the result's power."""
        if not any(op.name in _UNRULY for op in self.ops):
            return True
        values = samples.ravel()[:: samples.size // 4096 | 1]
        grid = Grid.spanning(float(samples.min()), float(samples.max()), INT8)
        exact, rounded = (self.function(x).astype(np.float64) for x in (values, grid.real(grid.integers(values))))
        with np.errstate(all="ignore"):
            return bool(np.square(rounded - exact).sum() <= np.square(exact).sum() / 10)

    def reach(self, peak: float) -> float:
        """How far from zero the formula still changes, up to `peak`. A table's few entries belong there."""
        distances = np.geomspace(peak, peak / 1024, 81)
        sides = np.nan_to_num(
            [self.function(distances * sign).astype(np.float64) for sign in (1, -1)], posinf=1e38, neginf=-1e38
        )
        is_flat = (np.abs(sides - sides[:, :1]) <= np.abs(sides).max() * 2**-16).all(0)
        return float(distances[np.logical_and.accumulate(is_flat).sum() - 1])

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [(x, source)] = inputs
        knots = np.arange(-128, 128) if source.dtype == INT8 else np.arange(-256, 257) * _KNOT_STEPS
        entries = target.integers(
            np.nan_to_num(self.function(source.real(knots)).astype(np.float64), posinf=1e38, neginf=-1e38)
        )
        if source.dtype == INT8:
            return tosa.table(x, entries)
        slopes = np.clip(np.diff(entries.astype(np.int32)), -32767, 32767)  # TOSA allows no steeper ones
        entries = np.cumsum(np.append(entries[0], slopes)).clip(-32768, 32767).astype(INT16)
        return rescale(tosa.table(x, entries), 1 / _KNOT_STEPS, INT16)


def find_tables(ops: Sequence[Op]) -> list[Layer]:
    """A table for each float that is a formula of one earlier tensor, and that something else reads, last first."""
    formulas = of_one_tensor(ops, _belongs_in_table)
    tables: list[Layer] = []
    apart: set[Tensor] = set()  # read outside, and yet no table, so what they are made of is read outside too
    for y, formula in reversed(formulas.items()):
        if any(not user.results or user.result not in formulas or user.result in apart for user in y.users):
            if is_float(y) and not _has_better_form(formula.ops):
                tables.append(Table(formula))
            else:
                apart.add(y)
    return tables


def _belongs_in_table(op: Op, source: Tensor) -> bool:
    is_better_before = op.name == "tosa.clamp" and only_user(source) == op  # where it narrows the grid
    return is_float(source) and op.name not in ("tosa.table", "tosa.rescale") and not is_better_before


def _has_better_form(ops: Sequence[Op]) -> bool:
    is_affine = all(op.name in LINEAR and sum(x.constant is None for x in op.operands) == 1 for op in ops)
    return is_affine or [op.name for op in ops] == ["tosa.clamp"]
