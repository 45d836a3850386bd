"""Quantized files, as ONNX Runtime's own tools write them."""

import logging

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import Graph, assert_agrees, floats, helper, integers, onnx

quantization = pytest.importorskip("onnxruntime.quantization")


def network(path):
    g = Graph()
    x = g.input(floats(1, 3, 10, 10), name="x")
    y = g.Relu(g.Conv(x, floats(8, 3, 3, 3) / 4, floats(8) / 4, pads=[1, 1, 1, 1]))
    y = g.Add(y, g.LeakyRelu(g.Conv(y, floats(8, 1, 3, 3) / 3, group=8, pads=[1, 1, 1, 1])))
    y = g.Concat(
        g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), g.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), axis=1
    )
    y = g.Flatten(g.GlobalAveragePool(g.Mul(y, g.Sigmoid(y))))
    y = g.MatMul(g.Gemm(y, floats(12, 16) / 4, floats(12), transB=1), floats(12, 8) / 3)
    model = g.model(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [1, 8]))
    del model.opset_import[1:]
    onnx.save(model, path)
    return path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.items = ({"x": floats(1, 3, 10, 10)} for _ in range(8))

    def get_next(self):
        return next(self.items, None)


def assert_integer_products(model):
    products = [op for op in tosakit.optimize(tosakit.load(model)).walk() if "conv" in op.name or "matmul" in op.name]
    assert {op.origin.op.removesuffix("Integer") for op in products} >= {"Conv", "MatMul"}
    assert all(op.operands[0].dtype == op.operands[1].dtype == np.int8 for op in products)


@pytest.mark.parametrize(("form", "kind", "per_channel"), [("QDQ", "QInt8", True), ("QOperator", "QUInt8", False)])
def test_static_files_run_on_integers(tmp_path, form, kind, per_channel, caplog):
    caplog.set_level(logging.ERROR)
    kinds = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType[kind])
    paths = network(tmp_path / "float.onnx"), tmp_path / "quantized.onnx"
    quantization.quantize_static(
        *paths, Calibration(), quantization.QuantFormat[form], per_channel=per_channel, **kinds
    )
    model = onnx.load(paths[1])
    assert_agrees(model, [floats(1, 3, 10, 10)], tolerance=0.02)
    assert_integer_products(model)


def test_dynamic_files_run_on_integers_and_verify(tmp_path):
    paths = network(tmp_path / "float.onnx"), tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    assert_integer_products(paths[1])
    assert tosakit.verify(paths[1])


def test_integer_products_are_exact_with_any_zero_points():
    g = Graph()
    image, rows, zero = g.input(integers("u1", 1, 4, 6, 5)), g.input(integers("u1", 2, 3, 8)), g.input(np.uint8(77))
    outputs = [
        g.ConvInteger(
            image, integers("u1", 6, 2, 3, 3), zero, np.uint8(130), group=2, pads=[1, 2, 0, 1], strides=[2, 1]
        ),
        g.ConvInteger(image, integers("u1", 2, 4, 1, 1), None, zero),
        g.MatMulInteger(rows, integers("u1", 8, 5), zero, integers("u1", 5)),
        g.MatMulInteger(rows, g.Transpose(rows, perm=[0, 2, 1]), np.uint8(3), zero),
        g.DynamicQuantizeLinear(g.input(floats(5, 40)), outputs=3),
    ]
    assert_agrees(g.model(*outputs), g.arrays, tolerance=0)


def test_onnx_runtimes_dynamic_ops():
    g = Graph()
    x, scales = g.input(floats(6, 2, 8)), np.abs(floats(2, 20)) / 200
    lstm_weights = integers("i1", 2, 8, 20, low=-64, high=64), integers("i1", 2, 5, 20, low=-64, high=64), floats(2, 40)
    grids = scales, np.zeros((2, 20), "i1"), scales[:, 0], np.zeros(2, "i1")
    q, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    outputs = [
        g.ms_DynamicQuantizeMatMul(x, integers("u1", 8, 20), scales[0], integers("u1", 20), floats(20)),
        g.ms_MatMulIntegerToFloat(q, integers("u1", 8, 20), scale, 0.01, zero, np.uint8(120)),
        g.ms_QAttention(q, integers("u1", 8, 24), floats(24), scale, 0.003, None, zero, np.uint8(128), num_heads=2),
        g.ms_DynamicQuantizeLSTM(
            x, *lstm_weights, *[None] * 4, *grids, direction="bidirectional", hidden_size=5, outputs=3
        ),
    ]
    assert_agrees(g.model(*outputs), g.arrays, tolerance=1e-4)


def test_onnx_runtimes_static_ops():
    g = Graph()
    image, zero = g.input(integers("u1", 1, 5, 4, 3)), np.uint8(120)
    x, out, window = (image, 0.02, zero), (0.03, np.uint8(100)), {"kernel_shape": [2, 2]}
    outputs = [
        g.ms_QLinearConv(*x, integers("u1", 2, 3, 2, 2), 0.003, zero, *out, np.int32([90, -7]), channels_last=1),
        g.ms_QLinearAveragePool(*x, *out, channels_last=1, **window),
        g.ms_NhwcMaxPool(image, **window),
        g.ms_QLinearSoftmax(*x, 1 / 256, np.uint8(0), axis=2, opset=11),
        g.ms_QLinearWhere(g.Less(image, zero), *x, image, 0.01, zero, *out),
    ]
    assert_agrees(g.model(*outputs), g.arrays, steps=1)


def test_weights_in_blocks_stay_compact():
    g = Graph()
    x, ids, scales = g.input(floats(3, 48)), g.input([[5, -1]]), floats(6, 3)
    sizes = {"K": 48, "N": 6, "block_size": 16}
    int4 = integers("i1", 48, 6, low=-8, high=8).astype(helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    outputs = [
        g.ms_MatMulNBits(x, integers("u1", 6, 3, 8), scales, bits=4, **sizes),
        g.ms_MatMulNBits(x, integers("u1", 6, 3, 8), scales, integers("u1", 6, 2), None, floats(6), bits=4, **sizes),
        g.ms_MatMulNBits(
            x, integers("u1", 6, 2, 32), floats(6, 2), integers("u1", 6, 2), bits=8, K=48, N=6, block_size=32
        ),
        g.MatMul(x, g.DequantizeLinear(int4, scales.T, axis=0, block_size=16)),
        g.ms_GatherBlockQuantized(int4.T.copy(), ids, scales, block_size=16),
        g.ms_GatherBlockQuantized(integers("u1", 6, 24), ids, scales, block_size=16),
    ]
    model = g.model(*outputs)
    assert_agrees(model, g.arrays)
    constants = [op.result for op in tosakit.optimize(tosakit.load(model)).walk() if op.name == "tosa.const"]
    assert max(each.size for each in constants if each.dtype.kind == "f") < 48
