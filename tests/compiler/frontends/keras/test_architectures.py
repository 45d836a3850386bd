"""Real architectures agree with Keras."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.keras.agreement import assert_close, random


def calibrated(keras, model, images):
    """Random weights make the activations vanish, unless batch norm has seen data."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def test_a_subclassed_dense_layer_is_a_1x1_convolution(keras):
    class OneLayer(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, bias_initializer="random_normal")

        def call(self, x):
            return self.dense(x)

    model, x = OneLayer(), random(1, 4)
    module = tosakit.load(model, example_inputs=[x])
    assert "tosa.matmul" in str(module)
    rewritten = tosakit.optimize(module, "matmul-to-conv2d,fold-reshapes")
    ops = [op for op in rewritten.walk() if "const" not in op.name and op.results]
    assert [(op.name, op.result.shape) for op in ops] == [
        ("tosa.reshape", (1, 1, 1, 4)),
        ("tosa.conv2d", (1, 1, 1, 2)),
        ("tosa.reshape", (1, 2)),
    ]
    assert ops[1].operands[1].numpy().shape == (2, 1, 1, 4)
    np.testing.assert_array_equal(ops[1].operands[2].numpy(), model.dense.bias)
    assert_close(tosakit.compile(rewritten, passes="none")(x), model(x))


@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetB0"])
@pytest.mark.slow
def test_image_classifiers(keras, name):
    images = np.random.default_rng(0).uniform(0, 255, (5, 64, 64, 3)).astype(np.float32)
    build = getattr(keras.applications, name)
    model = build(input_shape=(64, 64, 3), weights=None, classes=10, classifier_activation=None)
    calibrated(keras, model, images[:3])
    executable = tosakit.compile(model)
    expected = model(images[3:]).numpy()
    assert np.ptp(expected, axis=0).max() > 0.01 * np.ptp(expected), "the output must depend on the image"
    assert_close(np.concatenate([executable(image[None]) for image in images[3:]]), expected)


@pytest.mark.slow
def test_recurrent_layers(keras):
    layers = {
        "lstm": keras.layers.LSTM(5),
        "gru": keras.layers.GRU(5, return_sequences=True),
        "backward_gru": keras.layers.GRU(3, go_backwards=True, reset_after=False),
        "bidirectional": keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True)),
        "simple": keras.layers.SimpleRNN(4),
    }
    inputs = keras.Input((7, 3))
    model, x = keras.Model(inputs, [layer(inputs) for layer in layers.values()]), random(2, 7, 3)
    assert_close(tosakit.compile(model, x)(x), model(x))


def test_a_transformer_block(keras):
    tokens = keras.Input((6,), dtype="int32")
    x = keras.layers.Embedding(20, 8, mask_zero=True)(tokens)
    attended = keras.layers.MultiHeadAttention(2, 4, dropout=0.5)(x, x, use_causal_mask=True)
    y = keras.layers.Dense(8, activation="gelu")(keras.layers.LayerNormalization()(x + attended))
    model, batch = keras.Model(tokens, y), np.array([[3, 9, 1, 19, 0, 0], [5, 4, 3, 2, 1, 7]], np.int32)
    assert_close(tosakit.compile(model, batch)(batch), model(batch))


def test_ops_that_the_converter_lacks(keras):
    layers, ops, inputs = keras.layers, keras.ops, keras.Input((3, 4, 5, 2))
    unit = ops.tanh(inputs[:, 0, :, :, 0]) * 0.95
    functions = [ops.erf, ops.tan, ops.arcsin, ops.arccos, ops.arctan, ops.sinh, ops.cosh, ops.arcsinh, ops.arctanh]
    outputs = [ops.stack([*(function(unit) for function in functions), ops.arccosh(unit + 2)])]
    outputs += [layers.MaxPooling3D((2, 3, 2), (1, 1, 2))(inputs), layers.AveragePooling3D(3, 2, "same")(inputs)]
    outputs += [layers.CategoryEncoding(4, "count")(ops.cast(unit[:, 0] * 2 + 2, "int32"))]
    model, x = keras.Model(inputs, outputs), random(2, 3, 4, 5, 2)
    assert_close(tosakit.compile(model, x)(x), model(x), 1e-6)


def test_mixed_precision(keras):
    layers, mixed = keras.layers, {"dtype": "mixed_float16"}
    features = [layers.Conv2D(3, 2, activation="relu", **mixed), layers.BatchNormalization(**mixed)]
    head = [layers.MaxPooling2D(**mixed), layers.Flatten(**mixed), layers.Dense(4, **mixed)]
    model, x = keras.Sequential([keras.Input((5, 5, 2)), *features, *head]), random(1, 5, 5, 2)
    assert_close(tosakit.compile(model)(x), model(x), 3e-3)
