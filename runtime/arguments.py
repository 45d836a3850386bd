"""Turning what a caller passes into the arrays that a function takes. What could be misread is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec, type_name
from tosakit.runtime.base.errors import UsageError


def in_order(
    specs: Sequence[TensorSpec], positional: Sequence[Any], named: Mapping[str, Any], signature: str = "serving_default"
) -> list[Any]:
    """One value for each input. A lone mapping stands for named inputs."""
    if len(positional) == 1 and isinstance(positional[0], Mapping):
        named, positional = {**positional[0], **named}, []
    names = [spec.name for spec in specs]
    # TensorFlow's converter gives an input's tensor this longer name, which is the one that LiteRT shows.
    aliases = {f"{signature}_{name}:0": name for name in names if name not in named}
    named = {name if name in names else aliases.get(name, name): value for name, value in named.items()}
    rest = names[len(positional) :]
    if len(positional) > len(specs):
        problem = f"{len(positional)} inputs were given"
    elif stray := [name for name in named if name not in rest]:
        problem = f"the input {stray[0]!r} " + ("was given twice" if stray[0] in names else "does not exist")
    elif missing := [name for name in rest if name not in named]:
        problem = f"the input {missing[0]!r} is missing"
    elif len(set(rest)) < len(rest):
        problem = "two inputs share a name, so pass them by position"
    else:
        return [*positional, *(named[name] for name in rest)]
    raise UsageError(f"{problem}; the model takes {'; '.join(map(str, specs)) or 'none'}")


def conform(value: Any, spec: TensorSpec) -> NDArray[Any]:
    """`value` with the shape and dtype of `spec`, in any memory layout."""
    array = as_array(value, f"the input {spec.name!r}")
    expected = f"the input {spec.name!r} must be {type_name(spec.dtype, spec.shape)}"
    if array.shape != spec.shape:
        hint = "" if array.ndim != len(spec.shape) else "; shapes are fixed when the model is compiled"
        raise UsageError(f"{expected}, not {type_name(array.dtype, array.shape)}{hint}")
    if array.dtype.newbyteorder("=") == spec.dtype:
        return array.astype(spec.dtype, copy=False)
    if objection := _objection(array.dtype, spec, typed=hasattr(value, "dtype")):
        raise UsageError(f"{expected}, not {array.dtype.name}; {objection}")
    with np.errstate(over="ignore"):
        converted = array.astype(spec.dtype)
    kept = np.isinf(converted) == np.isinf(array) if spec.dtype.kind == "f" else converted == array
    if not kept.all():
        raise UsageError(f"{expected}, which cannot hold the value {array[~kept][0]}")
    return converted


def as_array(value: Any, subject: str) -> NDArray[Any]:
    if np.ma.is_masked(value):
        raise UsageError(f"{subject} has masked elements; fill them first")
    try:
        if hasattr(value, "detach"):  # a torch tensor, which may need a gradient or live on a GPU
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{subject} is not an array: {error}") from None
    if array.dtype.kind not in "biufc":
        found = array.dtype.name if isinstance(value, np.ndarray) else type(value).__name__
        raise UsageError(f"{subject} must be an array of numbers, not {found}")
    return array


def _objection(given: np.dtype[Any], spec: TensorSpec, typed: bool) -> str | None:
    """Why values of this dtype would not mean what the model expects. Python's own integers have no dtype."""
    if given.kind == "c":
        return "pass the real and imaginary parts as the model expects them"
    pixels = "; for pixels in a file, give --normalize" * (given == np.uint8)
    if spec.dtype.kind == "f":
        return f"scale it as the model expects, and convert it{pixels}" if typed and given.kind != "f" else None
    if spec.scale and (typed or given.kind == "f"):
        return (
            f"it is quantized with scale {spec.scale:.6g} and zero point {spec.zero_point}, "
            f"so convert real values with the input's quantize() or with --quantize{pixels}"
        )
    return "round and convert it first" if given.kind == "f" else None
