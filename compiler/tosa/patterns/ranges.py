"""The least and the greatest value that an integer tensor can hold."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Bounded, SizeTensor
from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.core.traits import ALIASES

Range = tuple[int, int]

_REACH = 24  # ops to look back through; beyond them a tensor may hold anything of its type
_KEEP_VALUES = {
    *("cast", "gather", "identity", "reshape", "reverse", "slice", "tile", "transpose"),
    *("reduce_all", "reduce_any", "reduce_max", "reduce_min"),
}
_CHOOSE_AMONG = {"concat": slice(None), "select": slice(1, 3), "pad": slice(0, 3, 2), "scatter": slice(0, 3, 2)}
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "maximum": max,
    "minimum": min,
    "logical_and": min,
    "logical_or": max,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_left_shift": lambda x, bits: x << min(max(bits, 0), 31),
}


def value_range(x: Tensor) -> Range:
    if isinstance(x, SizeTensor):
        return min(map(sizes.low, x.contents.flat)), max(map(sizes.high, x.contents.flat))
    x = x.data if isinstance(x, Bounded) else x
    known: dict[Tensor, Range] = {}

    def visit(x: Tensor, reach: int) -> Range:
        if x not in known:
            least, most = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            found = None
            if x.constant is not None:
                found = (int(x.constant.min()), int(x.constant.max())) if x.size else (0, 0)
            elif reach:
                found = _range_from(x, lambda operand: visit(operand, reach - 1))
            known[x] = found if found and least <= found[0] <= found[1] <= most else (int(least), int(most))
        return known[x]

    return visit(x, _REACH)


def _range_from(x: Tensor, range_of: Callable[[Tensor], Range]) -> Range | None:
    if (op := x.producer) is None:
        return _counter_range(x, range_of)
    if op.name == "tosa.argmax":
        return 0, op.operands[0].shape[op.attrs["axis"]] - 1
    if op.name == "tosa.custom" and op.attrs["domain_name"] == "tosakit":
        if op.attrs["operator_name"] == "top_k" and x == op.results[1]:
            return 0, op.operands[0].shape[-1] - 1
        return range_of(op.operands[1]) if op.attrs["operator_name"] == "require" else None
    return _result_range(op, range_of) if op.operands and op.operands[0].dtype.kind != "f" else None


def _counter_range(x: Tensor, range_of: Callable[[Tensor], Range]) -> Range | None:
    """Of a loop's `i` in its body, where `i` only rises and the loop runs while `i < n`."""
    argument = ir.BlockArgument(x.mlir)
    loop, position = Op(argument.owner.owner.operation), argument.arg_number
    if loop.name != "tosa.while_loop" or x.size != 1:
        return None
    test, body = loop.regions
    if body.mlir != argument.owner or not body.ops or body.ops[-1].name != "tosa.yield":  # it is still being built
        return None
    step, start = _unwrapped(body.ops[-1].operands[position]).producer, range_of(loop.operands[position])
    if step is None:
        return start if _unwrapped(body.ops[-1].operands[position]) == x else None
    terms = list(map(_unwrapped, step.operands)) if step.name == "tosa.add" else []
    rises = [int(y.constant.item()) for y in terms if y.constant is not None] if x in terms else []
    if not rises or rises[0] < 0:
        return None
    for comparison in _conjuncts(test.ops[-1].operands[0]):
        if comparison.name == "tosa.greater" and _unwrapped(comparison.operands[1]) == test.arguments[position]:
            end = _unwrapped(comparison.operands[0])
            last = range_of(body.arguments[test.arguments.index(end)] if end in test.arguments else end)[1] - 1
            if last + rises[0] <= np.iinfo(x.dtype).max:
                return start[0], last
    return None


def _unwrapped(x: Tensor) -> Tensor:
    while (op := x.producer) and op.name in ALIASES:
        x = op.operands[0]
    return x


def _conjuncts(condition: Tensor) -> list[Op]:
    op = _unwrapped(condition).producer
    if op and op.name == "tosa.logical_and":
        return [each for operand in op.operands for each in _conjuncts(operand)]
    return [op] if op else []


def _result_range(op: Op, range_of: Callable[[Tensor], Range]) -> Range | None:
    name, operands = op.name.removeprefix("tosa."), op.operands

    def corners(function: Callable[[int, int], int], slack: int = 0) -> Range:
        values = list(itertools.starmap(function, itertools.product(*map(range_of, operands[:2]))))
        return int(min(values)), int(max(values)) + slack

    if name in _KEEP_VALUES:
        return range_of(operands[0])
    if name in _CHOOSE_AMONG and op.result.dtype.kind != "f":
        lows, highs = zip(*map(range_of, operands[_CHOOSE_AMONG[name]]), strict=True)
        return min(lows), max(highs)
    if name == "clamp":
        low, high = (min(max(end, op.attrs["min_val"]), op.attrs["max_val"]) for end in range_of(operands[0]))
        return low, high
    if name == "reduce_sum":
        low, high = (end * operands[0].shape[op.attrs["axis"]] for end in range_of(operands[0]))
        return low, high
    if name == "intdiv" and range_of(operands[1])[0] > 0:
        return corners(lambda a, b: a // b if a >= 0 else -(-a // b))
    if name == "bitwise_and" and (masks := [high for low, high in map(range_of, operands) if low >= 0]):
        return 0, min(masks)
    if name in _MONOTONIC:
        return corners(_MONOTONIC[name])
    if name == "arithmetic_right_shift":
        return corners(lambda x, bits: x >> min(max(bits, 0), 31), slack=op.attrs["round"])
    if name == "mul" and operands[2].constant is not None:
        bits = int(operands[2].constant.item())
        return corners(lambda a, b: a * b >> bits, slack=bits > 0)
    if name == "clz":
        return 0, 32
    if name == "rescale" and not op.attrs["input_unsigned"] and not op.attrs["output_unsigned"]:
        multiplier, shift, input_zp, output_zp = (x.numpy().astype(np.float64) for x in operands[1:])
        ends = np.outer(np.array(range_of(operands[0])) - input_zp, multiplier / 2**shift) + output_zp
        return int(np.floor(ends.min())) - 1, int(np.ceil(ends.max())) + 1
    if name in ("conv2d", "depthwise_conv2d") and all(x.constant is not None for x in operands[1:]):
        weights, bias, centre, weight_zp = (x.numpy().astype(np.int64) for x in operands[1:])
        gain = np.abs(weights - weight_zp).sum((1, 2, 3) if name == "conv2d" else (0, 1)).max()
        reach = int(gain * np.abs(np.array(range_of(operands[0])) - centre).max() + np.abs(bias).max())
        return -reach, reach
    return None
