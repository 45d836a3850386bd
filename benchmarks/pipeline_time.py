"""The time of the default passes, on ResNet-50 and on chains of dense layers, where it should grow linearly."""

import time

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tosakit
from benchmarks.common import keras_model, print_table
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input

RUNS = 3
WIDTH = 16


def dense_chain(layers: int) -> bytes:
    random, graph = np.random.default_rng(0), Graph()
    x = graph.tensor(Input(np.zeros((1, WIDTH), np.float32)))
    options = schema.FullyConnectedOptionsT(fusedActivationFunction=schema.ActivationFunctionType.RELU)
    for _ in range(layers):
        weights, bias = (random.standard_normal(shape, np.float32) for shape in ((WIDTH, WIDTH), (WIDTH,)))
        x = graph.op("FULLY_CONNECTED", [x, weights, bias], options=options)
    return graph.returns(x).to_bytes()


def row(name: str, source: object) -> list[object]:
    module, times = tosakit.load(source), []
    for _ in range(RUNS):
        started = time.process_time()
        tosakit.optimize(module)
        times.append(time.process_time() - started)
    ops = sum(1 for _ in module.walk())
    return [name, ops, f"{min(times):.2f}", f"{min(times) / ops * 1e6:.0f}"]


def main() -> None:
    rows = [row("resnet50", keras_model("resnet50"))]
    rows += [row(f"{layers} dense layers", dense_chain(layers)) for layers in (500, 5000)]
    print_table(f"The default pipeline, best of {RUNS}", ["Model", "TOSA ops", "CPU seconds", "µs for each op"], rows)


if __name__ == "__main__":
    main()
