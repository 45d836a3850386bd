"""What TensorFlow's converter lacks or gets wrong, against Keras itself."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.keras.agreement import assert_close, random
from tosakit.compiler.frameworks.keras.reference import KerasReference
from tosakit.compiler.frontends.keras.substitutes import fences


def assert_agrees(tf, function, *inputs, tolerance=1e-5):
    assert_close(
        tosakit.compile(tf.function(function), inputs)(*inputs), function(*map(tf.constant, inputs)), tolerance
    )


def misfused(tf, a, b, cube):
    normalize = tf.math.l2_normalize
    in_a_loop = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.nn.relu(y @ a[:, :4]) - 1), (0, a[:, 4:]))[1]
    in_a_branch = tf.cond(a[0, 0] < 9, lambda: tf.nn.relu6(a @ b), lambda: a[:, :5])
    normalized = [normalize(cube), normalize(cube, 1), normalize(cube, (1, 2)), normalize(cube * 1e-3, -1, 1e-4)]
    return [tf.nn.relu(a @ b), tf.nn.relu(a @ b + np.arange(5.0)), in_a_loop, in_a_branch, *normalized]


def test_what_the_converter_fuses_wrongly_even_in_a_saved_model(tf, tmp_path):
    inputs, model = (random(4, 8), random(8, 5), random(2, 3, 5)), tf.Module()
    model.call = tf.function(lambda a, b, cube: misfused(tf, a, b, cube), [tf.TensorSpec(x.shape) for x in inputs])
    tf.saved_model.save(model, tmp_path, model.call)
    assert_close(tosakit.compile(tmp_path)(*inputs), model.call(*inputs), 1e-5)


@pytest.mark.slow
def test_recurrent_layers_that_were_saved_with_an_open_batch(keras, tmp_path):
    layers = keras.layers
    model = keras.Sequential([keras.Input((None, 3), name="x"), layers.LSTM(4, return_sequences=True), layers.GRU(2)])
    model.export(tmp_path, verbose=False)
    x = random(2, 5, 3)
    assert_close(tosakit.compile(tmp_path, input_shapes={"x": x.shape})(x), model(x))


def test_the_next_fault_names_its_layer(keras, tf, monkeypatch):
    monkeypatch.setattr(fences, "_fenced", lambda x: None)
    layers, x = keras.layers, keras.Input((3, 5), 2)
    sound = layers.Dense(2, name="beside")(x)
    faulty = layers.Lambda(lambda y: tf.math.l2_normalize(tf.transpose(y * 0.5)), name="unit")(
        layers.Dense(5, name="before")(x)
    )
    model = keras.Model(x, [layers.Dense(2, name="after")(faulty), layers.ReLU()(sound)])
    with pytest.raises(
        tosakit.Error, match=r"changes what the model computes, first in the layer 'unit'.*output 'after'"
    ):
        tosakit.load(model)
    with pytest.raises(tosakit.Error, match=r"first in the op 'Relu'"):
        tosakit.load(tf.function(lambda a, b: tf.nn.relu(a @ b) * 3 + 1), [random(4, 8), random(8, 5)])


def test_a_model_that_rounding_alone_changes_is_not_refused(tf):
    tosakit.load(tf.function(lambda x: tf.sin(tf.exp(tf.nn.softmax(x) * 40 + 14))), [random(4, 50)])


def test_a_model_that_seeded_inputs_cannot_check_says_so(tf):
    with pytest.warns(UserWarning, match="unchecked.*tosakit verify"):
        tosakit.load(tf.function(lambda i: tf.gather([1.0, 2.0], i - 5)), [np.int32([5, 6])])
    with pytest.warns(UserWarning, match="NaN or infinity"):
        tosakit.load(tf.function(lambda x: tf.math.is_finite(x / tf.nn.relu(x))), [random(4, 5)])


def test_values_far_from_one(tf):
    x = np.float32([-200, -89, -30, -1e-3, -1e-20, 0, 1e-20, 1e-6, 0.09, 0.11, 5, 9, 89, 200, 1e30])
    names = ["softplus", "log_sigmoid", "expm1", "sinh", "cosh", "asinh", "erf", "erfc"]
    functions = [*(getattr(tf.math, name) for name in names), lambda x: tf.math.log1p(abs(x))]
    functions += [lambda x: tf.where(x > 0, x, -np.inf)]
    function = tf.function(lambda x: tf.stack([function(x) for function in functions]))
    np.testing.assert_allclose(tosakit.compile(function, [x])(x), function(x), rtol=1e-5, atol=1e-37)


@pytest.mark.slow
def test_every_kind_of_resize_and_patches(keras, tf):
    def resized(x):
        methods = ["bicubic", "lanczos3", "gaussian", "area"]
        larger = [tf.image.resize(x, (11, 9), method) for method in methods]
        smaller = [tf.image.resize(x, (3, 2), method, antialias=True) for method in ("bilinear", "bicubic")]
        patches = [
            tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], pad) for pad in ("SAME", "VALID")
        ]
        return [*larger, *smaller, *patches, keras.layers.UpSampling2D((2, 3), interpolation="bicubic")(x)]

    assert_agrees(tf, resized, random(2, 7, 5, 3))


@pytest.mark.slow
def test_signals_there_and_back(keras, tf):
    def signals(x):
        spectrum = tf.signal.stft(x, 64, 16)
        masked = spectrum * tf.cast(tf.sigmoid(abs(spectrum)), tf.complex64)
        polar = tf.complex(abs(spectrum) + 1, 0.0) * tf.exp(tf.complex(0.0, tf.math.real(spectrum)))
        uneven = keras.ops.stft(x, 40, 10, 50)
        return [
            *(tf.signal.inverse_stft(z, 64, 16) for z in (masked, polar)),
            keras.ops.istft(uneven, 40, 10, 50),
            tf.signal.irfft(tf.complex(x[:, :9], x[:, 9:18]), [15]),
            abs(tf.signal.rfft(x[:, :30])),
            tf.signal.overlap_and_add(tf.reshape(x, (1, 2, 5, 32)), 12),
            tf.math.cumprod(x[:, :7], 1),
            tf.math.cumprod(x[:, :7], -1, exclusive=True, reverse=True),
        ]

    assert_agrees(tf, signals, random(2, 160))


@pytest.mark.parametrize(("mode", "bytes_each"), [("int8", 1), ("int4", 0.5)])
@pytest.mark.slow
def test_quantized_weights_stay_small(keras, tmp_path, mode, bytes_each):
    layers = keras.layers
    heads = layers.EinsumDense("abc,cde->abde", (None, 4, 64))
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(256, 256), layers.Dense(256), heads])
    model.quantize(mode)
    module, tokens = tosakit.load(model), np.int32([[7, 255, 0]])
    module.save(tmp_path / "m.mlirbc")
    assert (tmp_path / "m.mlirbc").stat().st_size < 1.3 * bytes_each * 3 * 256 * 256
    assert_close(tosakit.compile(module)(tokens), model(tokens), 1e-3)


def test_fourier_transforms_of_any_length_take_no_matrix(tf):
    @tf.function
    def spectra(x):
        z, square = tf.complex(x, x[::-1]), tf.reshape(tf.complex(x[:, :16], 1.0), (1, 4, 8))
        results = [tf.signal.rfft(x), tf.signal.ifft(z), tf.signal.fft2d(square)]
        return [part(y) for y in results for part in (tf.math.real, tf.math.imag)]

    x = random(2, 600)
    module = tosakit.load(spectra, [x])
    assert max(op.operands[0].shape[-1] for op in module.walk() if op.name == "tosa.matmul") == 8
    assert_close(tosakit.compile(module)(x), spectra(x))


def test_tensorflow_is_its_own_float64(keras):
    layers = keras.layers
    stack = [layers.GRU(3), layers.Rescaling(1.0, 3e4), layers.Rescaling(1.0, -3e4)]
    model, x = keras.Sequential([keras.Input((4, 2)), *stack]), random(1, 4, 2)
    [wide] = KerasReference(model).in_float64()(x)
    assert wide.dtype == np.float64 and abs(wide - model(x).numpy()).max() > 1e-4
    np.testing.assert_allclose(wide, stack[0](x), atol=1e-6)


def test_a_call_fails_where_tensorflow_raises(tf):
    @tf.function
    def model(x, ids):
        tf.debugging.assert_less(x, 5.0, name="small")
        for _ in tf.range(ids[0] + 1):
            tf.Assert(x[0] > -9, [x], name="in_loop")
            x = x * 2
        return tf.debugging.check_numerics(x, "x", name="finite") + tf.gather([1.0, 2.0], ids)

    x, ids = np.float32([1, 2]), np.int32([1, 0])
    run = tosakit.compile(model, [x, ids])
    assert_close(run(x, ids), model(x, ids))
    for bad, complaint in [([1, 6], "small"), ([-5, 1], "in_loop"), ([1, -3e38], "finite")]:
        with pytest.raises(tosakit.Error, match=f"assertion '.*{complaint}.*' does not hold"):
            run(np.float32(bad), ids)
    with pytest.raises(tosakit.Error, match="an index is outside 0 to 1"):
        run(x, np.int32([0, 2]))
