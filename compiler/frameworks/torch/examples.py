"""What `example_inputs` and `input_shapes` say about a model's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tosakit.compiler.frameworks.torch import trees
from tosakit.runtime.base.errors import UsageError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def readings(examples: Any) -> list[Arguments]:
    """The (args, kwargs) that `examples` may stand for, likeliest first."""
    args = tuple(examples) if isinstance(examples, tuple | list) else (examples,)
    found: list[Arguments] = [(args, {})]
    if args and isinstance(args[-1], Mapping) and all(isinstance(key, str) for key in args[-1]):
        found.insert(0, (args[:-1], dict(args[-1])))
        if len(args) == 2 and isinstance(args[0], tuple):
            found.insert(0, (args[0], dict(args[1])))
    return found


def bind(function: Callable[..., Any], examples: Any) -> tuple[Arguments, dict[str, Any]]:
    """The first reading that `function` accepts, and its tensors by the names of the parameters."""
    candidates = readings(examples)
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in, such as torch.add
        signature = inspect.signature(lambda *input, **kwargs: None)
    problems = []
    for args, kwargs in candidates:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            problems.append(error)
            continue
        positional: dict[str, Any] = {}
        for name, value in signature.bind_partial(*args).arguments.items():
            variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            positional |= {f"{name}_{i}": item for i, item in enumerate(value)} if variadic else {name: value}
        tensors = trees.named(positional, "input")
        for name, tensor in trees.named(kwargs, "input").items():
            tensors[trees.distinct(name, tensors)] = tensor
        return (args, kwargs), tensors
    raise UsageError(
        f"example_inputs do not fit the model's arguments ({', '.join(signature.parameters)}): {problems[0]}"
    )


def prepare(tensors: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """Dense copies on the CPU. One with an entry in `shapes` is repeated or cut to that shape."""
    if unknown := [name for name in shapes if name not in tensors]:
        raise UsageError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(tensors) or 'none'}")
    result = {}
    for name, value in tensors.items():
        tensor = to_tensor(name, value)
        if name in shapes:
            if len(shapes[name]) != tensor.ndim or min(shapes[name], default=1) < 1:
                raise UsageError(f"input {name!r} needs {tensor.ndim} positive sizes, not {list(shapes[name])}")
            for axis, size in enumerate(shapes[name]):
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        if not tensor.numel():
            raise UsageError(f"input {name!r} has the shape {list(tensor.shape)}, and TOSA has no empty tensors")
        result[name] = tensor
    return result


def to_tensor(name: str, value: Any) -> torch.Tensor:
    """A copy, so that a model that writes to its arguments leaves the caller's alone. NumPy has no bfloat16."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise UsageError(f"input {name!r} holds {array.dtype}; give bools, integers or floats")
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if value.layout != torch.strided or value.is_meta:
        raise UsageError(f"input {name!r} must be a dense tensor that holds values")
    dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
    return value.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
