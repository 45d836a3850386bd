"""Writes one of the benchmarks' own models, which the name of the .tflite that is given picks."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def resnet18(image: keras.KerasTensor) -> keras.KerasTensor:
    def conv(x: keras.KerasTensor, channels: int, size: int, stride: int = 1) -> keras.KerasTensor:
        return layers.BatchNormalization()(layers.Conv2D(channels, size, stride, "same", use_bias=False)(x))

    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(conv(image, 64, 7, 2)))
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.shape[-1]
        branch = conv(layers.ReLU()(conv(x, channels, 3, stride)), channels, 3)
        x = layers.ReLU()(branch + (x if stride == 1 else conv(x, channels, 1, stride)))
    return layers.Dense(1000)(layers.GlobalAveragePooling2D()(x))


def network(name: str) -> keras.Model:
    x = keras.Input(batch_shape=(1, 4) if name == "one_layer_mlp" else (1, 224, 224, 3))
    if published := {"mobilenet_v2": "MobileNetV2", "resnet50": "ResNet50"}.get(name):
        return getattr(keras.applications, published)(input_tensor=x, weights=None, classifier_activation=None)
    return keras.Model(x, resnet18(x) if name == "resnet18" else layers.Dense(2)(x))


def write(path: Path) -> None:
    keras.utils.set_random_seed(1)
    model = network(path.stem.removesuffix("_int8"))
    data = np.random.default_rng(1).uniform(-1, 1, (4, *model.input_shape)).astype(np.float32)
    # Without real statistics, random weights leave nothing of the input by the last layer, and any output would match.
    for norm in (layer for layer in model.layers if hasattr(layer, "momentum")):
        norm.momentum = 0.0
    model(data[0], training=True)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if path.stem.endswith("_int8"):
        converter.representative_dataset = lambda: ([x] for x in data)
        converter.optimizations, converter.inference_input_type = [tf.lite.Optimize.DEFAULT], tf.int8
        converter.inference_output_type = tf.int8
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(converter.convert())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
