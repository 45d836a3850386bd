"""A model's inputs, with the sizes that the file leaves open taken from the user."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tosakit.compiler.frameworks.onnx.reading import dtype_of, text
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError, UsageError

Axes = list[int | str]  # a size, a name, or "" for neither

# What a first axis is called when it is the batch, or when the exporter made its name up.
_BATCH = re.compile(r".*batch.*|n|b|bs|unk__\d+|.*DynamicDimension.*|", re.IGNORECASE)


def inputs_of(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Old files list their weights among the inputs. An optional input has to be given."""
    weights = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    kinds = {text(each.name): each.type for each in graph.input if each.name not in weights}
    return {name: x.optional_type.elem_type if x.HasField("optional_type") else x for name, x in kinds.items()}


def axes_of(kind: onnx.TypeProto) -> Axes | None:
    """Names become identifiers, as `dims` wants them."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        axis.dim_value if axis.dim_value > 0 else re.sub(r"\W|^(?=\d)", "_", text(axis.dim_param)).rstrip("_")
        for axis in kind.tensor_type.shape.dim
    ]


def named_axes(graph: onnx.GraphProto) -> dict[str, list[int | str | None]]:
    declared = {name: axes_of(kind) or [] for name, kind in inputs_of(graph).items()}
    named = {name: axes for name, axes in declared.items() if any(isinstance(axis, str) and axis for axis in axes)}
    return {name: [axis or None for axis in axes] for name, axes in named.items()}


def input_specs(graph: onnx.GraphProto, examples: Any, input_shapes: Mapping[str, Sequence[Any]]) -> list[TensorSpec]:
    """A size that is given for a named axis holds for that name in every input. None says nothing of an axis."""
    kinds = inputs_of(graph)
    given: dict[str, Any] = {name: np.shape(x) for name, x in _by_name(examples, list(kinds)).items()}
    for name, shape in input_shapes.items():
        example = given[name] if len(given.get(name, ())) == len(shape) > 0 else shape
        given[name] = [other if size is None else size for size, other in zip(shape, example, strict=True)]
    declared: dict[str, Axes | None] = {}
    sizes: dict[int | str, int] = {}
    for name, kind in kinds.items():
        if not kind.HasField("tensor_type"):
            raise UnsupportedError(f"the input {name!r} is not a tensor; export the model with one input for each")
        axes = declared[name] = axes_of(kind)
        if name in given:
            pairs = list(zip([""] * len(given[name]) if axes is None else axes, given[name], strict=False))
            is_misfit = any(isinstance(axis, int) and size not in (axis, None) for axis, size in pairs)
            if is_misfit or (axes is not None and len(axes) != len(given[name])):
                raise UsageError(f"the input {name!r} is {_shown(axes)}, so it cannot be {list(given[name])}")
            sizes |= {axis: size for axis, size in pairs if axis and size is not None}
            declared[name] = [axis if size is None else size for axis, size in pairs]
    for axes in declared.values():
        if axes and len(axes) > 1 and isinstance(axes[0], str) and axes[0] and _BATCH.fullmatch(axes[0]):
            sizes.setdefault(axes[0], 1)

    shapes: dict[str, Any] = {name: _filled(axes, sizes) for name, axes in declared.items()}
    unset = [name for name, shape in shapes.items() if shape is None or any(isinstance(x, str) for x in shape)]
    if unset:
        listed = " and ".join(f"{name!r} is {_shown(shapes[name])}" for name in unset)
        example = ",".join("64" if isinstance(axis, str) else str(axis) for axis in shapes[unset[0]] or [1, ""])
        raise UsageError(
            f"the model leaves sizes open: {listed}; give them as in --input-shape {unset[0]}={example}, "
            "or with input_shapes or example inputs"
        )
    for name, shape in shapes.items():
        limits.check_shape(shape)
        if 0 in shape:
            raise UnsupportedError(f"the input {name!r} has the shape {list(shape)}, and an input cannot be empty")
    return [TensorSpec(name, tuple(shapes[name]), dtype_of(kind.tensor_type.elem_type)) for name, kind in kinds.items()]


def _by_name(examples: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if examples is None:
        return {}
    if isinstance(examples, Mapping):
        if unknown := [name for name in examples if name not in names]:
            raise UsageError(f"the model has no input {unknown[0]!r}; it has {', '.join(map(repr, names)) or 'none'}")
        return examples
    examples = examples if isinstance(examples, tuple | list) else [examples]
    if len(examples) > len(names):
        raise UsageError(f"there are {len(examples)} example inputs, and the model takes {len(names)}")
    return dict(zip(names, examples, strict=False))


def _filled(axes: Axes | None, sizes: Mapping[int | str, int]) -> Axes | None:
    if axes is not None and len(axes) > 1 and axes[0] == "":
        axes = [1, *axes[1:]]
    return axes and [sizes.get(axis, axis) for axis in axes]


def _shown(axes: Axes | None) -> str:
    return "of any rank" if axes is None else f"[{', '.join(str(axis or '?') for axis in axes)}]"
