"""A made-up accelerator with only small convolutions, add, clamp and rescale: legalize, partition and verify for it.

Usage: python samples/toy_accelerator.py MODEL.tflite..., such as MLPerf Tiny's int8 models.
"""

import functools
import sys

import numpy as np

import tosakit
from tosakit.passes import decline, rule, tosa


@rule("tosa.conv2d")
def read_past_crop(op):
    """A stride may leave the last row and column unread. With no slice to drop them, taps of zero read them."""
    x, weight, *rest = op.operands
    crop = x.producer
    if crop is None or crop.name != "tosa.slice" or crop.operands[1].numpy().any():
        return decline("its input is not cropped at the end")
    batch, rows, columns, channels = np.subtract(crop.operands[0].shape, x.shape)
    if batch or channels or any(op.attrs["pad"]) or max(op.attrs["dilation"]) > 1:
        return decline("more taps would not make up for the crop")
    taps = np.pad(weight.numpy(), [(0, 0), (0, rows), (0, columns), (0, 0)], constant_values=rest[2].numpy().item())
    return tosa.rebuild(op, [crop.operands[0], taps, *rest])


TOY = tosakit.Device(
    name="toy",
    ops=["conv2d", "depthwise_conv2d", "add", "clamp", "rescale"],
    types=["int8", "int32"],
    limits={"max_kernel": 3, "max_stride": 2, "max_rank": 4},
    passes=["default", "avg-pool-to-conv2d", "sum-to-conv2d", "xor-to-rescale", "plain-rescales", read_past_crop],
)


@functools.cache
def program(part):
    return tosakit.compile(part.module, backend="iree")


def simulator(part, *arrays):
    """A driver for the real device would go here. IREE's own kernels stand in for it."""
    return program(part)(*arrays)


def main(models):
    agree = True
    for model in models:
        split = tosakit.partition(model, TOY)
        result = tosakit.verify(model, executable=tosakit.compile(split, callbacks={"toy": simulator}))
        print(f"== {model}", split.summary(), result, sep="\n\n", end="\n\n")
        agree &= result.ok
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
