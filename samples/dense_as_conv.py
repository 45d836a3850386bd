"""Is a dense layer better off as a 1×1 convolution? Three questions, answered by measuring each size.

Usage: python samples/dense_as_conv.py [ROWSxINPUTSxOUTPUTS ...]. Needs the `keras` extra.
For a model of your own: tosakit compare MODEL --passes none --passes matmul-to-conv2d,fold-reshapes
"""

import sys

import keras
import numpy as np

import tosakit

SIZES = ["1x4x2", "1x256x256", "1x1024x1000", "128x768x768"]
PIPELINES = ["none", "matmul-to-conv2d,fold-reshapes"]
HEADER = ["Rows × inputs × outputs", "Back end", "Same result?", "Matmul, µs", "Conv, µs", "Conv / matmul"]
HEADER += ["Is the conv faster?", "Do the reshapes move data?"]


class OneLayer(keras.Model):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.dense = keras.layers.Dense(outputs, bias_initializer="random_normal")

    def call(self, x):
        return self.dense(x)


def answers(model: keras.Model, example: np.ndarray, backend: str) -> list[str]:
    comparison = tosakit.compare(model, example, PIPELINES, backend=backend, threads=1)
    matmul, conv = comparison.variants
    same = "bit for bit" if conv.identical else f"within {conv.error:.0e} of Keras" if comparison.ok else "NO"
    latencies = [f"{variant.seconds * 1e6:.1f}" for variant in (matmul, conv)]
    ratio = "{:.2f} ({:.2f} to {:.2f})".format(conv.ratio, *conv.ratio_interval)
    reshapes = [movement.bytes_moved for movement in conv.movements if movement.op == "tosa.reshape"]
    return [same, *latencies, ratio, conv.speed, f"{sum(reshapes)} bytes in {len(reshapes)} reshapes"]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    keras.utils.set_random_seed(0)
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    for size in sys.argv[1:] or SIZES:
        rows, inputs, outputs = map(int, size.split("x"))
        model, example = OneLayer(outputs), np.random.default_rng(0).uniform(-1, 1, (rows, inputs)).astype(np.float32)
        for backend in ("tuned", "iree"):
            print_row([size.replace("x", " × "), backend, *answers(model, example, backend)])


if __name__ == "__main__":
    main()
