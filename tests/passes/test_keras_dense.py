"""One Keras `Dense`, through TensorFlow's converter, ends as exactly reshape, conv2d, reshape."""

import numpy as np
import pytest

import tosakit
from tosakit.compiler.frameworks.keras import framework


def computed(module):
    return [op for op in module.walk() if op.results and op.result.constant is None]


@pytest.mark.parametrize("bias", ["zeros", "random_normal"])
def test_a_dense_layer_becomes_a_pointwise_convolution(bias):
    tf, keras = framework.load()

    class OneLayer(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, bias_initializer=bias)

        def call(self, x):
            return self.dense(x)

    model = OneLayer()
    model(np.zeros((1, 4), np.float32))
    traced = tf.function(model).get_concrete_function(tf.TensorSpec((1, 4), tf.float32))
    imported = tosakit.load(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())
    assert "tosa.matmul" in [op.name for op in computed(imported)]

    first, conv, last = computed(tosakit.optimize(imported, "matmul-to-conv2d,fold-reshapes"))
    assert [(op.name, op.operands[0].shape, op.result.shape) for op in (first, conv, last)] == [
        ("tosa.reshape", (1, 4), (1, 1, 1, 4)),
        ("tosa.conv2d", (1, 1, 1, 4), (1, 1, 1, 2)),
        ("tosa.reshape", (1, 1, 1, 2), (1, 2)),
    ]
    assert [conv.attrs[key] for key in ("stride", "dilation", "pad")] == [(1, 1), (1, 1), (0, 0, 0, 0)]
    np.testing.assert_array_equal(conv.operands[1].constant, model.dense.kernel.numpy().T.reshape(2, 1, 1, 4))
    np.testing.assert_array_equal(conv.operands[2].constant, model.dense.bias.numpy())
