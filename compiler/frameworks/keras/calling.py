"""How a model is called: its inputs, flat and in Keras's order, and the names of its outputs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tosakit.compiler.frameworks.keras import framework
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError, UsageError


@dataclass(frozen=True)
class Input:
    """None stands for a dynamic size, or an unknown rank."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


@dataclass(frozen=True)
class Convention:
    """`call` takes one tensor for each input, and returns the outputs by name, in order."""

    name: str
    inputs: list[Input]
    call: Callable[..., dict[str, Any]]


def convention_of(
    model: Any, examples: Any, input_shapes: Mapping[str, Sequence[int]], signature: str | None
) -> Convention:
    if getattr(model, "signatures", None):
        return _sized_like(_of_saved_model(model, signature), examples)
    if signature not in (None, "main"):
        raise UsageError(f"only a SavedModel has signatures, so there is no {signature!r}")
    if not callable(model):
        raise UnsupportedError("the model has no signature and cannot be called; export it with a signature")
    if getattr(model, "inputs", None):
        return _sized_like(_of_functional(model), examples)
    return _of_subclassed(model, examples, input_shapes)


def static_inputs(inputs: Sequence[Input], input_shapes: Mapping[str, Sequence[int]]) -> list[TensorSpec]:
    """A dynamic batch is 1 unless `input_shapes` says otherwise."""
    names = [item.name for item in inputs]
    if unknown := [name for name in input_shapes if name not in names]:
        raise UsageError(f"the model has no input {unknown[0]!r}; it has {', '.join(map(repr, names))}")
    specs = []
    for item in inputs:
        if item.name in input_shapes:
            shape = tuple(input_shapes[item.name])
        elif item.shape is None or None in item.shape[1:]:
            raise UsageError(
                f"the input {item.name!r} has the dynamic shape {item.shape}; "
                f"give --input-shape {item.name}=..., input_shapes or example_inputs"
            )
        else:
            shape = tuple(1 if size is None else size for size in item.shape)
        if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", item.dtype):
            raise UnsupportedError(f"the input {item.name!r} is {item.dtype}, and tosakit takes only numbers and bools")
        if min(shape, default=1) < 1:
            raise UsageError(f"the input {item.name!r} cannot have the shape {list(shape)}")
        limits.check_shape(shape)
        specs.append(TensorSpec(item.name, shape, np.dtype(item.dtype)))
    return specs


def _of_functional(model: Any) -> Convention:
    _, keras = framework.load()
    structure = getattr(model, "input", model.inputs[0] if len(model.inputs) == 1 else model.inputs)
    names = _leaf_names(structure, "input") if isinstance(structure, Mapping) else [x.name for x in model.inputs]

    def call(*tensors: Any) -> dict[str, Any]:
        outputs = model(keras.tree.pack_sequence_as(structure, tensors), training=False)
        return _by_name(outputs, None if isinstance(outputs, Mapping) else getattr(model, "output_names", None))

    return Convention("main", [_declared(name, x) for name, x in zip(names, model.inputs, strict=True)], call)


def _of_saved_model(model: Any, signature: str | None) -> Convention:
    tf, _ = framework.load()
    keys = sorted(model.signatures, key=lambda key: key != "serving_default")
    if signature is not None and signature not in keys:
        raise UsageError(f"the model has no signature {signature!r}; it has {', '.join(map(repr, keys))}")
    key = signature or keys[0]
    function = model.signatures[key]
    specs = function.structured_input_signature[1]
    # A signature sorts its inputs by name. Keras also saves the function itself, which still has them in order.
    endpoint = getattr(model, "serve" if key == "serving_default" else key, None)
    ordered = [getattr(spec, "name", "") for spec in tf.nest.flatten(getattr(endpoint, "input_signature", None))]
    names = ordered if len(ordered) == len(specs) and set(ordered) == set(specs) else sorted(specs, key=_natural)

    def call(*tensors: Any) -> dict[str, Any]:
        outputs = function(**dict(zip(map(str, names), tensors, strict=True)))
        return {name: outputs[name] for name in sorted(outputs, key=_natural)}

    return Convention(key, [_declared(str(name), specs[name]) for name in names], call)


def _of_subclassed(model: Any, examples: Any, input_shapes: Mapping[str, Sequence[int]]) -> Convention:
    """Also for a lone layer and for a function of TensorFlow's tensors."""
    _, keras = framework.load()
    is_layer = hasattr(model, "call")
    parameters = inspect.signature(model.call if is_layer else model).parameters.values()
    required = [item.name for item in parameters if item.default is item.empty and item.kind < item.VAR_POSITIONAL]
    required = [name for name in required if name != "training"]
    arguments = _arguments(required, _stand_ins(model, input_shapes) if examples is None else examples)
    names = [
        name
        for position, argument in enumerate(arguments)
        for name in _leaf_names(argument, required[position] if position < len(required) else f"input_{position}")
    ]
    if examples is None and len(input_shapes) == len(names) and not set(input_shapes) & set(names):
        names = list(input_shapes)  # such a model has no names of its own
    inputs = [_declared(name, x) for name, x in zip(_distinct(names), keras.tree.flatten(arguments), strict=True)]
    if is_layer and model.compute_dtype != "float64":  # Keras narrows NumPy's default type too
        inputs = [replace(item, dtype="float32") if item.dtype == "float64" else item for item in inputs]

    def call(*tensors: Any) -> dict[str, Any]:
        settings = {"training": False} if is_layer else {}
        return _by_name(model(*keras.tree.pack_sequence_as(arguments, tensors), **settings))

    return Convention("main", inputs, call)


def _stand_ins(model: Any, input_shapes: Mapping[str, Sequence[int]]) -> Any:
    """Float inputs of the shapes given, or else of the shape that the model was built with."""
    tf, _ = framework.load()
    built: dict[str, Any] = getattr(model, "get_build_config", dict)() or {}
    shapes: list[Any] = list(input_shapes.values()) or [built.get("input_shape")]
    if not all(isinstance(shape, Sequence) and all(isinstance(n, int | None) for n in shape) for shape in shapes):
        raise UsageError("this model does not declare its inputs; give example_inputs, or --input-shape x=1x4")
    return [tf.TensorSpec(shape, "float32") for shape in shapes]


def _arguments(required: Sequence[str], examples: Any) -> list[Any]:
    """`call(self, a, b)` takes the examples one by one, and `call(self, inputs)` takes them together."""
    if isinstance(examples, Mapping):
        by_keyword = set(examples) == set(required)
        return [examples[name] for name in required] if by_keyword else [dict(examples)]
    if isinstance(examples, list | tuple) and (len(examples) == 1 or len(required) > 1):
        return list(examples)
    return [examples]


def _sized_like(convention: Convention, examples: Any) -> Convention:
    """Examples give the shapes. The dtypes stay the model's."""
    if examples is None:
        return convention
    _, keras = framework.load()
    if isinstance(examples, list | tuple) and len(examples) == 1:
        examples = examples[0]
    names = [item.name for item in convention.inputs]
    if isinstance(examples, Mapping):
        arrays = [examples[name] for name in names] if set(examples) == set(names) else []
    else:
        arrays = keras.tree.flatten(examples)
    if len(arrays) != len(names):
        raise UsageError(f"example_inputs must have one array for each of the inputs {', '.join(map(repr, names))}")
    inputs = [replace(item, shape=tuple(np.shape(x))) for item, x in zip(convention.inputs, arrays, strict=True)]
    return replace(convention, inputs=inputs)


def _declared(name: str, tensor: Any) -> Input:
    if not hasattr(tensor, "shape"):
        raise UsageError(f"the example for {name!r} is a {type(tensor).__name__}; give NumPy arrays")
    shape = None if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)
    return Input(name, shape, str(getattr(tensor.dtype, "name", tensor.dtype)))


def _by_name(outputs: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    _, keras = framework.load()
    tensors = keras.tree.flatten(outputs)
    names = names if names and len(names) == len(tensors) else _leaf_names(outputs, "output")
    return {name: y for name, y in zip(_distinct(names), tensors, strict=True) if y is not None}


def _leaf_names(structure: Any, stem: str) -> list[str]:
    """A dict's keys, or else the stem and a position."""
    _, keras = framework.load()
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    return ["_".join(map(str, path if isinstance(structure, Mapping) else (stem, *path))) for path in paths]


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        while name in taken:
            name = f"{name}_{position}"
        taken[name] = None
    return list(taken)


def _natural(name: str) -> list[Any]:
    """So that output_10 follows output_9."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]
