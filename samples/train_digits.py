"""Train the demo's classifier, and write digits.tflite, digits_held_out.npz, digit.npy and digit.png beside this file.

Needs tosakit's `keras` extra and scikit-learn. The data is scikit-learn's copy of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent
HELD_OUT = 200


def classifier() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1"),
            layers.Conv2D(32, 3, padding="same", activation="relu", name="conv2"),
            layers.MaxPool2D(name="pool"),
            layers.Reshape((512,), name="flatten"),
            layers.Dense(32, activation="relu", name="hidden"),
            layers.Dense(10, activation="softmax", name="scores"),
        ],
        name="digits",
    )


def to_tflite(model: keras.Model) -> bytes:
    @tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 1), tf.float32, name="image")])
    def serve(image):
        return model(image)

    return tf.lite.TFLiteConverter.from_concrete_functions([serve.get_concrete_function()]).convert()


def main() -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, ..., None] / 16).astype(np.float32)
    labels = digits.target[order]

    model = classifier()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images[HELD_OUT:], labels[HELD_OUT:], epochs=20, verbose=0)
    _, accuracy = model.evaluate(images[:HELD_OUT], labels[:HELD_OUT], verbose=0)
    print(f"accuracy on {HELD_OUT} held-out images: {accuracy:.1%}")

    (FOLDER / "digits.tflite").write_bytes(to_tflite(model))
    np.savez_compressed(FOLDER / "digits_held_out.npz", images=images[:HELD_OUT], labels=labels[:HELD_OUT])
    np.save(FOLDER / "digit.npy", images[:1])
    Image.fromarray(np.rint(images[0, ..., 0] * 255).astype(np.uint8)).save(FOLDER / "digit.png")


if __name__ == "__main__":
    main()
