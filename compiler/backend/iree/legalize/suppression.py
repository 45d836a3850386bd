"""Non-max suppression as a TOSA loop with one turn for each pick, so that nothing has to be sorted."""

from __future__ import annotations

import json

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor

_LOWEST = np.finfo(np.float32).min  # what IREE's reduce_max gives where every element is -inf


@legalizes("tosakit.non_max_suppression")
def non_max_suppression(op: Op) -> list[Tensor]:
    boxes, scores, threshold, decay = op.operands
    per_class = json.loads(op.attrs["implementation_attrs"])["per_class"]
    (count,), (class_count, box_count) = op.results[0].shape, scores.shape
    is_soft = decay.constant is None or decay.constant.any()

    def more(turn: Tensor, best: Tensor, *_: Tensor) -> Tensor:
        return (turn < count) & (tosa.reduce_max(best) > _LOWEST)

    def pick(turn: Tensor, best: Tensor, given: Tensor, scores: Tensor, *rest: Tensor) -> list[Tensor]:
        """`best` is each class's top score, and `given` how many picks it has had."""
        *picked, corners, threshold, decay = rest
        label = tosa.argmax(best, 0)
        row = tosa.take(scores, label)
        box = tosa.argmax(row, 0)
        is_turn = tosa.equal(np.arange(count, dtype=np.int32), turn)
        news = (box, label, tosa.reduce_max(best))
        picked = [tosa.select(is_turn, new, old) for new, old in zip(news, picked, strict=True)]

        overlap = _intersection_over_union(corners, tosa.take(corners, box.reshape(1), 1))
        removed = (overlap > threshold) | tosa.equal(np.arange(box_count, dtype=np.int32), box)
        if is_soft:
            removed, row = removed | tosa.equal(row, -np.inf), row * tosa.exp(decay * overlap * overlap)
        row = tosa.select(removed, -np.inf, row)
        is_label = tosa.equal(np.arange(class_count, dtype=np.int32), label)
        given = given + tosa.cast(is_label, np.int32)
        best = tosa.select(is_label, tosa.select(given < per_class, tosa.reduce_max(row), -np.inf), best)
        scores = row[None] if class_count == 1 else tosa.scatter(scores[None], label.reshape(1, 1), row[None, None])[0]
        return [turn + 1, best, given, scores, *picked, corners, threshold, decay]

    counters = [tosa.const(0), tosa.reduce_max(scores, 1), tosa.full([class_count], 0, np.int32)]
    nothing = [
        tosa.full([count], 0, np.int32),
        tosa.full([count], 0, np.int32),
        tosa.full([count], -np.inf, np.float32),
    ]
    return tosa.while_loop(more, pick, [*counters, scores, *nothing, boxes.transpose(1, 0), threshold, decay])[4:7]


def _intersection_over_union(a: Tensor, b: Tensor) -> Tensor:
    """Both have a row for each of y_min, x_min, y_max and x_max. An empty box overlaps nothing."""
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    height, width = (tosa.clamp(tosa.minimum(a[i + 2], b[i + 2]) - tosa.maximum(a[i], b[i]), 0) for i in range(2))
    shared = height * width
    return tosa.select((area_a > 0) & (area_b > 0), shared / (area_a + area_b - shared), 0)
