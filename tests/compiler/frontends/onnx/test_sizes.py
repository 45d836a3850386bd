"""Sizes that the file leaves open, that a call chooses, and that the data decide."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import Graph, assert_agrees, body, floats, integers, onnx


def open_model():
    g = Graph()
    x, mask = (
        g.input(floats(1, 5, 2), ["batch", "time", 2], "x"),
        g.input(floats(1, 5, 1), ["batch", "time", 1], "mask"),
    )
    return g.model(g.ReduceMean(g.Mul(x, mask), [1]))


def input_shapes(module):
    return [[spec.shape for spec in signature.inputs] for signature in module.signatures]


def test_an_open_size_is_asked_for_unless_it_is_the_batch():
    with pytest.raises(tosakit.Error, match=r"'x' is \[1, time, 2\].*--input-shape x=1,64,2"):
        tosakit.load(open_model())
    assert input_shapes(tosakit.load(open_model(), input_shapes={"x": (3, 7, 2)})) == [[(3, 7, 2), (3, 7, 1)]]
    assert input_shapes(tosakit.load(open_model(), {"mask": floats(2, 4, 1)})) == [[(2, 4, 2), (2, 4, 1)]]


def test_the_files_names_are_the_dims():
    module = tosakit.load(open_model(), sizes={"time": [3, 6]})
    assert input_shapes(module) == [[(1, 3, 2), (1, 3, 1)], [(1, 6, 2), (1, 6, 1)]]
    with pytest.raises(tosakit.Error, match="time"):
        tosakit.load(open_model(), sizes={"batch": [1, 2]})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"x": (1, 5, 3)}, r"'x' is \[batch, time, 2\], so it cannot be \[1, 5, 3\]"), ({"y": (1,)}, "no input 'y'")],
)
def test_a_shape_that_the_file_forbids_is_refused(shapes, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(open_model(), input_shapes=shapes)


def test_shape_arithmetic_follows_a_padded_axis():
    g = Graph()
    x = g.input(floats(2, 4, 12), ["batch", 4, "time"])
    batch, time = g.Shape(x, end=1), g.Shape(x, start=2)
    steps = g.Transpose(g.Conv(x, floats(4, 4, 3), pads=[1, 1]), perm=[2, 0, 1])
    start = g.Expand(floats(2, 1, 3), g.Concat([2], batch, [3], axis=0))
    ramp = g.Range(0.0, g.Cast(g.Squeeze(time), to=onnx.TensorProto.FLOAT), 1.0)
    outputs = [
        g.GRU(steps, floats(2, 9, 4), floats(2, 9, 3), None, None, start, direction="bidirectional", hidden_size=3),
        g.Softmax(g.Reshape(g.Add(x, ramp), g.Concat(batch, [2, -1], axis=0))),
        g.Slice(g.Pad(x, [0, 0, 2, 0, 0, 2], mode="reflect"), g.Div(time, [2]), [-1], [2]),
        g.AveragePool(x, kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER"),
        g.InstanceNormalization(g.Resize(x, None, [1.0, 1, 1.5], mode="linear"), floats(4), floats(4)),
        g.Resize(g.Unsqueeze(x, [1]), None, [1.0, 1, 2, 2]),
        g.GlobalAveragePool(g.ConvTranspose(x, floats(4, 2, 4), strides=[2], pads=[1, 1])),
        g.Gather(x, [0, -1], axis=2),
        g.Scan(
            floats(4),
            g.ReduceMax(x, [0], keepdims=0),
            body=body(lambda b, s, y: [b.Add(s, y), s], "f4", "f4"),
            num_scan_inputs=1,
            scan_input_axes=[1],
            outputs=2,
        ),
    ]
    calls = [floats(2, 4, 12)], [floats(1, 4, 7)], [floats(2, 4, 4)]
    assert_agrees(g.model(*outputs), *calls, sizes={"batch": [2], "time": [12]}, pad=["batch", "time"])


def test_sizes_that_the_data_decide():
    g = Graph()
    x, ids, ends = g.input(floats(3, 4)), g.input(integers(np.int64, 9, 2, low=0, high=3)), g.input([1, 3])
    at = g.Transpose(g.NonZero(g.Greater(x, 0.0)))
    first, last = g.Split(ends, num_outputs=2, outputs=2)
    outputs = [
        g.ScatterND(x, at, g.Sqrt(g.GatherND(x, at))),
        g.ScatterND(x, at, g.Slice(g.Reshape(x, [-1]), [0], g.Shape(at, end=1))),
        g.ScatterND(x, at, g.GatherND(x, g.Transpose(g.NonZero(g.Less(g.Neg(x), 0.0))))),
        g.Compress(x, g.Less(g.Gather(x, 0), 0.0), axis=1),
        g.Unique(ids, sorted=0, outputs=4),
        g.Unique(ids, axis=0, outputs=4),
        g.Slice(x, first, last, [1]),
        g.Slice(x, last, first, [1], [-2]),
        g.ConstantOfShape(g.ArgMax(g.Gather(x, 0))),
    ]
    assert_agrees(g.model(*outputs), g.arrays, [-np.abs(floats(3, 4)), np.ones((9, 2), np.int64), np.array([-9, 3])])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_known_positions_are_written_in_an_axis_that_varies(reduction):
    g = Graph()
    y = g.ScatterND(g.input(floats(9, 2), ["time", 2]), np.array([[2], [0]]), floats(2, 2), reduction=reduction)
    assert_agrees(g.model(y), [floats(9, 2)], [floats(4, 2)], sizes={"time": [9]}, pad=["time"])


def test_suppression_inside_a_detector():
    g = Graph()
    boxes, scores = g.input(np.abs(floats(2, 20, 4)) + 1), g.input(floats(2, 3, 20))
    picks = g.NonMaxSuppression(boxes, scores, [4], [0.3], [0.5], center_point_box=1)
    picked = g.GatherND(scores, picks)
    best = g.TopK(picked, g.Min(g.Shape(picked), [5]), outputs=2)
    assert_agrees(g.model(picks, best), g.arrays, [g.arrays[0], g.arrays[1] - 1.4])


def test_a_computed_range_takes_the_users_bound():
    g = Graph()
    durations = g.input([2, 3, 1])
    frames = g.Range(0, g.ReduceSum(durations, keepdims=0), 1)
    model = g.model(
        g.Conv(g.Cast(g.Reshape(frames, [1, 1, -1]), to=onnx.TensorProto.FLOAT), floats(2, 1, 3), pads=[1, 1])
    )
    with pytest.raises(tosakit.Error, match=f"--input-shape {frames}=1000"):
        tosakit.load(model)
    executable = assert_agrees(model, g.arrays, [np.array([4, 4, 2])], input_shapes={frames: [10]})
    with pytest.raises(tosakit.Error, match="outside 0 to 10"):
        executable(np.array([4, 4, 3]))
