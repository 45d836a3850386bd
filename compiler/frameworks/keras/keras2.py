"""An .h5 file of Keras 2, restated in the terms that Keras 3 reads rightly. Importing this loads TensorFlow."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py

from tosakit.compiler.frameworks.keras.op_layers import INPUT, TFOpLambda, function_named, keras

_CONSTANT = "_CONSTANT_VALUE"  # in place of a layer's name, before a first argument that is no tensor
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_RECURRENT = re.compile("(Simple)?RNN|GRU|LSTM|ConvLSTM.D|Bidirectional")
_OLD_HARD_SIGMOID = "keras2_hard_sigmoid"
# Options that Keras 3 refuses, and that change no result: in layers of these kinds, and in any at these values.
_UNUSED = {
    "(Depthwise|Separable)Conv.D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    "SpatialDropout.D": ("noise_shape", "trainable"),
}
_NEUTRAL = {"groups": 1, "time_major": False, "softmax_robust_masking": False}


def is_keras2(path: Path) -> bool:
    if path.is_dir() or not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return "model_config" in file.attrs and _text(file.attrs.get("keras_version", "")).startswith("2.")


def load_keras2(path: Path) -> Any:
    """Keras takes a configuration only from a file, so a copy gets the new one."""
    with tempfile.TemporaryDirectory(prefix="tosakit-") as folder:
        copy = shutil.copyfile(path, Path(folder, "model.h5"))
        with h5py.File(copy, "r+") as file:
            file.attrs["model_config"] = json.dumps(
                json.loads(_text(file.attrs["model_config"]), object_hook=_upgraded)
            )
        custom = {"TFOpLambda": TFOpLambda, _OLD_HARD_SIGMOID: _hard_sigmoid, "ManyAxes": _ManyAxes}
        return keras.saving.load_model(copy, custom, compile=False, safe_mode=True)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _hard_sigmoid(x: Any) -> Any:
    """Keras 3's has a slope of 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


class _ManyAxes:
    """Builds a layer whose `axis` is not one number, which Keras 3's reader of .h5 files would leave out."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        return getattr(keras.layers, config["kind"]).from_config(config["options"])


def _upgraded(entry: dict[str, Any]) -> dict[str, Any]:
    """Given each object of the JSON, the innermost first."""
    kind, config = entry.get("class_name"), entry.get("config")
    if not isinstance(config, dict):
        return entry
    # With a module, a layer would pass by the reader that knows Keras 2's options. A wrapped one has no other reader.
    for layer in config.get("layers", ()):
        layer.pop("module", None)
    for wrapped in (config[key] for key in ("layer", "backward_layer", "cell") if config.get(key)):
        wrapped.setdefault("module", "keras.layers")
    if kind in _OP_LAYERS:
        return _op_layer(entry)
    if kind in ("Functional", "Model"):
        _upgrade_calls(config["layers"])
    for key in ("activation", "recurrent_activation"):
        if config.get(key) == "hard_sigmoid":
            config[key] = _OLD_HARD_SIGMOID
    unused = [key for kinds, keys in _UNUSED.items() if re.fullmatch(kinds, str(kind)) for key in keys]
    for key in [*unused, *(key for key, value in _NEUTRAL.items() if config.get(key) == value)]:
        config.pop(key, None)
    axis = config.get("axis", 0)
    if not isinstance(axis, int) and not (isinstance(axis, list) and len(axis) == 1):
        options = {key: value for key, value in config.items() if key != "batch_input_shape"}
        return entry | {"class_name": "ManyAxes", "config": {"kind": kind, "options": options}}
    return entry


def _op_layer(entry: dict[str, Any]) -> dict[str, Any]:
    """Its tensors become one list of inputs, and all else part of its configuration."""
    function, [node] = entry["config"]["function"], entry["inbound_nodes"]
    function_named(function)  # refused here, since Keras would wrap the error in one of its own
    inputs: list[list[Any]] = []

    def taken(reference: list[Any]) -> dict[str, Any]:
        inputs.append(reference)
        return {"class_name": INPUT, "position": len(inputs) - 1}

    arguments = json.dumps(_call(node, taken))
    config = {"name": entry["name"], "function": function, "arguments": arguments}
    return entry | {"class_name": "TFOpLambda", "config": config, "inbound_nodes": [inputs]}


def _upgrade_calls(layers: list[dict[str, Any]]) -> None:
    """Keras 3 reads no tensor among Keras 2's named arguments, and counts the calls of an inner model from 0, not 1."""
    inner = {layer["name"] for layer in layers if _counts_from_one(layer)}

    def tensor(reference: list[Any]) -> dict[str, Any]:
        name, call, output = reference
        history = [name, call - (name in inner), output]
        return {"class_name": "__keras_tensor__", "config": {"shape": [], "dtype": "float32", "keras_history": history}}

    for layer in layers:
        nodes = (node[0] if isinstance(node, list) and len(node) == 1 else node for node in layer["inbound_nodes"])
        layer["inbound_nodes"] = [_node(layer["class_name"], *_call(node, tensor)) for node in nodes]


def _node(kind: str, first: Any, named: dict[str, Any]) -> dict[str, Any]:
    if isinstance(first, list) and _RECURRENT.fullmatch(kind):  # Keras 2 lists the first state after the sequence
        first, named = first[0], named | {"initial_state": first[1:]}
    return {"args": [first], "kwargs": named}


def _counts_from_one(layer: dict[str, Any]) -> bool:
    if layer["class_name"] != "Sequential":
        return layer["class_name"] in ("Functional", "Model")
    return any("batch_input_shape" in first["config"] for first in layer["config"]["layers"][:1])


def _call(node: Any, tensor: Callable[[list[Any]], Any]) -> tuple[Any, dict[str, Any]]:
    """The first argument and the named ones. Each part of the first is `[layer, call, output, named arguments]`."""
    named: dict[str, Any] = {}

    def converted(value: Any) -> Any:
        match value:
            case [str(name), int(), part, *rest] if name == _CONSTANT or type(part) is int:
                named.update(*rest)
                return part if name == _CONSTANT else tensor(value[:3])
            case list():
                return list(map(converted, value))
            case dict():
                return {key: converted(item) for key, item in value.items()}
        return value

    return converted(node), converted(dict(named))
