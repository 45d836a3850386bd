"""How much arithmetic one TOSA op does. docs/cost.md states these conventions."""

from __future__ import annotations

import math
from collections.abc import Callable

from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.traits import MOVES, PRODUCTS, REDUCTIONS
from tosakit.compiler.tosa.ops.checks import is_check
from tosakit.compiler.tosa.ops.control import CUSTOM_DOMAIN

_PER_OUTPUT_ELEMENT = {
    0: "cast const const_shape variable_read variable_write cond_if while_loop yield",
    1: """abs add arithmetic_right_shift bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clz equal floor
        greater greater_equal intdiv logical_and logical_left_shift logical_not logical_or logical_right_shift
        logical_xor maximum minimum mul negate reciprocal rsqrt select sub table""",
    2: "rescale apply_scale",
    5: "cos erf exp log pow sigmoid sin tanh",
}
_REDUCING = (*REDUCTIONS, "tosa.argmax")
_BILINEAR_TAPS = 4
_OVERLAP_FLOPS = 16  # two boxes' intersection over union, and comparing it with the threshold


def _taps_per_output(op: Op) -> int:
    return op.result.size * math.prod(op.operands[1].shape[1:])


_MULTIPLY_ADDS: dict[str, Callable[[Op], int]] = {
    "tosa.matmul": lambda op: op.result.size * op.operands[0].shape[-1],
    "tosa.conv2d": _taps_per_output,
    "tosa.conv3d": _taps_per_output,
    "tosa.depthwise_conv2d": lambda op: op.result.size * math.prod(op.operands[1].shape[:2]),
    "tosa.transpose_conv2d": lambda op: op.operands[0].size * math.prod(op.operands[1].shape[:-1]),
}


def multiply_adds(op: Op) -> int:
    """Those of a matmul or a convolution, taps on padding included. Any other op has none."""
    return _MULTIPLY_ADDS[op.name](op) if op.name in PRODUCTS and not _reads_a_low_byte(op) else 0


def _reads_a_low_byte(product: Op) -> bool:
    """An exact int16 dense layer multiplies each byte of its input apart. The layer's work counts once."""
    x = product.operands[0]
    for name in ("tosa.cast", "tosa.bitwise_xor") if x.dtype.name == "int8" else ():
        while (op := x.producer) and op.name == "tosa.reshape":
            x = op.operands[0]
        if op is None or op.name != name or op.origin != product.origin:
            return False
        x = op.operands[0]
    return x.dtype.name == "int16" and product.operands[0].dtype != x.dtype


def has_bias(op: Op) -> bool:
    """TOSA's convolutions must take a bias, so a layer without one is given zeros."""
    if op.name not in PRODUCTS or op.name == "tosa.matmul":
        return False
    bias = op.operands[2].constant
    return bias is None or bool(bias.any())


def _fourier(op: Op, per_point: float) -> int:
    signal = op.operands[0]
    return round(per_point * signal.size * math.log2(math.prod(signal.shape[1:])))


def _per_output(count: int) -> Callable[[Op], int]:
    return lambda op: count and count * op.result.size


def _pool(op: Op) -> int:
    return op.result.size * math.prod(op.attrs["kernel"])


_FLOPS: dict[str, Callable[[Op], int]] = {
    **{f"tosa.{name}": _per_output(count) for count, names in _PER_OUTPUT_ELEMENT.items() for name in names.split()},
    **dict.fromkeys(_REDUCING, lambda op: op.operands[0].size),
    **dict.fromkeys([*MOVES, "func.call", "func.return"], _per_output(0)),
    **dict.fromkeys(PRODUCTS, lambda op: 2 * multiply_adds(op) + has_bias(op) * op.result.size),
    "tosa.avg_pool2d": _pool,
    "tosa.max_pool2d": _pool,
    "tosa.resize": lambda op: 2 * _BILINEAR_TAPS * op.result.size if op.attrs["mode"] == "BILINEAR" else 0,
    "tosa.fft2d": lambda op: _fourier(op, 5),
    "tosa.rfft2d": lambda op: _fourier(op, 2.5),
}


def _suppression(op: Op) -> int:
    """Each pick looks at every score, and at its overlap with every box."""
    boxes, scores, *_ = op.operands
    return op.result.size * (scores.size + _OVERLAP_FLOPS * boxes.shape[0])


_OWN_CUSTOM_FLOPS: dict[str, Callable[[Op], int]] = {
    "bitcast": _per_output(0),
    "fft": lambda op: _fourier(op, 2.5 * len(op.operands)),
    "non_max_suppression": _suppression,
    "remainder": _per_output(1),
    "require": _per_output(0),
    "scatter_reduce": lambda op: 0 if "replace" in op.attrs["implementation_attrs"] else op.operands[2].size,
    "top_k": lambda op: op.operands[0].size * op.result.shape[-1].bit_length(),
}


def flops(op: Op) -> int | None:
    """Integer operations count like float ones. None is unknown, as for another producer's `tosa.custom`."""
    if op.name == "tosa.custom" and op.attrs["domain_name"] == CUSTOM_DOMAIN:
        rule = _OWN_CUSTOM_FLOPS.get(op.attrs["operator_name"])
        return rule(op) if rule else None
    if op.name not in _FLOPS:
        return None
    count = _FLOPS[op.name](op)
    return 0 if count and _only_addresses(op) else count


def _only_addresses(op: Op) -> bool:
    """Whether `op` only prepares indices for a gather or scatter of the same source op, or the condition of a check."""
    if op.result.dtype.kind == "f" or op.name in PRODUCTS or (op.name in _REDUCING and op.result.dtype.kind != "b"):
        return False
    origin, pending, seen, found = op.origin, [op.result], set(), False
    while pending:
        tensor = pending.pop()
        for user in tensor.users:
            if not user.results or user.regions or user.origin != origin:
                return False
            is_access = user.name in ("tosa.gather", "tosa.scatter") and user.operands[1] == tensor
            if is_access or (is_check(user) and user.operands[0] == tensor):
                found = True
            elif user.result.dtype.kind == "f" or user.name in PRODUCTS:
                return False
            elif user not in seen:
                seen.add(user)
                pending.extend(user.results)
    return found
