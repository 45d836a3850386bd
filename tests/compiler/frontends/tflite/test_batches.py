"""A model with a batch of 1 built in takes other batches, and gives each item what LiteRT gives it alone."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import (
    Graph,
    Input,
    Output,
    State,
    assert_agree,
    compiled,
    load,
    rand,
)
from tosakit.compiler.frameworks.litert.reference import LiteRTReference

ITEM, BATCH = (1, 4, 3, 2), 3


def classifier():
    graph = Graph()
    image = graph.op("CONV_2D", [Input(rand(ITEM)), rand((5, 2, 2, 2)), rand(5)], None, schema.Conv2DOptionsT(0, 1, 1))
    return graph.returns(graph.op("FULLY_CONNECTED", [graph.op("RESHAPE", [image, [1, 60]]), rand((7, 60)), None]))


def tangled():
    """Many of these work along the first axis, where a resized model would mix the items."""
    graph = Graph()
    x, shared = graph.tensor(Input(rand(ITEM))), graph.tensor(Input(rand((4, 6))))
    rows, flat = graph.op("RESHAPE", [x, [4, 6]]), graph.op("RESHAPE", [x, [1, -1, 2]])
    return graph.returns(
        graph.op("SOFTMAX", [graph.op("RESHAPE", [x, [1, -1]])], None, schema.SoftmaxOptionsT(1.0)),
        graph.op("CONCATENATION", [rand((1, 1, 2)), flat], None, schema.ConcatenationOptionsT(1)),
        graph.op("CONCATENATION", [rows, shared], None, schema.ConcatenationOptionsT(0)),
        graph.op("SUB", [rows, graph.op("MEAN", [rows, [0]], None, schema.ReducerOptionsT(True))]),
        graph.op("MUL", [graph.op("SUM", [x, [0, 1, 2, 3]]), np.float32(2)]),
        graph.op("BATCH_MATMUL", [graph.op("TRANSPOSE", [rows, [1, 0]]), graph.op("ADD", [rows, shared])]),
        graph.op("BATCH_MATMUL", [rand((2, 4)), rows]),
        graph.op(
            "GATHER",
            [rand((6, 2)), graph.op("ARG_MAX", [rows, np.int32(1)], Output("int32"), schema.ArgMaxOptionsT(2))],
        ),
        graph.op("PAD", [graph.op("SLICE", [rows, [1, 2], [2, 3]]), [[1, 0], [0, 1]]]),
        graph.op("PAD", [graph.op("SLICE", [flat, [0, 2, 0], [1, 5, 1]]), [[0, 0], [1, 0], [0, 1]]]),
        *graph.op("TOPK_V2", [rows, np.int32(2)], [Output(), Output("int32")]),
        graph.op("NEG", [shared]),
    )


def first_columns():
    graph = Graph()
    return graph.returns(
        graph.op("STRIDED_SLICE", [Input(rand(ITEM)), [0, 0], [1, 2], [1, 1]], None, schema.StridedSliceOptionsT())
    )


@pytest.mark.parametrize("build", [classifier, tangled, first_columns])
def test_each_item_is_as_it_would_be_alone(build):
    graph, x, shapes = build(), rand((BATCH, *ITEM[1:])), {"t0": (BATCH, *ITEM[1:])}
    model, shared = graph.to_bytes(), graph.feeds[1:]
    alone = [LiteRTReference(model)(item[None], *shared) for item in x]
    expected = [(np.concatenate if ys[0].shape[:1] == (1,) else np.stack)(ys) for ys in zip(*alone, strict=True)]
    for run in (compiled(model, input_shapes=shapes), LiteRTReference(model, input_shapes=shapes)):
        for got, wanted in zip(run(x, *shared), expected, strict=True):
            assert_agree(got, wanted)


def test_layers_take_the_whole_batch_at_once():
    module = load(classifier(), input_shapes={"t0": (BATCH, *ITEM[1:])})
    products = [op.result.shape for op in module.walk() if op.name in ("tosa.conv2d", "tosa.matmul")]
    assert products == [(BATCH, 4, 3, 5), (1, BATCH, 7)]


def test_an_axis_that_the_file_calls_open_is_resized_as_in_litert():
    graph = Graph()
    graph.returns(graph.op("RESHAPE", [Input(rand((1, 4))), [1, -1, 4]]))
    graph.table.tensors[0].shapeSignature = [-1, 4]
    assert load(graph, input_shapes={"t0": (9, 4)}).signatures[0].outputs[0].shape == (1, 9, 4)


def test_items_cannot_share_state():
    graph = Graph()
    graph.returns(graph.op("ADD", [graph.op("RESHAPE", [Input(rand((1, 4))), [1, 4]]), State(rand((1, 4)))]))
    with pytest.raises(tosakit.Error, match="has state and a batch of 1 built in"):
        load(graph, input_shapes={"t0": (2, 4)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coral_mobilenet_v2_int8", "ssd_mobilenet_v1_uint8"])
def test_published_models(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    (spec,) = tosakit.load(path).signatures[0].inputs
    result = tosakit.verify(path, input_shapes={spec.name: (2, *spec.shape[1:])})
    assert result.verdict == "match", str(result)
