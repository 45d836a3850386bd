"""Inputs for a model that came with no data, derived from what its first layers expect."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tosakit.building.quantization.calls import Call
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.emit import evaluate
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import ELEMENTWISE, MOVES, VIEWS
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes.matching import other_operand
from tosakit.passes.quantization.arithmetic import LINEAR
from tosakit.passes.quantization.products import Weighted, find_product
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature, TensorSpec

_CALLS, _LONGEST = 16, 32
_LARGE_BIAS = 8  # beside a product of about 1: it must be there to cancel an offset in the input


def made_up_calls(module: Module) -> list[Call]:
    """For each signature, in turns, at the smallest size that is long enough. One token alone is like no text."""
    random, arguments = np.random.default_rng(0), {each.symbol: each.arguments for each in module.functions}
    columns = []
    for group in sizes.by_name(module.signatures).values():
        size = min(group, key=lambda size: (-_reach(size), sizes.elements(size)))
        short = sizes.shortened(size, _lengths(size))
        fit = sizes.pick([size], tuple(spec.shape for spec in short.inputs))
        draws = [_drawer(x, spec, random) for x, spec in zip(arguments[size.function], short.inputs, strict=False)]
        columns.append([Call(fit, [draw() for draw in draws]) for _ in range(_CALLS)])
    return [call for turn in zip(*columns, strict=True) for call in turn]


def _lengths(size: Signature) -> dict[str, int]:
    return {axis.name: size.accepted(axis)[:_LONGEST][-1] for axis in sizes.named_axes(size)}


def _reach(size: Signature) -> int:
    return math.prod(min(length, _LONGEST) for length in _lengths(size).values())


def _drawer(x: Tensor, spec: TensorSpec, random: np.random.Generator) -> Callable[[], Array]:
    if spec.dtype.kind == "f":
        mean, deviation = (each[tuple(map(slice, spec.shape))] for each in _expected(x))
        return lambda: np.asarray(mean + deviation * _noise(spec.shape, random), spec.dtype)
    if spec.dtype.kind == "b":
        return lambda: np.ones(spec.shape, spec.dtype)
    limits, rows = np.iinfo(spec.dtype), _rows_looked_up(x)
    # Any other wide integer is a mask, a count or a position.
    low, high = (0, min(rows - 1, limits.max)) if rows else (1, 1) if limits.bits > 16 else (limits.min, limits.max)
    return lambda: np.asarray(random.integers(low, high, spec.shape, endpoint=True), spec.dtype)


def _noise(shape: Shape, random: np.random.Generator) -> Array:
    """With a part that all of an item shares, as pictures and spectra have."""
    return np.asarray(0.9 * random.standard_normal(shape) + 0.4 * random.standard_normal() * (len(shape) > 2))


def _rows_looked_up(x: Tensor) -> int | None:
    """Of the smallest embedding that `x` indexes."""
    pending, counts = [x], []
    for y in pending:
        for op in y.users:
            if op.name == "tosa.gather" and op.operands[1] == y and compact.is_constant(op.operands[0]):
                counts.append(op.operands[0].shape[1])
            elif op.name in (*ELEMENTWISE, *MOVES) and op.result.dtype.kind == "i" and op.result not in pending:
                pending.append(op.result)
    return min(counts, default=None)


def _expected(x: Tensor) -> tuple[Array, Array]:
    """The mean and the deviation of each element that give the first layer's outputs a size of about one."""
    y, sources = x, np.arange(x.size).reshape(x.shape)
    factor, offset = np.ones(x.shape), np.zeros(x.shape)  # y is x[sources] * factor + offset
    while len(users := y.users) == 1 and _can_undo(op := users[0], y):
        if op.name in LINEAR:
            value = other_operand(op, y).numpy()
            sign = -1 if op.name == "tosa.sub" else 1
            if op.name == "tosa.mul":
                factor, offset = factor * value, offset * value
            elif op.operands[0] == y:
                offset = offset + sign * value
            else:
                factor, offset = sign * factor, value + sign * offset
        else:
            sources, factor, offset = (_moved(op, *each) for each in ((sources, -1), (factor, 1), (offset, 0)))
        y = op.result
    layer = next((each for op in y.users if isinstance(each := find_product(op), Weighted)), None)
    centre, spread = _suiting(layer) if layer and layer.inputs[0] == y else (0, 1)
    mean, deviation = np.zeros(x.size + 1), np.ones(x.size + 1)  # the last is for what padding adds
    mean[sources], deviation[sources] = (centre - offset) / factor, spread / np.abs(factor)
    return mean[:-1].reshape(x.shape), deviation[:-1].reshape(x.shape)


def _can_undo(op: Op, y: Tensor) -> bool:
    if op.name not in LINEAR:
        return op.name in (*VIEWS, "tosa.pad") and op.operands[0] == y
    value = other_operand(op, y).constant
    is_usable = value is not None and np.isfinite(value).all() and (op.name != "tosa.mul" or value.all())
    return bool(is_usable) and op.result.shape == y.shape


def _moved(op: Op, array: Array, fill: float) -> Array:
    others = [y.numpy() for y in op.operands[1:2]] + [np.array(fill)] * (op.name == "tosa.pad")
    return evaluate(op.name.removeprefix("tosa."), [array, *others], op.result.shape, array.dtype, **op.attrs)


def _suiting(layer: Weighted) -> tuple[Array | float, Array | float]:
    """For each input channel. Small weights are taken to meet large values."""
    weights = layer.weights_oti().astype(np.float64)
    columns = np.sqrt(np.square(weights).mean((0, 1)))
    if layer.is_depthwise or not 0 < columns.max() < math.inf:
        return 0, 1
    spread = 1 / np.where(columns > columns.max() * 1e-9, columns, columns.max()) / math.sqrt(weights[0].size)
    if np.median(np.abs(layer.bias)) < _LARGE_BIAS:
        return 0, spread
    return np.linalg.lstsq(weights.sum(1) * spread, -layer.bias, rcond=None)[0] * spread, spread
