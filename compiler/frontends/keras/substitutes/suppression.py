"""Non-maximum suppression. The converter pads its picks to the most that there may be, even unasked."""

from __future__ import annotations

from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()

OPS = ("NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5")


def cut_to_count(op: Any) -> list[Any] | None:
    if op.type != "NonMaxSuppressionV3" and op.get_attr("pad_to_max_output_size"):
        return None
    padded = tf.raw_ops.NonMaxSuppressionV5 if op.type == "NonMaxSuppressionV5" else tf.raw_ops.NonMaxSuppressionV4
    names = (argument.name for argument in op.op_def.input_arg)
    *lists, count = padded(**dict(zip(names, op.inputs, strict=True)), pad_to_max_output_size=True)
    return [*(tf.slice(picks, [0], count[None]) for picks in lists), count][: len(op.outputs)]
