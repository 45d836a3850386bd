"""Whether compilation grows linearly: ResNet-50's architecture at ten times its depth, and its weights."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from benchmarks.common import compile_cost, print_table
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # the bottleneck's channels, and the number of blocks
RELU = schema.ActivationFunctionType.RELU
# The deep one is narrower, so that it has about as many weights as the original.
VARIANTS = {"ResNet-50": (1, 1.0), "10× the depth": (10, 1 / math.sqrt(7.5)), "10× the weights": (1, math.sqrt(10.5))}


def resnet(depth: int, width: float) -> Graph:
    """With `depth` times the blocks of ResNet-50, and `width` times its channels."""
    random, graph = np.random.default_rng(0), Graph()

    def conv(x: int, inputs: int, outputs: int, kernel: int, stride: int = 1, activation: int = RELU) -> int:
        shape = (outputs, kernel, kernel, inputs)
        weights = (random.random(shape, np.float32) - 0.5) / math.sqrt(math.prod(shape[1:]))
        options = schema.Conv2DOptionsT(strideW=stride, strideH=stride, fusedActivationFunction=activation)
        return graph.op("CONV_2D", [x, weights, random.random(outputs, np.float32)], options=options)

    def scaled(channels: int) -> int:
        return 8 * round(channels * width / 8)

    channels = scaled(64)
    x = conv(graph.tensor(Input(np.zeros((1, 224, 224, 3), np.float32))), 3, channels, 7, stride=2)
    x = graph.op("MAX_POOL_2D", [x], options=schema.Pool2DOptionsT(strideW=2, strideH=2, filterWidth=3, filterHeight=3))
    for stage, (inner, blocks) in enumerate(STAGES):
        for block in range(blocks * depth):
            narrow, stride = scaled(inner), 2 if stage and not block else 1
            shortcut = x if block else conv(x, channels, 4 * narrow, 1, stride, activation=0)
            y = conv(conv(x, channels, narrow, 1, stride), narrow, narrow, 3)
            y, channels = conv(y, narrow, 4 * narrow, 1, activation=0), 4 * narrow
            x = graph.op("ADD", [shortcut, y], options=schema.AddOptionsT(fusedActivationFunction=RELU))
    x = graph.op("MEAN", [x, [1, 2]], options=schema.ReducerOptionsT(keepDims=True))
    return graph.returns(conv(x, channels, 1000, 1, activation=0))


def row(name: str, depth: int, width: float) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        graph, model = resnet(depth, width), Path(folder, "resnet.tflite")
        model.write_bytes(graph.to_bytes())
        ops = len(graph.table.operators)
        del graph
        before = os.times()
        _, peak = compile_cost(model)
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        return [name, ops, f"{model.stat().st_size / 1e6:.0f}", f"{seconds:.1f}", f"{peak / 1e6:.0f}"]


def main() -> None:
    rows = [row(name, *factors) for name, factors in VARIANTS.items()]
    print_table("Scaling of compilation", ["Model", "Ops", "File, MB", "CPU seconds", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
