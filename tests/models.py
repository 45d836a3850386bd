"""Small .tflite models for the tests of the runtime and the commands, and LiteRT to check them with."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.flatbuffer import Const, Graph, Input, Output
from tosakit.compiler.frameworks.litert.reference import LiteRTReference


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def litert(model, **options):
    return LiteRTReference(model, **options)


def convolutions(size=24, channels=32):
    """Two layers, with enough work for several threads."""
    graph = Graph()
    x = graph.tensor(Input(uniform(1, size, size, channels)), "image")
    options = schema.Conv2DOptionsT(strideW=1, strideH=1)
    for seed in (1, 2):
        weight = uniform(channels, 2, 2, channels, seed=seed) / 8
        x = graph.op("CONV_2D", [x, weight, np.zeros(channels, np.float32)], options=options, layer=f"conv{seed}")
    return graph.returns(x).to_bytes()


def quantized_dense(features=8, classes=6):
    """int8 throughout, from `levels` at scale 0.5 and zero point -3 to `scores`."""
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.tensor(Input(np.zeros((1, features), np.int8), 0.5, -3), "levels")
    weight = Const(random.integers(-127, 128, (classes, features), np.int8), 0.01)
    bias = Const(random.integers(-500, 500, classes, np.int32), 0.005)
    options = schema.FullyConnectedOptionsT()
    y = graph.op("FULLY_CONNECTED", [x, weight, bias], Output("int8", 1.5, 7), options, layer="scores")
    return graph.returns(y).to_bytes()


def accumulator():
    """The signature `add` adds `x` to a variable and returns the sum; `scaled` returns the variable times `factor`."""

    def variable(graph):
        return graph.op("VAR_HANDLE", [], Output("resource"), schema.VarHandleOptionsT(sharedName="total"))

    def read(graph, handle):
        return graph.op("READ_VARIABLE", [handle], Output(shape=(3,)))

    add = Graph()
    scaled, start = Graph(add), Graph(add)
    start.op("ASSIGN_VARIABLE", [variable(start), np.array([10, 20, 30], np.float32)], [])
    for graph in (add, scaled):
        graph.op("CALL_ONCE", [], [], schema.CallOnceOptionsT(initSubgraphIndex=start.index))
    x, handle = add.tensor(Input(np.zeros(3, np.float32)), "add_x:0"), variable(add)
    total = add.op("ADD", [read(add, handle), x], Output(shape=(3,)))
    add.op("ASSIGN_VARIABLE", [handle, total], [])
    add.returns(total).signature("add", {"x": x}, {"total": total})
    factor = scaled.tensor(Input(np.zeros(1, np.float32)), "scaled_factor:0")
    product = scaled.op("MUL", [read(scaled, variable(scaled)), factor], Output(shape=(3,)))
    scaled.returns(product).signature("scaled", {"factor": factor}, {"product": product})
    return add.to_bytes()


def custom(name):
    """One custom op, from a float32[2] to another."""
    graph = Graph()
    return graph.returns(graph.op(name, [Input(uniform(2))], Output(shape=(2,)))).to_bytes()
