"""Weights that stay in the type that their file has: int8, int4 or float16.

They are plain TOSA, which the builder does not fold:

    const -> (unpack int4) -> cast -> sub zero point -> mul scale -> reshapes, transposes and slices

TOSA cannot cast an int4, so two share an int8, the first in the low half, and two shifts part them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler import ir
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.emit import evaluate
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import CONSTANTS
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.runtime.base.errors import BuildError

_STORAGE = {4: np.int8, 8: np.int8, 16: np.float16}
_NIBBLE_SHIFTS = (4, 0)
_WIDENING = ("tosa.cast", "tosa.logical_left_shift")


@dataclass(frozen=True, eq=False)
class Weights:
    """The real numbers `(values - zero_point) * scale`.

    `values` has one element for each weight, whatever its `bits`. `scale` and `zero_point` have the same rank, and each
    of their sizes divides that of `values`: `[1, 1]` is per tensor, `[O, 1]` per channel, `[O, K / 32]` in blocks.
    """

    values: Array
    scale: Array | None = None
    zero_point: Array | None = None
    bits: int = 8

    def __post_init__(self) -> None:
        if self.values.dtype != _STORAGE.get(self.bits, object):
            raise BuildError(f"compact weights are int8 or float16, not {self.bits} bits of {self.values.dtype.name}")
        for part in (self.scale, self.zero_point):
            if part is not None and (part.ndim != self.values.ndim or np.mod(self.shape, part.shape).any()):
                raise BuildError(f"weights of {list(self.shape)} do not divide into {list(part.shape)} blocks")

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def block(self) -> Shape:
        """The extent of the values that share a scale."""
        return self.shape if self.scale is None else _block(self.shape, self.scale)

    def integers(self) -> Tensor:
        """`values` alone, as an integer convolution takes them."""
        if self.bits != 4:
            return tosa.const(self.values)
        if self.values.min() < -8 or self.values.max() > 7:
            raise BuildError(f"int4 holds -8 to 7, not {self.values.min()} to {self.values.max()}")
        count, flat = self.values.size, self.values.reshape(-1)
        flat = np.append(flat, np.int8(0)) if count % 2 else flat
        pairs = (tosa.const(paired(flat)[:, None]) << np.array(_NIBBLE_SHIFTS, np.int8)) >> 4
        return (pairs.reshape(-1)[:count] if count % 2 else pairs).reshape(self.shape)

    def tensor(self, dtype: DTypeLike = np.float32) -> Tensor:
        """Build the ops. A loop's body needs its own."""
        y = self.integers()
        for apply, part in ((tosa.sub, self.zero_point), (tosa.mul, self.scale)):
            if part is not None and (apply is tosa.mul or part.any()):
                split, spread = in_blocks(self.shape, part.shape)
                y = apply(tosa.cast(y.reshape(split), dtype), tosa.cast(part.reshape(spread), dtype))
        return tosa.cast(y, dtype).reshape(self.shape)

    def expanded(self, dtype: DTypeLike = np.float32) -> Array:
        y = self.values.astype(dtype, order="C")
        for apply, part in ((np.subtract, self.zero_point), (np.multiply, self.scale)):
            if part is not None:
                split, spread = in_blocks(self.shape, part.shape)
                apply(y.reshape(split), part.reshape(spread).astype(dtype), out=y.reshape(split))
        return y

    def transpose(self, perms: Sequence[int]) -> Weights:
        return self._moved(self.values.transpose(perms), lambda part: part.transpose(perms))

    def reshape(self, shape: Sequence[int]) -> Weights:
        values = self.values.reshape(shape)
        return self._moved(values, lambda part: _reshaped(part, self.shape, values.shape))

    def slice(self, start: Sequence[int], size: Sequence[int]) -> Weights:
        def cut(part: Array) -> Array:
            for axis, (first, count, block) in enumerate(zip(start, size, _block(self.shape, part), strict=True)):
                step = count if first // block == (first + count - 1) // block else math.gcd(block, first, count)
                part = part.take(np.arange(first, first + count, step) // block, axis)
            return part

        return self._moved(self.values[tuple(map(slice, start, np.add(start, size)))], cut)

    def _moved(self, values: Array, move: Callable[[Array], Array]) -> Weights:
        scale, zero_point = (None if part is None else move(part) for part in (self.scale, self.zero_point))
        return Weights(values, scale, zero_point, self.bits)


def paired(int4: Array) -> Array:
    """Two in each int8, along the last axis."""
    return np.asarray((int4[..., ::2] & 15) | (int4[..., 1::2] << 4))


def halves(pairs: Array) -> list[Array]:
    """The first int4 of each pair, and the second."""
    return [(pairs << 4) >> 4, pairs >> 4]


def _block(shape: Shape, part: Array) -> Shape:
    return tuple(size // count for size, count in zip(shape, part.shape, strict=True))


def in_blocks(shape: Shape, counts: Sequence[int]) -> tuple[Shape, Shape]:
    """Shapes in which `counts` scales broadcast against the values: an axis that has blocks becomes two."""
    axes = [
        [(size, count)] if count in (1, size) else [(count, count), (size // count, 1)]
        for size, count in zip(shape, counts, strict=True)
    ]
    return tuple(size for axis in axes for size, _ in axis), tuple(count for axis in axes for _, count in axis)


def _reshaped(part: Array, old: Shape, new: Shape) -> Array:
    """The scales of reshaped values, in the largest blocks that share one."""
    if part.size == 1:
        return part.reshape((1,) * len(new))
    split, spread = in_blocks(old, part.shape)
    runs: list[list[int]] = []  # from which flat stride to which the scale stays the same
    stride = 1
    for size, count in zip(split[::-1], spread[::-1], strict=True):
        if count == 1 and runs and runs[-1][1] == stride:
            runs[-1][1] *= size
        elif count == 1:
            runs.append([stride, stride * size])
        stride *= size
    starts = []
    for axis, size in enumerate(new):
        stride = math.prod(new[axis + 1 :])
        shared = (math.gcd(size, end // stride) for begin, end in runs if stride % begin == 0 == end % stride)
        starts.append(np.arange(0, size, max(shared, default=1)) * stride)
    counts = [len(axis) for axis in starts]
    if math.prod(counts) == part.size:  # the same blocks, which a reshape leaves in their order
        return part.reshape(counts)
    positions = np.ravel(sum(np.ix_(*starts)))
    return np.broadcast_to(part.reshape(spread), split)[np.unravel_index(positions, split)].reshape(counts)


def match(x: Tensor) -> Weights | None:
    """The weights that `x` is computed from, in its shape. A plain int8 or float16 constant matches too."""
    if x.constant is not None:
        return Weights(x.constant, bits=8 * x.dtype.itemsize) if x.dtype in (np.int8, np.float16) else None
    op = x.producer
    return _STEPS[op.name](op) if op and op.name in _STEPS and is_constant(x) else None


def _view(op: Op) -> Weights | None:
    weights = match(op.operands[0])
    if weights is None:
        return None
    if op.name == "tosa.transpose":
        return weights.transpose(op.attrs["perms"])
    if op.name == "tosa.slice":
        return weights.slice(op.operands[1].numpy().tolist(), op.result.shape)
    return weights.reshape(op.result.shape)


def _nibbles(op: Op) -> Weights | None:
    raised, bits = op.operands[0].producer, value_of(op.operands[1])
    if op.result.dtype != np.int8 or op.attrs["round"] or bits is None or (bits != 4).any():
        return None
    if raised and raised.name == "tosa.logical_left_shift" and raised.result.shape == op.result.shape:
        packed, shifts = map(value_of, raised.operands)
        assert packed is not None and shifts is not None
        if tuple(shifts.flat) == _NIBBLE_SHIFTS and packed.shape[axis := shifts.shape.index(2)] == 1:
            return Weights(np.concatenate(halves(packed), axis), bits=4)
    return None


def _cast(op: Op) -> Weights | None:
    """Every int8 and float16 is exact in a float, but scales that were applied in float16 have been rounded."""
    source = op.operands[0]
    if op.result.dtype.kind != "f" or op.attrs.get("input_unsigned") or not np.can_cast(source.dtype, op.result.dtype):
        return None
    weights = match(source)
    return weights if weights and weights.scale is None and weights.zero_point is None else None


def _arithmetic(op: Op) -> Weights | None:
    left, right = op.operands[:2]
    if op.result.dtype.kind != "f":
        return None
    for data, other in [(left, right)] if op.name == "tosa.sub" else [(left, right), (right, left)]:
        if data.shape != op.result.shape or (weights := match(data)) is None:
            continue
        stored = match(other)
        part = stored.values if stored and stored.scale is None and stored.zero_point is None else value_of(other)
        assert part is not None
        if op.name == "tosa.mul":
            factor = part if part.dtype.kind == "f" else part.astype(np.float32)
            return replace(weights, scale=_times(weights.scale, factor))
        if weights.scale is None and weights.zero_point is None:
            return replace(weights, zero_point=part if op.name == "tosa.sub" else -part.astype(op.result.dtype))
    return None


def _times(scale: Array | None, factor: Array) -> Array:
    if scale is None:
        return factor
    for axis, (count, size) in enumerate(zip(scale.shape, factor.shape, strict=True)):
        scale = scale.repeat(size // count, axis) if 1 < count < size else scale
    return np.multiply(scale, factor, dtype=np.result_type(scale, factor, np.float32))


_STEPS: dict[str, Callable[[Op], Weights | None]] = {
    **dict.fromkeys(["tosa.identity", "tosa.reshape", "tosa.slice", "tosa.transpose"], _view),
    **dict.fromkeys(["tosa.add", "tosa.mul", "tosa.sub"], _arithmetic),
    "tosa.arithmetic_right_shift": _nibbles,
    "tosa.cast": _cast,
}


def ops_of(x: Tensor) -> list[Op] | None:
    """The ops that compute `x` from constants alone, each after its operands. None if it depends on an input."""
    ops: dict[Op, None] = {}

    def visit(tensor: Tensor, depth: int) -> bool:
        op = tensor.producer
        if op is None or op.name in CONSTANTS:
            return tensor.constant is not None
        if op not in ops:
            if not depth or op.name.removeprefix("tosa.") not in EVALUATORS:
                return False
            if not all(visit(operand, depth - 1) for operand in op.operands):
                return False
            ops[op] = None
        return True

    return list(ops) if visit(x, 32) else None  # the limit keeps a question about an activation cheap


def is_constant(x: Tensor) -> bool:
    return ops_of(x) is not None


def storage_of(x: Tensor) -> list[Tensor]:
    """The constants that hold `x`, if it is compact weights on their way to a layer. Otherwise there are none."""
    source, is_widened = x, False
    while (op := source.producer) and (op.name in _STEPS or op.name in _WIDENING):
        source = next((each for each in op.operands if each.constant is None), op.operands[0])
        is_widened |= op.name in _WIDENING
    ops = ops_of(x) if is_widened and source.constant is not None else None
    stored = (each for op in ops or () for each in op.operands if op.name != "tosa.logical_left_shift" or each.size > 2)
    return [each for each in stored if each.producer and each.producer.name == "tosa.const" and each.size > 1]


def value_of(x: Tensor) -> Array | None:
    """The elements of a constant, or of anything that is computed from constants alone."""
    ops = ops_of(x)
    if not ops:
        return x.constant
    if (weights := match(x)) is not None:
        plain = weights.scale is None and weights.zero_point is None and weights.values.dtype == x.dtype
        return weights.values if plain else weights.expanded(x.dtype)
    op = ops[-1]
    arrays = [array for operand in op.operands if (array := value_of(operand)) is not None]
    return evaluate(op.name.removeprefix("tosa."), arrays, x.shape, x.dtype, **op.attrs)


def expand_all(module: Module, keep: Callable[[Op, int], bool] = lambda op, position: False) -> None:
    """Put plain constants in place of compact weights, but for the operands that `keep` names."""
    chains: dict[Tensor, Op] = {}
    expanded: dict[Tensor, Tensor] = {}
    for op in list(module.walk()):
        operands = op.operands
        if op.name.removeprefix("tosa.") in EVALUATORS and all(x in chains or x.constant is not None for x in operands):
            if op.name in _WIDENING or any(x in chains for x in operands):
                chains[op.result] = op
            continue
        for position, operand in enumerate(operands):
            if operand in chains and not keep(op, position):
                op.mlir.operands[position] = _expanded(operand, expanded).mlir
    for op in reversed(chains.values()):
        if not op.result.users:
            op.mlir.erase()


def expand(op: Op) -> None:
    """Put plain constants in place of the compact operands of one op. The ops that made them stay."""
    for position, operand in enumerate(op.operands):
        if ops_of(operand):
            op.mlir.operands[position] = _expanded(operand, {}).mlir


def _expanded(x: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """Reshapes and transposes are built again, so that the layers that share weights go on sharing them."""
    op = x.producer
    if x.constant is not None or op is None:
        return x
    if x not in known:
        with op.mlir.context, ir.InsertionPoint(op.mlir), op.mlir.location:
            if op.name in ("tosa.reshape", "tosa.transpose"):
                view = op.mlir.clone()
                view.operands[0] = _expanded(op.operands[0], known).mlir
                known[x] = Op(view).result
            else:
                value = value_of(x)
                known[x] = x if value is None else Tensor(tosa.const(value, x.dtype).mlir)
    return known[x]
