"""Storing the weights of float layers in fewer bits."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tosakit.compiler.tosa.core.traits import CONVOLUTIONS
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Module, Op, Pass, Tensor, module_pass, rewrite, tosa
from tosakit.passes.matching import is_constant, weights_of
from tosakit.passes.quantization import dynamic, rounding
from tosakit.passes.quantization.grids import Array
from tosakit.passes.quantization.layer import value_of
from tosakit.passes.quantization.network import KEPT
from tosakit.passes.quantization.observing import Runner, observe, roles

_FEWEST_WEIGHTS = 64
# Shares of all the weights. A small table, such as one of positions, is read by every layer after it and saves little.
_TABLE_IN_INT8, _TABLE_IN_INT4 = 0.01, 0.1


@dataclass(frozen=True)
class _Use:
    """An operand that holds weights. Its `axes`, in this order, make a matrix with a row for each output channel."""

    op: Op
    position: int
    axes: tuple[int, ...]
    depth_axes: int

    def matrix(self) -> Array:
        x = self.op.operands[self.position]
        array = (weights_of(x) if is_constant(x) else value_of(x)).transpose(self.axes)
        return array.reshape(int(np.prod(array.shape[: -self.depth_axes])), -1)

    def replacement(self, weights: compact.Weights, factors: Array | None, op: Op, *, rounds: bool) -> Tensor:
        """The activations take the `factors` that the columns gave up."""
        operands = op.operands
        old = operands[self.position]
        new = tosa.cast(weights.tensor(), old.dtype).reshape([old.shape[axis] for axis in self.axes])
        operands[self.position] = new.transpose(np.argsort(self.axes).tolist())
        if op.name == "tosa.gather":
            return tosa.rebuild(op, operands) if factors is None else tosa.rebuild(op, operands) * factors
        x = operands[0] if factors is None else operands[0] * factors
        return tosa.rebuild(op, [dynamic.rounded(x) if rounds and dynamic.can_round_input(op) else x, *operands[1:]])

    @property
    def is_dense(self) -> bool:
        """Whether it is an embedding or a dense layer, whose activations are few beside its weights."""
        return (self.op.name, self.position) in (("tosa.gather", 0), ("tosa.matmul", 1))

    @property
    def is_layer(self) -> bool:
        """Whether the rows of the op's first operand meet the rows of the matrix."""
        return self.position == 1 and self.op.name != "tosa.depthwise_conv2d"


@dataclass(eq=False)
class _Matrix:
    """Weights that are stored once, for however many layers and functions."""

    values: Array
    uses: list[_Use] = field(default_factory=list)
    bits: int = 32


class WeightsPlan:
    """How the weights of `module` come to take `bits` each. `run` lets int4 weigh its errors by real inputs."""

    def __init__(
        self, module: Module, bits: int, is_kept: Callable[[Op], bool], run: Runner | None = None, rounds: bool = False
    ) -> None:
        self._rounds = rounds
        self.floats: dict[Op, str] = {}
        matrices = _matrices(module, bits)
        total = sum(matrix.values.size for matrix in matrices)
        self._matrices: list[_Matrix] = []
        for matrix in matrices:
            is_asked = any(is_kept(use.op) for use in matrix.uses)
            if isinstance(verdict := KEPT if is_asked else _bits_for(matrix, bits, total), str):
                self.floats |= {use.op: verdict for use in matrix.uses}
            else:
                matrix.bits = verdict
                self._matrices.append(matrix)
        self._moments = self._measure(module, run) if run else {}

    @property
    def changes_anything(self) -> bool:
        return bool(self._matrices)

    def as_pass(self) -> Pass:
        @module_pass
        def quantize_weights(module: Module) -> None:
            rounded = functools.lru_cache(1)(self._rounded)  # a rewrite's function is kept, so it must not hold these

            def quantized(matrix: _Matrix, use: _Use, op: Op) -> Tensor:
                return use.replacement(*rounded(matrix), op, rounds=self._rounds)

            for matrix in self._matrices:
                for use in matrix.uses:
                    rewrite(use.op, functools.partial(quantized, matrix, use))

        return quantize_weights

    def _rounded(self, matrix: _Matrix) -> tuple[compact.Weights, Array | None]:
        """And the factors that its columns were divided by."""
        values: Array = np.ascontiguousarray(matrix.values, np.float32)
        if matrix.bits == 16:
            return compact.Weights(values.astype(np.float16), bits=16), None
        is_dense = all(use.is_dense for use in matrix.uses)
        factors = rounding.column_factors(values) if is_dense else None
        values = values if factors is None else values / factors
        if matrix.bits == 8 or not (block := rounding.int4_block(values.shape[1])):
            return (rounding.to_int8 if is_dense else rounding.to_balanced_int8)(values), factors
        moments = self._moments.pop(matrix, [])
        total = sum(moments[1:], moments[0]) if len({each.shape for each in moments}) == 1 else None
        if total is None and all(use.op.name in CONVOLUTIONS for use in matrix.uses):
            total = np.eye(matrix.uses[0].op.operands[0].shape[-1]) + 1  # as after a ReLU
        if total is None or len(total) % block or not np.isfinite(total).all():
            return rounding.to_int4(values, block), factors
        return rounding.to_int4(
            values, block, total if factors is None else total * np.outer(factors, factors)
        ), factors

    def _measure(self, module: Module, run: Runner) -> dict[_Matrix, list[Array]]:
        """The sum of `x xᵀ` over the input rows of each layer."""
        role_of, sums = roles(module), dict[Hashable, Array]()
        inputs = {
            matrix: [x for use in matrix.uses if (x := use.op.operands[0]) in role_of]
            for matrix in self._matrices
            if matrix.bits == 4 and all(use.is_layer for use in matrix.uses)
        }
        for x, array in observe(module, {x for tensors in inputs.values() for x in tensors}, run):
            rows = array.reshape(-1, array.shape[-1]).astype(np.float32, copy=False)
            key = role_of[x], rows.shape[1]
            sums[key] = sums.get(key, 0) + rows.T @ rows
        keys = {matrix: dict.fromkeys((role_of[x], x.shape[-1]) for x in xs) for matrix, xs in inputs.items()}
        return {matrix: [sums[key] for key in each if key in sums] for matrix, each in keys.items()}


def _uses(op: Op) -> Iterator[_Use]:
    if op.name == "tosa.depthwise_conv2d":
        yield _Use(op, 1, (2, 3, 0, 1), 2)
    elif op.name in CONVOLUTIONS:
        rank = op.operands[1].rank
        yield _Use(op, 1, tuple(range(rank)), rank - 1)
    elif op.name == "tosa.matmul":
        yield _Use(op, 1, (0, 2, 1), 1) if compact.is_constant(op.operands[1]) else _Use(op, 0, (0, 1, 2), 1)
    elif op.name == "tosa.gather":
        yield _Use(op, 0, (0, 1, 2), 1)


def _matrices(module: Module, bits: int) -> list[_Matrix]:
    """Those that take more than `bits` now. Equal ones, such as an embedding and the layer tied to it, are one."""
    alike: dict[Hashable, list[_Matrix]] = defaultdict(list)
    for use in (use for op in module.walk() for use in _uses(op)):
        x = use.op.operands[use.position]
        if x.dtype not in (np.float32, np.float16) or x.size < _FEWEST_WEIGHTS or not compact.is_constant(x):
            continue
        if (stored := compact.match(x)) and stored.bits <= bits:
            continue
        values = use.matrix()
        candidates = alike[values.shape, values[0].tobytes()]
        matrix = next((each for each in candidates if np.array_equal(each.values, values)), None)
        if matrix is None:
            candidates.append(matrix := _Matrix(values))
        matrix.uses.append(use)
    return [matrix for candidates in alike.values() for matrix in candidates]


def _bits_for(matrix: _Matrix, bits: int, total: int) -> int | str:
    """Or the reason to leave it as it is."""
    peak = max(matrix.values.max(), -matrix.values.min())
    if not peak <= float(np.finfo(np.float16 if bits == 16 else np.float32).max):
        return "its weights do not fit float16" if np.isfinite(peak) else "its weights are not all finite"
    if bits == 16:
        return bits
    names, share = {use.op.name for use in matrix.uses}, matrix.values.size / total
    if names == {"tosa.gather"}:
        if share < _TABLE_IN_INT8:
            return "it looks up a small table, whose rounding would save little"
        return 8 if share < _TABLE_IN_INT4 else bits
    # An embedding that is also the last layer passes its errors straight to the answer.
    return bits if all(use.is_layer for use in matrix.uses) else 8
