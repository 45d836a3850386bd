"""Top-k against NumPy's stable sort, and non-max suppression against the plain algorithm."""

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.cpu.stages import stage_names
from tosakit.compiler import tosa
from tosakit.compiler.tosa.ops import extensions
from tosakit.runtime.base.errors import BuildError

SIZES = [
    (1, 1),
    (2, 2),
    (5, 3),
    (17, 1),
    (40, 40),
    (700, 2),
    (700, 700),
    (3000, 9),
    (3000, 400),
]  # a heap, or a radix sort


def crowded(dtype, size):
    """Rows with many ties and the type's ends: in no order, rising and falling."""
    random = np.random.default_rng(size)
    is_float = np.dtype(dtype).kind == "f"
    ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    others = np.frombuffer(random.bytes(8 * size), dtype)[: size // 2]
    row = random.choice(np.concatenate([np.array(ends, dtype), others]), size)
    return np.stack([row, np.sort(row), np.sort(row)[::-1]])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
def test_top_k(dtype):
    arrays = [crowded(dtype, size) for size, _ in SIZES]
    module = build(
        lambda *xs: [y for x, (_, k) in zip(xs, SIZES, strict=True) for y in extensions.top_k(x, k)], *arrays
    )
    assert set(stage_names(module)) == {("top_k",)}
    results = run(module, *arrays, threads=2)
    for x, (size, k), values, positions in zip(arrays, SIZES, results[::2], results[1::2], strict=True):
        expected = size - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :k]
        np.testing.assert_array_equal(positions, expected)
        assert values.tobytes() == np.take_along_axis(x, expected, 1).tobytes()


def suppressed(boxes, scores, threshold, decay, count, per_class):
    scores, picks = scores.astype(float), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(picks) < count and scores.max() > -np.inf:
        label, box = np.unravel_index(scores.argmax(), scores.shape)
        picks.append((box, label, scores[label, box]))
        sides = np.minimum(boxes[:, 2:], boxes[box, 2:]) - np.maximum(boxes[:, :2], boxes[box, :2])
        shared = sides.clip(0).prod(1)
        overlap = shared / (areas + areas[box] - shared)
        scores[label] = np.where(overlap > threshold, -np.inf, scores[label] * np.exp(decay * overlap**2))
        scores[label, box if sum(pick[1] == label for pick in picks) < per_class else ...] = -np.inf
    return np.transpose(picks + [(0, 0, -np.inf)] * (count - len(picks)))


@pytest.mark.parametrize("backend", ["tuned", pytest.param("iree", marks=pytest.mark.slow)])
def test_non_max_suppression(backend):
    random = np.random.default_rng(0)
    corners = random.random((53, 2))
    boxes = np.concatenate([corners, corners + random.uniform(0.1, 0.6, corners.shape)], 1).astype(np.float32)
    scores = np.where(random.random((3, 53)) < 0.3, -np.inf, random.integers(1, 20, (3, 53))).astype(np.float32)
    settings = [(0.3, 0, 12, 5), (0.1, 0, 90, 53), (0.9, -2, 10, 53)]

    def body(boxes, scores):
        numbers = [
            (tosa.const(float(threshold)), tosa.const(float(decay)), *rest) for threshold, decay, *rest in settings
        ]
        return [y for each in numbers for y in extensions.non_max_suppression(boxes, scores, *each)]

    module = build(body, boxes, scores)
    assert set(stage_names(module)) == {("non_max_suppression",)}
    results = run(module, boxes, scores, backend=backend)
    for number, each in enumerate(settings):
        np.testing.assert_allclose(results[3 * number :][:3], suppressed(boxes, scores, *each), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "results", "options"),
    [
        ("top_k", [((2, 9), "float32"), ((2, 9), "int32")], {}),
        ("top_k", [((2, 3), "float32")], {}),
        ("top_k", [((2, 3), "float32"), ((2, 3), "int32")], {"largest": False}),
        ("bitcast", [((2, 8), "int64")], {}),
        ("remainder", [((2, 8), "float32")], {}),
    ],
)
def test_a_malformed_custom_op_is_refused(name, results, options):
    x = np.zeros((2, 8), np.float32)
    with pytest.raises(BuildError, match=rf"tosakit.{name} cannot be \[f32\[2, 8\]\]"):
        run(build(lambda x: tosa.custom(name, [x], results, **options), x), x)
