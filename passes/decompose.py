"""Convolutions in terms of plain conv2d, for back ends that have no other."""

from __future__ import annotations

from tosakit.compiler.lowerings.transposed import by_phases
from tosakit.passes import Op, Tensor, decline, rule, tosa


@rule("tosa.transpose_conv2d")
def decompose_transposed_conv(op: Op) -> Tensor:
    """Turn a transposed convolution into plain ones and a depth-to-space.

        transpose_conv2d(x, w, stride=s)  ->  interleave(conv2d(x, w'))

    Each of the s×s positions within a stride gets its own filters, so no zeros are put into the input.
    """
    (_, weight, bias, *_), zero_points = op.operands, _zero_points(op)
    return by_phases(op, weight, bias, zero_points["input_zp"], zero_points["weight_zp"])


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
