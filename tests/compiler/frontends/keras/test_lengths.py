"""One compiled size gives Keras's own result at every shorter one."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.keras.agreement import assert_close, random
from tosakit.compiler.frontends.keras import import_model
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.tosa.core import sizes


def padded(model, bounds, *axes):
    shape = tuple(sizes.named(f"n{axis}", bound) if axis in axes else bound for axis, bound in enumerate(bounds))
    return tosakit.compile(import_model(model, ImportOptions(input_shapes={"x": bounds}, lengths={"x": shape})))


def test_an_encoder_takes_any_batch_and_length(keras):
    layers, x = keras.layers, keras.Input((None, 4), name="x")
    h = layers.Conv1D(8, 3, strides=2, padding="same", activation="gelu")(x)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 4)(h, h, use_causal_mask=True))
    h = layers.Conv1D(4, 3, dilation_rate=2, padding="causal")(h)
    model = keras.Model(x, [h[..., None, 1:][:, -1], layers.Dense(3)(layers.GlobalAveragePooling1D()(h))])
    run = padded(model, (3, 12, 4), 0, 1)
    for shape in [(3, 12, 4), (1, 1, 4), (2, 7, 4), (5, 4, 4)]:
        assert_close(run(random(*shape)), model(random(*shape)))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(1,), (0, 1)])
def test_a_bidirectional_lstm_starts_at_the_true_end(keras, axes):
    layers = keras.layers
    stack = [layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(4)]
    model = keras.Sequential([keras.Input((None, 2), name="x"), *stack])
    run = padded(model, (2, 9, 2), *axes)
    for shape in [(2, 9, 2), (2, 1, 2), (1 if 0 in axes else 2, 6, 2)]:
        assert_close(run(random(*shape)), model(random(*shape)))


@pytest.mark.slow
def test_an_image_of_any_size(keras):
    layers = keras.layers
    stack = [layers.Conv2D(4, 3, 2, "same"), layers.MaxPooling2D(padding="same"), layers.UpSampling2D()]
    stack += [layers.Conv2DTranspose(2, 3, 2, "same"), layers.UpSampling2D(interpolation="bilinear")]
    model = keras.Sequential([keras.Input((None, None, 3), name="x"), *stack])
    run = padded(model, (1, 12, 10, 3), 1, 2)
    for shape in [(1, 12, 10, 3), (1, 5, 8, 3), (1, 1, 3, 3)]:
        assert_close(run(random(*shape)), model(random(*shape)))


def test_a_detector_returns_its_true_number_of_boxes(tf):
    @tf.function
    def detect(corners, scores):
        boxes = tf.boolean_mask(tf.concat([corners, corners + 2], 1), scores > 0)
        return tf.gather(boxes, tf.image.non_max_suppression(boxes, tf.boolean_mask(scores, scores > 0), 10, 0.3))

    run, counts = tosakit.compile(detect, [random(20, 2), random(20)]), set()
    for seed, shift in enumerate([0, -1, -9]):
        inputs = random(20, 2, seed=seed), random(20, seed=seed) + shift
        np.testing.assert_array_equal(run(*inputs), detect(*inputs).numpy(), strict=True)
        counts.add(len(run(*inputs)))
    assert 0 in counts and max(counts) > 1
