"""The last step of object detectors: from boxes and scores to a short list without overlaps."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError

_DETECTIONS_PER_CLASS = 100  # LiteRT's default


@lowering("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", note="of equal scores, the first box wins")
def non_max_suppression(node: Node) -> list[Tensor]:
    boxes, scores, (count,) = node.input(0, 2), node.input(1, 1), node.shape(2, 1)
    iou_threshold, score_threshold, sigma = node.input(3), node.input(4), node.optional(5)
    corners = tosa.concat([order(boxes[:, :2], boxes[:, 2:]) for order in (tosa.minimum, tosa.maximum)], 1)
    running = tosa.select(scores > score_threshold, scores, -np.inf)[None]
    if sigma is not None:
        checks.expect(~(sigma < 0), "its sigma is negative")
    decay = tosa.const(0.0) if sigma is None else tosa.select(sigma > 0, -0.5 / sigma, 0)
    # These ops also remove a box whose overlap equals the threshold, so step to the float just below it.
    below = iou_threshold * (1 - 2**-24) - np.finfo(np.float32).tiny
    picks, _, picked_scores = extensions.non_max_suppression(corners, running, below, decay, count, count)
    valid = picked_scores > score_threshold
    picks, found = tosa.select(valid, picks, 0), tosa.reduce_sum(tosa.cast(valid, np.int32))
    return [picks, found] if sigma is None else [picks, tosa.select(valid, picked_scores, 0), found]


def _real(x: Tensor, source: Operand) -> Tensor:
    """Some elements of `source`, as floats. Converting late spares the many scores that are never picked."""
    if source.quantization is None:
        return x
    return (tosa.cast(x, np.float32) - source.quantization.zero_point) * source.quantization.scale


def _decode_boxes(node: Node) -> Tensor:
    """From offsets against the anchors' centres and sizes, to corners."""
    encodings, anchors = node.input(0, 3), _real(node.input(2, 2), node.input(2))
    scales = np.array([node.number(f"{name}_scale") for name in "yxhw"], np.float64)
    offsets = _real(encodings[0, :, :4], encodings) * (1 / scales)
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = tosa.exp(offsets[:, 2:]) * (0.5 * anchors[:, 2:])
    return tosa.concat([centres - halves, centres + halves], 1)


@lowering("TFLite_Detection_PostProcess", custom=True, note="fast and regular NMS; unused places hold zeros")
def detection_post_process(node: Node) -> list[Tensor]:
    predictions = node.input(1, 3)
    count, labels, class_count = (
        int(node.number(key)) for key in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    if (
        predictions.shape[0] != 1
        or predictions.shape[2] - class_count not in (0, 1)
        or min(count, labels, class_count) < 1
    ):
        raise FileError(f"it takes one image's scores for {class_count} classes, not {predictions}")
    limits.check_table(count * labels)
    boxes, scores = _decode_boxes(node), predictions[0, :, -class_count:]  # without the background class

    def suppress(candidates: Tensor, per_class: int) -> tuple[Tensor, Tensor, Tensor]:
        real = _real(candidates, predictions)
        running = tosa.select(real >= node.number("nms_score_threshold"), real, -np.inf)
        threshold = tosa.const(node.number("nms_iou_threshold"), np.float32)
        return extensions.non_max_suppression(boxes, running, threshold, tosa.const(0.0), count, per_class)

    if node.number("use_regular_nms", False):
        per_class = int(node.number("detections_per_class", _DETECTIONS_PER_CLASS))
        picks, classes, best = suppress(scores.transpose(1, 0), per_class)
        classes, picked_scores, places = classes[:, None], best[:, None], 1
    else:  # each box runs with its best class alone, and a pick reports its few best
        picks, _, best = suppress(tosa.reduce_max(scores, 1)[None], count)
        top, classes = extensions.top_k(tosa.take(scores, picks), min(labels, class_count))
        picked_scores, places = _real(top, predictions), labels
    valid = best > -np.inf

    def listed(x: Tensor) -> Tensor:
        """From `[count, classes of a pick, width]` to the output's list."""
        x = tosa.pad(tosa.select(valid[:, None, None], x, 0), [(0, 0), (0, places - x.shape[1]), (0, 0)])
        return tosa.pad(x.reshape(1, count * places, -1), [(0, 0), (0, count * (labels - places)), (0, 0)])

    picked_boxes = tosa.broadcast_to(tosa.take(boxes, picks)[:, None], (*classes.shape, 4))
    columns = [listed(x[..., None])[..., 0] for x in (tosa.cast(classes, np.float32), picked_scores)]
    return [listed(picked_boxes), *columns, tosa.reduce_sum(tosa.cast(valid, np.float32), keepdims=True)]
