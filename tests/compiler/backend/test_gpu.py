"""GPU targets: each compiles, and Vulkan runs."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests import models
from tests.compiler.frontends.tflite.flatbuffer import Const, Graph, Input, Output
from tests.environment import DIGIT, DIGITS, unavailable
from tosakit.runtime import devices


@functools.cache
def quantized_network():
    """A convolution, a depthwise one, a residual add and a pool, in int8."""
    graph, random = Graph(), np.random.default_rng(0)

    def weights(*shape, axis):
        scales = random.uniform(0.001, 0.004, 8)
        bias = Const(random.integers(-999, 999, 8, np.int32), scales * 0.5)
        return Const(random.integers(-127, 128, shape, np.int8), scales, axis=axis), bias

    x = graph.tensor(Input(np.zeros((1, 6, 6, 3), np.int8), 0.5, -3))
    step = {"strideW": 1, "strideH": 1}
    x = graph.op("CONV_2D", [x, *weights(8, 3, 3, 3, axis=0)], Output("int8", 0.5, 5), schema.Conv2DOptionsT(**step))
    options = schema.DepthwiseConv2DOptionsT(depthMultiplier=1, **step)
    y = graph.op("DEPTHWISE_CONV_2D", [x, *weights(1, 3, 3, 8, axis=3)], Output("int8", 0.3, -9), options)
    y = graph.op("ADD", [x, y], Output("int8", 0.7, 2), schema.AddOptionsT())
    window = schema.Pool2DOptionsT(strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    return graph.returns(graph.op("AVERAGE_POOL_2D", [y], Output("int8", 0.7, 2), window)).to_bytes()


def open_device():
    devices.device_for("vulkan", 1)


def first_of_two_calls(path, image):
    executable = tosakit.load_executable(path)
    scores = executable(image)
    executable(-image)
    return scores


def verified(model):
    result = tosakit.verify(model, target="vulkan")
    return result.verdict, result.outputs[0].error, result.warnings


@pytest.fixture(scope="module")
def on_vulkan():
    """Calls a function in another process: Mesa's driver spins two threads for as long as a device is open."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            process.submit(open_device).result()
        except tosakit.Error as error:
            unavailable(str(error))
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_vulkan_runs_a_float_model_from_a_file(on_vulkan, tmp_path):
    tosakit.compile(DIGITS, target="vulkan").save(tmp_path / "m.vmfb")
    image = np.load(DIGIT)
    scores = on_vulkan(first_of_two_calls, tmp_path / "m.vmfb", image)
    np.testing.assert_allclose(scores, models.litert(DIGITS.read_bytes())(image)[0], rtol=1e-3)


def test_vulkan_runs_an_int8_model_exactly(on_vulkan):
    assert on_vulkan(verified, quantized_network()) == ("match", 0, ())


def test_vulkan_keeps_state(on_vulkan):
    assert on_vulkan(verified, models.accumulator())[0] == "match"


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.convolutions(size=4, channels=4), quantized_network()], ids=["float", "int8"])
@pytest.mark.parametrize(("target", "code"), [("cuda", "cuda-nvptx"), ("rocm", "gfx90a"), ("metal", "metal-msl")])
def test_the_others_compile_to_their_own_code(target, code, model, tmp_path):
    tosakit.compile(model, target=target).save(tmp_path / "m.vmfb")
    assert code.encode() in (tmp_path / "m.vmfb").read_bytes()


def test_a_missing_gpu_is_named():
    with pytest.raises(tosakit.Error, match=r"no usable absent device.*--target host"):
        devices.device_for("absent", 1)
