"""Convolutions in terms of plain conv2d, for back ends that have no other."""

from __future__ import annotations

from tosakit.passes import Op, Tensor, decline, rule, tosa


@rule("tosa.transpose_conv2d")
def decompose_transposed_conv(op: Op) -> Tensor:
    """Turn a transposed convolution into a plain one and a depth-to-space.

        transpose_conv2d(x, w, stride=s)  ->  interleave(conv2d(x, w'))

    Each of the s×s positions within a stride gets its own filters, so no zeros are put into the input.
    """
    x, weight, bias, *_ = op.operands
    zero_points = _zero_points(op)
    (stride_y, stride_x), (top, _, left, _) = op.attrs["stride"], op.attrs["out_pad"]
    batch, height, width, channels = op.result.shape
    _, kernel_y, kernel_x, depth = weight.shape

    spare = [(0, 0), (0, -kernel_y % stride_y), (0, -kernel_x % stride_x), (0, 0)]
    weight = tosa.pad(weight, spare, zero_points["weight_zp"])
    taps_y, taps_x = weight.shape[1] // stride_y, weight.shape[2] // stride_x
    by_phase = weight.reshape(channels, taps_y, stride_y, taps_x, stride_x, depth).transpose(2, 4, 0, 1, 3, 5)
    weight_ohwi = by_phase.reshape(-1, taps_y, taps_x, depth)[:, ::-1, ::-1]
    bias = tosa.broadcast_to(bias, (stride_y * stride_x, channels)).reshape(-1)

    pad = (*_padding(x.shape[1], taps_y, stride_y, top, height), *_padding(x.shape[2], taps_x, stride_x, left, width))
    y = tosa.conv2d(x, weight_ohwi, bias, pad=pad, **zero_points)
    _, rows, columns, _ = y.shape
    if stride_y > 1:
        y = y.reshape(batch * rows, columns, stride_y, stride_x * channels).transpose(0, 2, 1, 3)
    y = y.reshape(batch, rows * stride_y, columns * stride_x, channels)
    return tosa.slice(y, (0, -top % stride_y, -left % stride_x, 0), op.result.shape)


@rule("tosa.depthwise_conv2d")
def decompose_grouped_conv(op: Op, *, max_groups: int = 64) -> Tensor:
    """Turn a depthwise convolution, TOSA's only grouped one, into a conv2d for each group.

        depthwise_conv2d(x, w)  ->  concat(conv2d(x[..., g], w[:, :, g]) for each g)

    One with more than `max_groups` channels is left alone.
    """
    x, weight_hwcm, bias, *_ = op.operands
    groups = x.shape[3]
    if groups > max_groups:
        return decline(f"it has {groups} groups, and max_groups is {max_groups}")
    options = {key: op.attrs[key] for key in ("stride", "dilation", "pad")} | _zero_points(op)
    weights = tosa.split(weight_hwcm.transpose(3, 0, 1, 2), groups, axis=3)
    biases = tosa.split(tosa.broadcast_to(bias, op.result.shape[3:]), groups, axis=0)
    parts = zip(tosa.split(x, groups, axis=3), weights, biases, strict=True)
    return tosa.concat([tosa.conv2d(part, weight, offset, **options) for part, weight, offset in parts], axis=3)


def _zero_points(op: Op) -> dict[str, int]:
    x, *_, input_zp, weight_zp = op.operands
    if x.dtype.kind == "f" and op.attrs["acc_type"] != x.dtype:
        return decline("it accumulates in another type than its input's")
    return {"input_zp": int(input_zp.numpy().item()), "weight_zp": int(weight_zp.numpy().item())}


def _padding(size: int, taps: int, stride: int, out_pad: int, out_size: int) -> tuple[int, int]:
    """What makes the convolution yield just the strides that the output touches."""
    first, end = -out_pad // stride, -((out_pad - out_size) // stride)
    return taps - 1 - first, end - size
