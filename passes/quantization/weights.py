"""Storing the weights of float layers in fewer bits."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tosakit.compiler.tosa.core.traits import CONVOLUTIONS
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Module, Op, Pass, Tensor, module_pass, rewrite, tosa
from tosakit.passes.matching import is_constant, weights_of
from tosakit.passes.quantization import dynamic, rounding
from tosakit.passes.quantization.choices import DYNAMIC, FLOAT, Choices, Knob
from tosakit.passes.quantization.grids import Array
from tosakit.passes.quantization.layer import is_float, value_of
from tosakit.passes.quantization.network import KEPT, TOO_LOSSY
from tosakit.passes.quantization.observing import Runner, observe, roles

BITS = {"int8-dynamic": 8, "int4-dynamic": 4, "int8-weights": 8, "int4-weights": 4, "float16-weights": 16}
_DYNAMIC = ("int4-dynamic", DYNAMIC)
_FEWEST_WEIGHTS = 64
_MOST_WIDENING = 8  # outputs for each input of a layer. With more, they are taken for a vocabulary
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

    def replacement(self, weights: compact.Weights, factors: Array | None, op: Op, block: int | None) -> Tensor:
        """The activations take the `factors` that the columns gave up, and with a `block` they are rounded."""
        operands = op.operands
        old = operands[self.position]
        new = tosa.cast(weights.tensor(), old.dtype).reshape([old.shape[axis] for axis in self.axes])
        operands[self.position] = new.transpose(np.argsort(self.axes).tolist())
        if op.name == "tosa.gather":
            return tosa.rebuild(op, operands) if factors is None else tosa.rebuild(op, operands) * factors
        x = operands[0] if factors is None else operands[0] * factors
        return tosa.rebuild(
            op, [dynamic.rounded(x, block) if block and dynamic.can_round_input(op) else x, *operands[1:]]
        )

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
    """Weights that are stored once, for however many layers and functions. `key` is the same in a module's copies."""

    values: Array
    key: Hashable
    uses: list[_Use] = field(default_factory=list)
    block: int = dynamic.BLOCK  # of inputs that are rounded
    has_short_sums: bool = False  # in blocks of that size, if it becomes int8


class Rounder:
    """Chooses the integers of each matrix. `run` lets int4 weigh its errors by real inputs.

    Where the result `is_measured`, it serves several plans of one module. Otherwise nothing will repair a layer, so
    int8 takes the finer scales.
    """

    def __init__(self, run: Runner | None = None, *, is_measured: bool = False) -> None:
        self._run, self._is_measured = run, is_measured
        self._moments: dict[Hashable, list[Array]] = {}
        self._rounded: dict[tuple[Hashable, int], tuple[compact.Weights, Array | None]] = {}

    def measure(self, module: Module, matrices: Sequence[_Matrix]) -> None:
        """The sum of `x xᵀ` over the input rows of each layer."""
        run, self._run = self._run, None
        if run is None or not matrices:
            return
        role_of, sums = roles(module), dict[Hashable, Array]()
        inputs = {matrix: [x for use in matrix.uses if (x := use.op.operands[0]) in role_of] for matrix in matrices}
        for x, array in observe(module, {x for tensors in inputs.values() for x in tensors if is_float(x)}, run):
            rows = array.reshape(-1, array.shape[-1])
            key = role_of[x], rows.shape[1]
            sums[key] = sums.get(key, 0) + rows.T @ rows
        for matrix, tensors in inputs.items():
            keys = dict.fromkeys((role_of[x], x.shape[-1]) for x in tensors)
            self._moments[matrix.key] = [sums[key] for key in keys if key in sums]

    def __call__(self, matrix: _Matrix, bits: int) -> tuple[compact.Weights, Array | None]:
        """The weights, and the factors that their columns were divided by."""
        if (matrix.key, bits) not in self._rounded:
            if not self._is_measured:
                self._rounded.clear()
            self._rounded[matrix.key, bits] = self._round(matrix, bits)
        return self._rounded[matrix.key, bits]

    def _round(self, matrix: _Matrix, bits: int) -> tuple[compact.Weights, Array | None]:
        values: Array = np.ascontiguousarray(matrix.values, np.float32)
        if bits == 16:
            return rounding.to_float16(values), None
        is_dense = all(use.is_dense for use in matrix.uses)
        factors = rounding.column_factors(values) if is_dense else None
        values = values if factors is None else values / factors
        if bits == 8 and matrix.has_short_sums:
            return rounding.to_int8_with_short_sums(values, matrix.block), factors
        if bits == 8 or not (block := rounding.int4_block(values.shape[1])):
            if is_dense:
                return rounding.to_int8(values, prefers_blocks=not self._is_measured), factors
            return rounding.to_balanced_int8(values), factors
        moments = self._moments.pop(matrix.key, [])
        total = sum(moments[1:], moments[0]) if len({each.shape for each in moments}) == 1 else None
        if total is None and all(use.op.name in CONVOLUTIONS for use in matrix.uses):
            total = np.eye(matrix.uses[0].op.operands[0].shape[-1]) + 1  # as after a ReLU
        if total is None or len(total) % block or not np.isfinite(total).all():
            return rounding.to_int4(values, block), factors
        weighed = total if factors is None else total * np.outer(factors, factors)
        return rounding.to_int4(values, block, weighed), factors


class WeightsPlan:
    """How the weights of `module`, or those of the ops `among` it, come to take the form of `scheme`.

    The layers in `rounding_inputs` start as `int8-dynamic`.
    """

    def __init__(
        self,
        module: Module,
        scheme: str,
        rounder: Rounder,
        is_kept: Callable[[Op], bool],
        choices: Choices,
        among: Container[Op] | None = None,
        rounding_inputs: Container[Op] = (),
    ) -> None:
        self._rounder, self._choices = rounder, choices
        self.floats: dict[Op, str] = {}
        self._knobs: dict[_Matrix, Knob] = {}
        matrices = _matrices((op for op in module.walk() if among is None or op in among), scheme)
        total = sum(matrix.values.size for matrix in matrices)
        if scheme == DYNAMIC:
            _choose_short_sums(matrices)
        for matrix in matrices:
            is_asked = any(is_kept(use.op) for use in matrix.uses)
            verdict = KEPT if is_asked else _bits_for(matrix, BITS[scheme], total)
            if isinstance(verdict, int):
                first = DYNAMIC if all(use.op in rounding_inputs for use in matrix.uses) else scheme
                knob = Knob(matrix.key, matrix.uses[0].op.origin, _forms(matrix, first, verdict), matrix.values.size)
                if (form := choices.form(knob)) != FLOAT:
                    self._knobs[matrix] = replace(knob, cost=knob.cost * BITS[form])  # the next has twice the bits
                    continue
            self.floats |= {use.op: TOO_LOSSY if isinstance(verdict, int) else verdict for use in matrix.uses}
        int4 = [matrix for matrix, knob in self._knobs.items() if BITS[knob.forms[0]] == 4]
        rounder.measure(module, [matrix for matrix in int4 if all(use.is_layer for use in matrix.uses)])

    def as_pass(self) -> Pass:
        def quantized(matrix: _Matrix, use: _Use, op: Op) -> Tensor:
            knob = self._knobs[matrix]
            form = self._choices.form(knob)
            y = use.replacement(*self._rounder(matrix, BITS[form]), op, matrix.block if form in _DYNAMIC else None)
            return self._choices.result(knob, y, lambda: tosa.rebuild(op))

        @module_pass
        def quantize_weights(module: Module) -> None:
            for matrix in self._knobs:
                for use in matrix.uses:
                    rewrite(use.op, functools.partial(quantized, matrix, use))

        return quantize_weights


def _choose_short_sums(matrices: Sequence[_Matrix]) -> None:
    """They make a layer half again as fast where the CPU has no int8 dot product.

    A language model, whose choice of a token shows small errors, has them only in the layers that widen its rows.
    """
    layers = [x for x in matrices if any(use.is_layer and use.is_dense for use in x.uses)]
    widening = {matrix: len(matrix.values) / matrix.values.shape[1] for matrix in layers}
    scores_tokens = max(widening.values(), default=0) > _MOST_WIDENING
    block = dynamic.BLOCK if scores_tokens else dynamic.LONG_BLOCK
    for matrix in layers:
        rounds = all(use.is_dense and dynamic.can_round_input(use.op) for use in matrix.uses)
        suits = not scores_tokens or 2 <= widening[matrix] <= _MOST_WIDENING
        if rounds and suits and matrix.values.shape[1] % block == 0:
            matrix.block, matrix.has_short_sums = block, True


def _forms(matrix: _Matrix, scheme: str, bits: int) -> tuple[str, ...]:
    """From `bits` on."""
    is_dynamic = scheme in _DYNAMIC and any(dynamic.can_round_input(use.op) for use in matrix.uses)
    forms = (*_DYNAMIC, "int8-weights") if is_dynamic else ("int4-weights", "int8-weights")
    return (*(form for form in (*forms, "float16-weights") if BITS[form] >= bits), FLOAT)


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


def _matrices(ops: Iterable[Op], scheme: str) -> list[_Matrix]:
    """Those that take more bits now. Equal ones, such as an embedding and the layer tied to it, are one."""
    alike: dict[Hashable, list[_Matrix]] = defaultdict(list)
    for use in (use for op in ops for use in _uses(op)):
        x = use.op.operands[use.position]
        if x.dtype not in (np.float32, np.float16) or x.size < _FEWEST_WEIGHTS or not compact.is_constant(x):
            continue
        if (stored := compact.match(x)) and stored.bits <= BITS[scheme]:
            continue
        values = use.matrix()
        candidates = alike[kind := (values.shape, values[0].tobytes())]
        matrix = next((each for each in candidates if np.array_equal(each.values, values)), None)
        if matrix is None:
            candidates.append(matrix := _Matrix(values, (kind, len(candidates))))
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
