"""The least and the greatest value that an integer tensor can hold."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from tosakit.passes import Op, Tensor

Range = tuple[int, int]

_REACH = 12  # ops to look back through; beyond them a tensor may hold anything of its type
_KEEP_VALUES = ("cast", "gather", "identity", "reduce_max", "reduce_min", "reshape", "slice", "transpose")
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "maximum": max,
    "minimum": min,
    "logical_left_shift": lambda x, bits: x << min(max(bits, 0), 31),
}


def value_range(x: Tensor) -> Range:
    known: dict[Tensor, Range] = {}

    def visit(x: Tensor, reach: int) -> Range:
        if x not in known:
            least, most = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            found = None
            if x.constant is not None:
                found = int(x.constant.min()), int(x.constant.max())
            elif reach and (op := x.producer) and op.operands and op.operands[0].dtype.kind != "f":
                found = _result_range(op, lambda operand: visit(operand, reach - 1))
            known[x] = found if found and least <= found[0] <= found[1] <= most else (int(least), int(most))
        return known[x]

    return visit(x, _REACH)


def _result_range(op: Op, range_of: Callable[[Tensor], Range]) -> Range | None:
    name, operands = op.name.removeprefix("tosa."), op.operands

    def corners(function: Callable[[int, int], int], slack: int = 0) -> Range:
        values = list(itertools.starmap(function, itertools.product(*map(range_of, operands[:2]))))
        return min(values), max(values) + slack

    if name in _KEEP_VALUES:
        return range_of(operands[0])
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
