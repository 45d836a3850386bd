"""The conventions of docs/cost.md, on modules small enough to count by hand."""

import numpy as np
import pytest
from iree.compiler.dialects import tosa as dialect

import tosakit
from tests.building import build
from tests.environment import DIGITS
from tosakit.compiler import tosa
from tosakit.compiler.cost import arithmetic
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.ops import extensions

NEWER_THAN_TOSA_1_0 = ("argmin", "matmul_t", "row_gather", "_adaptive", "block_scaled", "_shape", "tosa.dim")


def floats(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


def counts(row):
    return row.flops, row.weight_bytes_read, row.activation_bytes_read, row.bytes_written


def layer(name, op, index):
    return Origin(name, op, index).location()


IMAGE, MATRIX = floats(1, 8, 8, 4), floats(6, 10)
CASES = {
    "matmul": (lambda x: x @ floats(10, 3), MATRIX, (2 * 6 * 10 * 3, 120, 240, 72)),
    "conv2d": (
        lambda x: tosa.conv2d(x, floats(5, 3, 3, 4), floats(5)),
        IMAGE,
        (2 * 36 * 5 * 36 + 36 * 5, 4 * (180 + 5), 1024, 4 * 180),
    ),
    "conv2d without a bias": (lambda x: tosa.conv2d(x, floats(5, 1, 1, 4)), IMAGE, (2 * 64 * 20, 80, 1024, 1280)),
    "depthwise": (lambda x: tosa.depthwise_conv2d(x, floats(3, 3, 4, 2)), IMAGE, (2 * 36 * 8 * 9, 288, 1024, 1152)),
    "transposed": (
        lambda x: tosa.transpose_conv2d(x, floats(5, 2, 2, 4), stride=2),
        IMAGE,
        (2 * 64 * 80, 320, 1024, 4 * 256 * 5),
    ),
    "pool": (lambda x: tosa.max_pool2d(x, 2, stride=2), IMAGE, (256, 0, 1024, 256)),
    "scalar operand": (lambda x: x * 3.0, MATRIX, (60, 0, 240, 240)),
    "one tensor twice": (lambda x: x + x, MATRIX, (60, 0, 240, 240)),
    "broadcast weights": (lambda x: x + floats(10), MATRIX, (60, 40, 240, 240)),
    "transcendental": (tosa.exp, MATRIX, (300, 0, 240, 240)),
    "reduction": (lambda x: tosa.reduce_sum(x, 1), MATRIX, (60, 0, 240, 24)),
    "reshape": (lambda x: x.reshape(60), MATRIX, (0, 0, 0, 0)),
    "transpose": (lambda x: x.transpose(1, 0), MATRIX, (0, 0, 240, 240)),
    "slice": (lambda x: x[:2], MATRIX, (0, 0, 80, 80)),
    "top_k": (lambda x: extensions.top_k(x, 3), MATRIX, (2 * 60, 0, 240, 2 * 72)),
    "scatter-add": (
        lambda x: extensions.scatter_reduce(x, tosa.const([1, 1]), tosa.const(floats(2, 10)), "add"),
        MATRIX,
        (20, 8 + 80, 240, 240),
    ),
    "cast": (lambda x: tosa.cast(x, np.float16), MATRIX, (0, 0, 240, 120)),
}


@pytest.mark.parametrize("name", CASES)
def test_one_op(name):
    body, example, expected = CASES[name]
    assert counts(tosakit.cost(build(body, example), by="op")) == expected


def test_every_op_of_tosa_has_a_rule():
    names = {getattr(kind, "OPERATION_NAME", None) for kind in vars(dialect).values() if isinstance(kind, type)}
    names = {name for name in names if name and not any(part in name for part in NEWER_THAN_TOSA_1_0)}
    assert len(names) > 70
    assert names - set(arithmetic._FLOPS) == {"tosa.custom", "tosa.variable"}  # one is unknown, the other never runs


def test_an_unknown_cost_is_never_zero():
    module = build(lambda x: tosa.custom("mystery", [x + x], [(x.shape, np.float32)]), MATRIX)
    cost = tosakit.cost(module, by="op")
    assert [counts(row) for row in cost.rows] == [(60, 0, 240, 240), (None, 0, 240, 240)]
    assert (cost.flops, cost.intensity) == (None, None)
    assert "unknown (60 in the ops that have a count)" in str(cost)
    assert cost.to_csv().splitlines()[2].split(",")[-6] == "unknown"


def block(x):
    with layer("block.dense", "DENSE", 0):
        x = x @ floats(10, 10) + floats(10)
    with layer("block.dense", "RELU", 1):
        x = tosa.maximum(x, 0.0)
    with layer("block.square", "SQUARE", 2):
        return x * x


def test_what_passes_between_the_parts_of_a_source_op_is_not_its_traffic():
    module = build(block, MATRIX)
    by_source, by_op = tosakit.cost(module), tosakit.cost(module, by="op")
    assert [(row.op, *counts(row)) for row in by_source.rows] == [
        ("DENSE", 1260, 440, 240, 240),
        ("RELU", 60, 0, 240, 240),
        ("SQUARE", 60, 0, 240, 240),
    ]
    assert (by_op.flops, by_op.bytes_written) == (by_source.flops, by_source.bytes_written + 240)


def test_layers_sum_their_source_ops_and_print_as_a_tree():
    cost = tosakit.cost(build(block, MATRIX), by="layer")
    assert [(row.layer, row.op, row.flops) for row in cost.rows] == [
        ("block.dense", "DENSE, RELU", 1320),
        ("block.square", "SQUARE", 60),
    ]
    assert [line[:9].rstrip() for line in str(cost).splitlines()[-4:]] == ["block", "  dense", "  square", "total"]


def test_parameters_that_layers_share_count_once():
    weights = floats(10, 10)
    cost = tosakit.cost(build(lambda x: x @ weights @ weights, MATRIX))
    assert (cost.weight_bytes_read, cost.parameter_bytes) == (800, 400)


def test_the_peak_holds_a_tensor_until_its_last_use():
    chain = tosakit.cost(build(lambda x: tosa.exp(tosa.exp(tosa.exp(x))), MATRIX))
    residual = tosakit.cost(build(lambda x: tosa.exp(tosa.exp(x)) + x, MATRIX))
    assert (chain.peak_activation_bytes, residual.peak_activation_bytes) == (2 * 240, 3 * 240)


def test_a_loop_says_how_many_trips_it_assumes():
    def body(i, x):
        return [i + 1, tosa.exp(x)]

    start = np.zeros((), np.int32)
    counted = tosakit.cost(build(lambda x: tosa.while_loop(lambda i, x: i < 7, body, [tosa.const(start), x]), MATRIX))
    unknown = tosakit.cost(build(lambda i, x: tosa.while_loop(lambda i, x: i < 7, body, [i, x]), start, MATRIX))
    assert (counted.flops, unknown.flops) == (7 * 301 + 8, 301 + 2)
    assert "counted as 7 trips" in str(counted)
    assert "counted as 1 trip: its trip count depends on the data" in str(unknown)


def test_a_conditional_counts_as_its_costlier_branch():
    def model(flag, x):
        return tosa.cond_if(flag, lambda x: [x + x], lambda x: [tosa.exp(x)], [x])

    cost = tosakit.cost(build(model, np.array(True), MATRIX))
    assert cost.flops == 300
    assert "branch with more FLOPs" in cost.assumptions[0]


@pytest.mark.parametrize("by", ["source", "layer", "op"])
def test_other_precisions_scale_bytes_and_leave_flops(by):
    full, small = tosakit.cost(DIGITS, by), tosakit.cost(DIGITS, by, weight_bytes=0.5, activation_bytes=2)
    assert small.flops == full.flops == sum(row.flops for row in full.rows)
    assert (8 * small.weight_bytes_read, 8 * small.parameter_bytes) == (full.weight_bytes_read, full.parameter_bytes)
    assert 2 * small.bytes_written == full.bytes_written
    assert 2 * small.peak_activation_bytes == full.peak_activation_bytes


def test_indices_keep_their_size_at_any_precision():
    def lookup(indices):
        with layer("table", "GATHER", 0):
            return tosa.gather(tosa.const(floats(1, 100, 8)), indices)

    module = build(lookup, np.zeros((1, 5), np.int32))
    assert counts(tosakit.cost(module, weight_bytes=1, activation_bytes=2)) == (0, 40, 20, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "kernel"}, "cannot count by 'kernel'"),
        ({"weight_bytes": 0}, "positive number"),
        ({"activation_bytes": float("nan")}, "positive number"),
        ({"by": "dispatch", "weight_bytes": 2}, "one shape and one precision"),
        ({"dims": {"x0": ("batch", 10)}}, "shapes are fixed"),
    ],
)
def test_what_cannot_be_counted_is_refused(options, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.cost(build(tosa.exp, MATRIX), **options)


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "tflm_mnist_lstm_f32", "mww_vad_v2", "ssd_mobilenet_v1_uint8"])
def test_a_published_models_flops_are_known_and_the_same_in_any_rows(name, corpus):
    module = tosakit.load(corpus / "models" / f"{name}.tflite")
    [flops] = {tosakit.cost(module, by).flops for by in ("source", "layer", "op")}
    assert flops > 0
