"""Modules and listings that several tests read."""

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec

AWKWARD_NAME = 'tosa.add %0 "é" \\22 // {,}\n'

# One dense layer as TensorFlow 2.18 printed it. It takes [[1, 2, 3, 4]] to [[3, -1.5]].
OLD_DENSE_LAYER = """\
module {
  func.func @main(%arg0: tensor<1x4xf32> {ml_program.identifier = "x"})
      -> (tensor<1x2xf32> {ml_program.identifier = "y"}) {
    %b = "tosa.const"() <{value = dense<[0.5, -0.5]> : tensor<2xf32>}> : () -> tensor<2xf32>
    %w = "tosa.const"() <{value = dense<[[[[0.25, 0.25, 0.25, 0.25]]], [[[1.0, -1.0, 0.0, 0.0]]]]>
      : tensor<2x1x1x4xf32>}> : () -> tensor<2x1x1x4xf32>
    %0 = tosa.reshape %arg0 {new_shape = array<i64: 1, 1, 1, 4>} : (tensor<1x4xf32>) -> tensor<1x1x1x4xf32>
    %1 = tosa.conv2d %0, %w, %b {dilation = array<i64: 1, 1>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>}
      : (tensor<1x1x1x4xf32>, tensor<2x1x1x4xf32>, tensor<2xf32>) -> tensor<1x1x1x2xf32>
    %2 = tosa.reshape %1 {new_shape = array<i64: 1, 2>} : (tensor<1x1x1x2xf32>) -> tensor<1x2xf32>
    return %2 : tensor<1x2xf32>
  }
}
"""


def varied_module():
    """State, control flow, unsigned quantized ends, int48, bools, enums, and a name that looks like MLIR."""
    module, rng = Module(), np.random.default_rng(0)
    state = module.variable("total", np.ones(2, np.float32))
    inputs = [TensorSpec(AWKWARD_NAME, (1, 4, 4, 2), np.float32), TensorSpec("tosa", (1, 2, 2, 1), np.uint8, 0.1, 200)]
    with module.function("serve", inputs) as function:
        image, pixels = function.arguments
        with Origin(AWKWARD_NAME, "CONV_2D", 0, "model.py", 12).location():
            image = tosa.conv2d(image, rng.normal(size=(3, 3, 3, 2)), [1, 2, 3], stride=2, pad="same")
            image = tosa.resize(tosa.clamp(image, 0, 6), (3, 3), (2, 1, 2, 1), mode="BILINEAR").transpose(0, 3, 1, 2)
            image = tosa.select(rng.random((3, 3)) < 0.5, image, -np.inf)
        with Origin("wide", "CONV_2D", 1).location():
            wide = tosa.rescale(pixels, 1 << 30, 24, np.int16, input_zp=200, input_unsigned=True)
            wide = tosa.conv2d(wide, np.full((2, 1, 1, 1), 3, np.int8), np.array([-5, 70]))
            pixels = tosa.rescale(wide, 1 << 14, 22, np.int8)
            pixels = tosa.rescale(pixels, 1 << 30, 30, np.uint8, output_zp=128, output_unsigned=True)
        with Origin("loop", "WHILE", 2).location():
            total = state.read()
            state.write(total + 1)
            (grown,) = tosa.while_loop(lambda x: tosa.reduce_sum(x) < 10, lambda x: [x * 3], [total])
            (grown,) = tosa.cond_if(tosa.reduce_sum(total) < 3, lambda x: [x + 1], lambda x: [-x], [grown])
        with Origin("pick", "GATHER", 3).location():
            picked = tosa.take(np.arange(9, dtype=np.float32), pixels.reshape(-1) >> 4)
        outputs = [TensorSpec(name, (), np.float32) for name in ("image", "grown", "picked")]
        function.returns([image, grown, picked, pixels], [*outputs, TensorSpec("pixels", (), np.uint8, 0.25, 128)])
    return module


def varied_inputs():
    image = np.random.default_rng(1).normal(size=(1, 4, 4, 2)).astype(np.float32)
    return [image, np.array([0, 130, 200, 255], np.uint8).reshape(1, 2, 2, 1)]
