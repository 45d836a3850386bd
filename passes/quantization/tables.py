"""Any formula of one value, such as swish or GELU, as a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tosakit.compiler.tosa.patterns.formula import Formula, of_one_tensor
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import only_user
from tosakit.passes.quantization.arithmetic import LINEAR
from tosakit.passes.quantization.grids import (
    INT8,
    INT16,
    INT32,
    Array,
    Grid,
    Quantized,
    in_units,
    onto,
    requantize,
    rescale,
)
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
        return _reach(self.function, peak)

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [x] = inputs
        if x.grid.dtype == INT8:
            return tosa.table(x.values, target.integers(_finite(self.function, x.grid.real(np.arange(-128, 128)))))
        if (y := self._bend_and_line(x, target)) is not None:
            return y
        return rescale(_interpolated(self.function, x, target), 1 / _KNOT_STEPS, INT16)

    def _bend_and_line(self, x: Quantized, target: Grid) -> Tensor | None:
        """A formula that runs into a ReLU, as GELU does, needs the table's few entries only where the two differ."""
        peak = x.grid.scale * 32767

        def bend(values: Array) -> Array:
            return _finite(self.function, values) - np.maximum(values, 0)

        reach = _reach(bend, peak, target.scale / 4)
        if reach > peak / 2:
            return None
        near = Grid.spanning(0, reach, INT16)
        height = Grid.spanning(0, float(np.abs(bend(np.linspace(-reach, reach, 513))).max()), INT16)
        unit = max(peak, height.scale * 32767) / 2**29
        bent = _interpolated(bend, Quantized(requantize(x, near), near), height)
        line = in_units(Quantized(tosa.clamp(x.values, 0), x.grid), unit)
        return onto(rescale(bent, height.scale / _KNOT_STEPS / unit, INT32) + line, unit, target)


def _finite(function: Callable[[Array], Array], values: Array) -> Array:
    return np.nan_to_num(function(values).astype(np.float64), posinf=1e38, neginf=-1e38)


def _reach(function: Callable[[Array], Array], peak: float, slack: float = 0) -> float:
    """How far from zero the function still changes, up to `peak`. A table's few entries belong there."""
    distances = np.geomspace(peak, peak / 1024, 81)
    sides = np.array([_finite(function, distances * sign) for sign in (1, -1)])
    is_flat = (np.abs(sides - sides[:, :1]) <= max(np.abs(sides).max() * 2**-16, slack)).all(0)
    return float(distances[np.logical_and.accumulate(is_flat).sum() - 1])


def _interpolated(function: Callable[[Array], Array], x: Quantized, target: Grid) -> Tensor:
    """Of int16, as int32 that counts `_KNOT_STEPS` for each step of `target`."""
    entries = target.integers(_finite(function, x.grid.real(np.arange(-256, 257) * _KNOT_STEPS)))
    slopes = np.clip(np.diff(entries.astype(np.int32)), -32767, 32767)  # TOSA allows no steeper ones
    return tosa.table(x.values, np.cumsum(np.append(entries[0], slopes)).clip(-32768, 32767).astype(INT16))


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
