"""The oddities of files in the wild, each against LiteRT or against the same model written plainly."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, FoldedSuite, Graph, Input, Output, load, rand

SPARSE = np.float32([[1, 0, 2, 3], [0, 4, 0, 0], [0, 0, 0, 0], [0, 0, 5, 6]])


def dense_level(size):
    return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)


def compressed_level(segments, indices):
    kind, vector = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT
    return schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, kind, vector(segments), kind, vector(indices))


def densify(stored, order, blocked, levels):
    def case(graph):
        index = graph.tensor(stored)
        graph.table.tensors[index].shape = list(SPARSE.shape)
        graph.table.tensors[index].sparsity = schema.SparsityParametersT(order, blocked, levels)
        return [graph.op("DENSIFY", [index], Output(stored.dtype))]

    return case


ROWS = [dense_level(4), compressed_level([0, 3, 4, 4, 6], [0, 2, 3, 1, 2, 3])]
COLUMNS = [dense_level(4), compressed_level([0, 1, 2, 4, 6], [0, 1, 0, 3, 0, 3])]
BLOCKS = [dense_level(2), compressed_level([0, 2, 3], [0, 1, 1]), dense_level(2), dense_level(2)]
test_sparse = FoldedSuite(
    {
        "rows": densify(SPARSE[SPARSE != 0], [0, 1], None, ROWS),
        "rows-float16": densify(SPARSE[SPARSE != 0].astype(np.float16), [0, 1], None, ROWS),
        "columns": densify(SPARSE.T[SPARSE.T != 0], [1, 0], None, COLUMNS),
        "blocks-int8": densify(np.int8([1, 0, 0, 4, 2, 3, 0, 0, 0, 0, 5, 6]), [0, 1, 2, 3], [0, 1], BLOCKS),
    }
).test


def fine_and_coarse(op):
    inputs = [Input(rand(512, "int16", -8000, 8000, seed), 2.0**power) for seed, power in enumerate((-12, -9))]
    return Case(op, inputs, [Output("int16", 2.0**-9)])


test_without_an_options_table = FoldedSuite({op: fine_and_coarse(op) for op in ("ADD", "SUB")}).test


def depthwise():
    """Tensors 0 to 3 are the input, the weights, the bias and the output."""
    graph, scales = Graph(), [0.01, 0.02, 0.03]
    weight, bias = Const(rand((1, 2, 2, 3), "int8"), scales, axis=3), Const(rand(3, "int32"), scales)
    inputs, options = [Input(rand((1, 4, 4, 3), "int8"), 1.0), weight, bias], schema.DepthwiseConv2DOptionsT(0, 1, 1, 1)
    return graph.returns(graph.op("DEPTHWISE_CONV_2D", inputs, Output("int8", 0.5, shape=(1, 4, 4, 3)), options))


def only_the_old_opcode_field(graph):
    graph.model.operatorCodes[0].builtinCode = 0


def an_unused_custom_opcode(graph):
    graph.model.operatorCodes.append(schema.OperatorCodeT(schema.BuiltinOperator.CUSTOM, "Unknown"))


def a_wrong_recorded_shape(graph):
    graph.table.tensors[3].shape = [1, 9]


def a_bias_with_its_filters_axis(graph):
    graph.table.tensors[2].quantization.quantizedDimension = 3


def an_appended_zip(graph):
    file = io.BytesIO(graph.to_bytes())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\r\ndog\r\n")
    return file.getvalue()


def a_buffer_by_offset(graph):
    weights = graph.model.buffers[1].data.tobytes()
    graph.model.buffers[1] = schema.BufferT(offset=4097, size=len(weights))
    return graph.to_bytes().ljust(4097, b"\0") + weights


def a_buffer_longer_than_its_tensor(graph):
    graph.model.buffers[1].data = np.pad(graph.model.buffers[1].data, (0, 5))


@pytest.mark.parametrize(
    "oddity",
    [
        only_the_old_opcode_field,
        an_unused_custom_opcode,
        a_wrong_recorded_shape,
        a_bias_with_its_filters_axis,
        an_appended_zip,
        a_buffer_by_offset,
        a_buffer_longer_than_its_tensor,
    ],
)
def test_an_oddity_changes_nothing(oddity):
    graph = depthwise()
    assert str(load(oddity(graph) or graph)) == str(load(depthwise()))


def test_missing_and_duplicate_names_are_made_distinct():
    graph = Graph()
    inputs = [graph.tensor(Input(SPARSE), "x") for _ in range(3)]
    graph.table.tensors[2].name = None
    total = graph.op("ADD_N", inputs, layer='%y "é"\n')
    (signature,) = load(graph.returns(total, total)).signatures
    assert [x.name for x in signature.inputs] == ["x", "x_1", "tensor_2"]
    assert [y.name for y in signature.outputs] == ['%y "é"\n', '%y "é"\n_1']
