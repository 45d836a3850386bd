"""A transposed convolution as a plain one, for the pass that offers it and for our kernels alike."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor


def by_phases(op: Op, weight_ohwi: Tensor, bias: Tensor, input_zp: int, weight_zp: int) -> Tensor:
    """One convolution computes every position within the stride as channels of its own, which are then interleaved."""
    x, attrs = op.operands[0], op.attrs
    (stride_y, stride_x), (top, _, left, _) = attrs["stride"], attrs["out_pad"]
    batch, height, width, channels = op.result.shape
    _, kernel_y, kernel_x, depth = weight_ohwi.shape

    grown = tosa.pad(weight_ohwi, [(0, 0), (0, -kernel_y % stride_y), (0, -kernel_x % stride_x), (0, 0)], weight_zp)
    taps_y, taps_x = grown.shape[1] // stride_y, grown.shape[2] // stride_x
    phases = grown.reshape(channels, taps_y, stride_y, taps_x, stride_x, depth).transpose(2, 4, 0, 1, 3, 5)
    filters = phases.reshape(-1, taps_y, taps_x, depth)[:, ::-1, ::-1]
    bias = tosa.broadcast_to(bias, (stride_y * stride_x, channels)).reshape(-1)

    pad = (*_padding(x.shape[1], taps_y, stride_y, top, height), *_padding(x.shape[2], taps_x, stride_x, left, width))
    y = tosa.conv2d(x, filters, bias, pad=pad, input_zp=input_zp, weight_zp=weight_zp)
    if attrs.get("local_bound") and y.producer:
        y = tosa.rebuild(y.producer, local_bound=True)
    _, rows, columns, _ = y.shape
    if stride_y > 1:
        y = y.reshape(batch * rows, columns, stride_y, stride_x * channels).transpose(0, 2, 1, 3)
    y = y.reshape(batch, rows * stride_y, columns * stride_x, channels)
    return tosa.slice(y, (0, -top % stride_y, -left % stride_x, 0), op.result.shape)


def _padding(size: int, taps: int, stride: int, out_pad: int, out_size: int) -> tuple[int, int]:
    """What makes the convolution yield just the strides that the output touches."""
    first, end = -out_pad // stride, -((out_pad - out_size) // stride)
    return taps - 1 - first, end - size
