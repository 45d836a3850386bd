"""A slice with `None` or `...` in it, which the converter takes only of a tensor whose sizes are all fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()

_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask")


def _spelled_out(op: Any) -> Any:
    """With the new axes added first, and an entry for each axis that the ellipsis stands for."""
    (x, *vectors), new_axes, ellipsis = op.inputs, op.get_attr("new_axis_mask"), op.get_attr("ellipsis_mask")
    count = vectors[0].shape[0]
    if x.shape.is_fully_defined() or x.shape.rank is None or count is None or not (new_axes or ellipsis):
        return None
    skipped = x.shape.rank - count + (new_axes | ellipsis).bit_count()
    entries: list[int] = []  # the place of each axis in the vectors, or one past them if it is taken whole
    for place in range(count):
        if ellipsis >> place & 1:
            entries += [count] * skipped
            continue
        if new_axes >> place & 1:
            x, place = tf.expand_dims(x, len(entries)), count
        entries.append(place)
    if set(entries) <= {count}:
        return x
    masks = {name: op.get_attr(name) | (name != "shrink_axis_mask") << count for name in _MASKS}
    masks = {
        name: sum((mask >> place & 1) << axis for axis, place in enumerate(entries)) for name, mask in masks.items()
    }
    begin, end, strides = (tf.gather(tf.concat([each, tf.ones(1, each.dtype)], 0), entries) for each in vectors)
    return tf.strided_slice(x, begin, end, strides, **masks)


OPS: dict[str, Callable[[Any], Any]] = {"StridedSlice": _spelled_out}
