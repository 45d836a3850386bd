"""Folding pads into the windows that read them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.passes import Op, Tensor, decline, group, rule, tosa
from tosakit.passes.matching import before_reshapes, long_axes, made_by, only_adds_or_drops_axes, reshaped

_MAX_PAD = 8192  # MAX_KERNEL at TOSA's 8K level


@rule("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d")
def _pad_into_convolution(op: Op) -> Tensor:
    x, amounts, value = _spatial_padding(op)
    if value != op.operands[3].numpy().item():
        return decline(f"it pads with {value}, which does not stand for zero")
    if max(amounts) > _MAX_PAD:
        return decline("the padding is beyond TOSA's limit")
    return tosa.rebuild(op, [x, *op.operands[1:]], pad=amounts)


@rule("tosa.max_pool2d")
def _pad_into_max_pool(op: Op) -> Tensor:
    x, amounts, value = _spatial_padding(op)
    attrs = op.attrs
    if not value <= _lower_bound(x) or attrs.get("nan_mode") == "IGNORE":
        return decline(f"the padding of {value} could be a window's maximum")
    if any(amount >= attrs["kernel"][side // 2] for side, amount in enumerate(amounts)):
        return decline("a window would hold nothing but padding")
    return tosa.rebuild(op, [x], pad=amounts)


@rule("tosa.slice")
def _crop_the_padding(op: Op) -> Tensor:
    """A strided window that does not reach the edge reads a slice of the padded tensor."""
    padded = op.operands[0]
    if not (pad := made_by(padded, "tosa.pad")) or len(padded.users) > 1:
        return decline("the operand is not a pad that it alone reads")
    start = op.operands[1].numpy()
    cropped = np.stack([start, padded.shape - start - op.result.shape], axis=1)
    return tosa.pad(pad.operands[0], (_amounts(pad) - cropped).tolist(), _value(pad))


@rule("tosa.pad")
def _merge_pads(op: Op) -> Tensor:
    inner = made_by(op.operands[0], "tosa.pad")
    if not inner or inner.operands[2].numpy().tobytes() != op.operands[2].numpy().tobytes():
        return decline("the operand is not a pad with the same value")
    return tosa.pad(inner.operands[0], (_amounts(inner) + _amounts(op)).tolist(), _value(op))


fold_pads = group(
    "fold-pads",
    _pad_into_convolution,
    _pad_into_max_pool,
    _crop_the_padding,
    _merge_pads,
    doc="""Fold a pad into the convolution or max pool that reads it.

        conv2d(pad(x, 1), pad=0)  ->  conv2d(x, pad=1)

    An average pool keeps its pad, since its own padding does not count towards the divisor.
    """,
)


def _spatial_padding(window: Op) -> tuple[Tensor, list[int], Any]:
    """The window's input before it was padded, the padding that the window then needs, and the pad's value."""
    padded = window.operands[0]
    reshape = made_by(padded, "tosa.reshape")
    source = reshape.operands[0] if reshape and only_adds_or_drops_axes(reshape) else padded  # as around a 1-D window
    if not (pad := made_by(source, "tosa.pad")):
        return decline("its input is not a pad")
    amounts = np.zeros((padded.rank, 2), np.int64)
    amounts[long_axes(padded.shape)] = _amounts(pad)[long_axes(source.shape)]
    if amounts[[0, -1]].any():
        return decline("the batch or the channels are padded")
    x = reshaped(pad.operands[0], (padded.shape - amounts.sum(axis=1)).tolist()) if reshape else pad.operands[0]
    return x, (amounts[1:-1].ravel() + window.attrs["pad"]).tolist(), _value(pad)


def _amounts(pad: Op) -> NDArray[np.int64]:
    return pad.operands[1].numpy().reshape(-1, 2)


def _value(pad: Op) -> Any:
    return pad.operands[2].numpy().item()


def _lower_bound(x: Tensor) -> float:
    if clamp := made_by(before_reshapes(x), "tosa.clamp"):
        return float(clamp.attrs["min_val"])
    return -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
