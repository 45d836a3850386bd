"""Rewriting ops that have no kernel in terms of ops that do."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.cpu.codegen.value import F32, I8, I32
from tosakit.compiler.cpu.codegen.views import is_view
from tosakit.compiler.cpu.fusion.anchors import reads_compact
from tosakit.compiler.cpu.fusion.fallback import FALLBACKS
from tosakit.compiler.cpu.kernels.dynamic import rounded_input
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.lowerings.transposed import by_phases
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Pattern, rewrite_all
from tosakit.compiler.tosa.patterns import compact, dynamic_range

_EXACT_DEPTH = 256  # times 255 × 255 is less than 2 ** 24
_WIDE_CHANNELS = 16  # fewer fill the vectors only when all the phases of a stride share them


def prepare(module: Module) -> Counter[str]:
    hits = rewrite_all(module, [*_REWRITES, *FALLBACKS])
    compact.expand_all(module, keep=reads_compact)
    return hits


def _has_constant_parameters(op: Op) -> bool:
    return op.operands[0].dtype in (F32, I8) and all(map(compact.is_constant, op.operands[1:]))


def _number(x: Tensor) -> Any:
    return np.asarray(compact.value_of(x)).item()


def _transposed_convolution(op: Op) -> Tensor | None:
    if not _has_constant_parameters(op):
        return None
    _, weights_ohwi, bias, input_zp, weight_zp = op.operands
    is_narrow = op.result.shape[3] < _WIDE_CHANNELS
    return by_phases(op, weights_ohwi, bias, _number(input_zp), _number(weight_zp), pad_integers=is_narrow)


def _conv3d(op: Op) -> Tensor | None:
    """The planes that an output plane reads are laid side by side as channels, and the planes become a batch."""
    if not _has_constant_parameters(op):
        return None
    x, weights_odhwi, bias, *zero_points = op.operands
    input_zp, weight_zp = map(_number, zero_points)
    pad, stride, dilation = (op.attrs[name] for name in ("pad", "stride", "dilation"))
    channels, taps, *kernel, _ = weights_odhwi.shape
    padded = tosa.pad(x, [(0, 0), pad[:2], (0, 0), (0, 0), (0, 0)], input_zp)
    span = (op.result.shape[1] - 1) * stride[0] + 1
    planes = tosa.concat([padded[:, tap * dilation[0] :][:, : span : stride[0]] for tap in range(taps)], 4)
    y = tosa.conv2d(
        planes.reshape(-1, *planes.shape[2:]),
        tosa.move_axis(weights_odhwi, 1, 3).reshape(channels, *kernel, -1),
        bias,
        pad=pad[2:],
        stride=stride[1:],
        dilation=dilation[1:],
        input_zp=input_zp,
        weight_zp=weight_zp,
    )
    if op.attrs.get("local_bound") and y.producer:
        y = tosa.rebuild(y.producer, local_bound=True)
    return y.reshape(op.result.shape)


def _integer_matmul(op: Op) -> Tensor | None:
    """Of two computed int8 matrices. Float32 holds every partial sum exactly, over a limited depth."""
    left, right, left_zp, right_zp = op.operands
    if left.dtype != I8 or Weights.of(op) or left_zp.constant is None or right_zp.constant is None:
        return None
    left, right = (tosa.cast(x, F32) - zp.numpy().item() for x, zp in ((left, left_zp), (right, right_zp)))
    depths = (slice(start, start + _EXACT_DEPTH) for start in range(0, left.shape[2], _EXACT_DEPTH))
    first, *rest = (tosa.cast(left[:, :, part] @ right[:, part], I32) for part in depths)
    most = left.shape[2] * 255 * 255  # stating it keeps a rescale in 32 bits
    return tosa.minimum(tosa.maximum(sum(rest, first), -most), most) if most < 1 << 30 else sum(rest, first)


def _rows_with_zero_points(op: Op) -> Tensor | None:
    """A dense layer takes the integers of rows that were rounded at run time, and their zero points come off after."""
    x, *others = op.operands
    rows = dynamic_range.match(x)
    weights = Weights.of(op) if rows and rows.zero_point is not None else None
    if not rows or not weights or not rounded_input(op, weights) or rows.values.shape[-1] != weights.depth:
        return None
    assert rows.zero_point is not None
    y = tosa.rebuild(op, [dynamic_range.Rows(rows.values, rows.scale).tensor().reshape(x.shape), *others])
    return y - (rows.zero_point * rows.scale).reshape(*x.shape[:-1], 1) * weights.real_sums.astype(F32)


def _depthwise_with_multiplier(op: Op) -> Tensor | None:
    """Repeating each input channel leaves a multiplier of one."""
    x, weights_hwcm, *others = op.operands
    *kernel, channels, multiplier = weights_hwcm.shape
    if multiplier == 1 or channels == 1 or not compact.is_constant(weights_hwcm):
        return None
    repeated = tosa.tile(x.reshape(-1, 1), (1, multiplier)).reshape(*x.shape[:3], -1)
    return tosa.rebuild(op, [repeated, weights_hwcm.reshape(*kernel, -1, 1), *others])


def _tile(op: Op) -> Tensor | None:
    """Any tile is a broadcast along new axes."""
    if is_view(op) or op.operands[1].constant is None:
        return None
    x, multiples = op.operands[0], op.operands[1].numpy().tolist()
    pairs = [(count, size) for count, size in zip(multiples, x.shape, strict=True)]
    source = x.reshape([n for count, size in pairs for n in ((1, size) if count > 1 else (size,))])
    repeats = [n for count, _ in pairs for n in ((count, 1) if count > 1 else (1,))]
    return tosa.tile(source, repeats).reshape(op.result.shape)


_REWRITES = [
    Pattern(_conv3d, ["tosa.conv3d"]),
    Pattern(_depthwise_with_multiplier, ["tosa.depthwise_conv2d"]),
    Pattern(_integer_matmul, ["tosa.matmul"]),
    Pattern(_rows_with_zero_points, ["tosa.conv2d", "tosa.matmul"]),
    Pattern(_tile, ["tosa.tile"]),
    Pattern(_transposed_convolution, ["tosa.transpose_conv2d"]),
]
