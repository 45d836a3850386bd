"""A transposed convolution as plain ones, for the pass that offers it and for our kernels alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import compact


@dataclass(frozen=True)
class _Phases:
    """Positions within the stride that equally many taps reach. `taps` is `[phases, taps]`, in the kernel."""

    taps: Array
    padding: tuple[int, int]
    strides: int  # that the output touches


def by_phases(
    op: Op, weight_ohwi: Tensor, bias: Tensor, input_zp: int, weight_zp: int, *, pad_integers: bool = True
) -> Tensor:
    """A convolution computes positions within the stride as channels of its own, which are then interleaved.

    Where the stride does not divide the kernel, some positions have a tap less. Taps of zero would let one
    convolution serve them all, but in floats they would carry a NaN too far.
    """
    x, attrs = op.operands[0], op.attrs
    (stride_y, stride_x), (top, _, left, _) = attrs["stride"], attrs["out_pad"]
    batch, height, width, channels = op.result.shape
    if pad_integers and x.dtype.kind != "f":
        growth = [(0, -size % stride) for size, stride in zip(weight_ohwi.shape[1:3], attrs["stride"], strict=True)]
        weight_ohwi = tosa.pad(weight_ohwi, [(0, 0), *growth, (0, 0)], weight_zp)

    def convolve(down: _Phases, across: _Phases) -> Tensor:
        """`[batch * rows, columns, phases down, phases across * channels]`."""
        biases = tosa.broadcast_to(bias, (len(down.taps) * len(across.taps), channels)).reshape(-1)
        if down.taps.size and across.taps.size:
            filters, pad = _filters(weight_ohwi, down.taps, across.taps), (*down.padding, *across.padding)
            y = tosa.conv2d(x, filters, biases, pad=pad, input_zp=input_zp, weight_zp=weight_zp)
            if attrs.get("local_bound") and y.producer:
                y = tosa.rebuild(y.producer, local_bound=True)
        else:
            y = tosa.broadcast_to(biases, (batch, down.strides, across.strides, biases.size))
        return y.reshape(batch * down.strides, across.strides, len(down.taps), -1)

    rows = _phases(x.shape[1], weight_ohwi.shape[1], stride_y, top, height)
    columns = _phases(x.shape[2], weight_ohwi.shape[2], stride_x, left, width)
    bands = [tosa.concat([convolve(down, across) for across in columns], 3) for down in rows]
    y = tosa.concat([band.transpose(0, 2, 1, 3) for band in bands], 1) if stride_y > 1 else bands[0]
    y = y.reshape(batch, rows[0].strides * stride_y, columns[0].strides * stride_x, channels)
    return tosa.slice(y, (0, -top % stride_y, -left % stride_x, 0), op.result.shape)


def _phases(size: int, kernel: int, stride: int, out_pad: int, out_size: int) -> list[_Phases]:
    """The padding makes each convolution yield just the strides that the output touches."""
    first, end = -out_pad // stride, -((out_pad - out_size) // stride)
    fewest, longer = divmod(kernel, stride)
    groups = [(np.arange(longer), fewest + 1), (np.arange(longer, stride), fewest)]
    return [
        _Phases(phases[:, None] + stride * np.arange(taps)[::-1], (taps - 1 - first, end - size), end - first)
        for phases, taps in groups
        if phases.size
    ]


def _filters(weight_ohwi: Tensor, down: Array, across: Array) -> Tensor:
    def arranged(ohwi: Tensor) -> Tensor:
        taps = tosa.take(tosa.take(ohwi, across.astype(np.int32), 2), down.astype(np.int32), 1)
        return taps.transpose(1, 3, 0, 2, 4, 5).reshape(-1, down.shape[1], across.shape[1], ohwi.shape[3])

    record = compact.match(weight_ohwi)
    parts = [] if record is None else [part for part in (record.scale, record.zero_point) if part is not None]
    if record is None or any(part.shape[1:3] != (1, 1) for part in parts):
        known = compact.value_of(weight_ohwi)
        return arranged(weight_ohwi if known is None else tosa.const(known))
    scale, zero_point = (
        None if part is None else np.tile(part, (len(down) * len(across), 1, 1, 1))
        for part in (record.scale, record.zero_point)
    )
    values = arranged(tosa.const(record.values)).numpy()
    return compact.Weights(values, scale, zero_point, record.bits).tensor(weight_ohwi.dtype)
