"""Testing the claim that zeros along an axis are harmless, and learning which axes of the outputs to cut back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.typing import NDArray

from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.axes import Axis, shapes_at
from tosakit.measuring.differences import difference
from tosakit.runtime.abi.signature import PADDING_ATTRIBUTE, Padding, Signature
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError
from tosakit.runtime.executable import Executable, results_of
from tosakit.runtime.samples import random_inputs
from tosakit.runtime.sizes import Fit, by_name

if TYPE_CHECKING:
    from tosakit.inputs.models.sized import Sizes
    from tosakit.inputs.models.sources import Source

Arrays: TypeAlias = list[NDArray[Any]]
Axes: TypeAlias = Mapping[str, Sequence[Axis]]

_REMEDY = "leave it out of pad, and list every size that you need"


def declare_padding(source: Source, module: Module, axes: Axes, request: Sizes) -> None:
    """Mark each function with the axes that may be padded, once the source model has shown that they may."""
    groups = by_name(module.signatures)
    with progress.step("Checking that padding is harmless"):
        for name, sizes in groups.items():
            model = source if len(groups) == 1 else replace(source, options=replace(source.options, signature=name))
            own = {spec.name: axes[spec.name] for spec in sizes[0].inputs if spec.name in axes}
            found = list(filter(None, (_checked(model, sizes, own, request, axis) for axis in request.pad)))
            for function in module.functions:
                if found and function.signature.name == name:
                    text = ir.StringAttr.get(json.dumps(found), module.mlir.context)
                    function.operation.attributes[PADDING_ATTRIBUTE] = text


def _checked(source: Source, sizes: Sequence[Signature], axes: Axes, request: Sizes, name: str) -> Padding | None:
    places = {
        (position, at): axis
        for position, spec in enumerate(sizes[0].inputs)
        for at, axis in enumerate(axes.get(spec.name, ()))
        if axis.name == name
    }
    if set(places.values()) - {Axis(name, 1, 0)}:
        raise UsageError(f"cannot pad {name!r}, since an axis is a multiple of it or has an offset; {_REMEDY}")
    others = {other: min(values) for other, values in request.sizes.items()}
    padding = None
    for length, size in _probes(request.sizes[name]) if places else ():
        short, full = (shapes_at(axes, others | {name: count}) for count in (length, size))
        [signature] = [x for x in sizes if full.items() <= {spec.name: spec.shape for spec in x.inputs}.items()]
        calls = list(_calls(signature, short))
        try:
            expected = _results(source.at(short), calls)
        except Error as error:
            if length == 1 and padding:  # shorter than a window, say
                continue
            raise UsageError(f"cannot pad {name!r}: the model does not run at {name}={length} ({error})") from None
        padding = padding or _with_outputs(Padding(name, tuple(places), ()), sizes, expected[0], length)
        fit = Fit(replace(signature, padding=(padding,)), {name: length})
        for wanted, got in zip(expected, _results(source.at(full), list(map(fit.padded, calls))), strict=True):
            for spec, y, cut in zip(signature.outputs, wanted, fit.cut(got), strict=True):
                if not (gap := difference(cut, y)).agrees:
                    raise UsageError(
                        f"padding {name!r} with zeros is not harmless: from {length} to {size}, it changes the output "
                        f"{spec.name!r} by {gap.error:.3g}, where its values reach {gap.extent:.3g}. Give the model a "
                        f"mask that zeros switch off, and name its axis too; or {_REMEDY}"
                    )
    return padding


def _probes(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Lengths, each with the size that it is padded to: far into the last gap, the end of the first, and the least."""
    gaps = [(low, high) for low, high in zip([0, *sorted(sizes)], sorted(sizes), strict=False) if high - low > 1]
    if not gaps:
        return []
    (first_low, first_high), (last_low, last_high) = gaps[0], gaps[-1]
    probes = [((last_low + last_high) // 2, last_high), (first_high - 1, first_high), (first_low + 1, first_high)]
    return list(dict.fromkeys(probes))


def _with_outputs(padding: Padding, sizes: Sequence[Signature], outputs: Arrays, length: int) -> Padding:
    """An output's axis is cut if it has the padded axis's size, at every size and in between."""
    position, axis = padding.inputs[0]
    counts = [signature.inputs[position].shape[axis] for signature in sizes]
    places = []
    for index, output in enumerate(outputs):
        for at, found in enumerate(output.shape):
            compiled = [signature.outputs[index].shape[at] for signature in sizes]
            if (found, compiled) == (length, counts):
                places.append((index, at))
            elif any(found not in {y for y, n in zip(compiled, counts, strict=True) if n == count} for count in counts):
                raise UsageError(
                    f"cannot pad {padding.name!r}: axis {at} of the output {sizes[0].outputs[index].name!r} changes "
                    f"with it but does not equal it, so it cannot be cut back; {_REMEDY}"
                )
    return padding._replace(outputs=tuple(places))


def _calls(signature: Signature, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Arrays]:
    """Mixed signs, then all negative and all positive, since zeros change a maximum or a minimum only of those."""
    inputs = tuple(replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in signature.inputs)
    for seed, sign in enumerate((0, -1, 1)):
        arrays = random_inputs(replace(signature, inputs=inputs), seed)
        for spec, array in zip(inputs, arrays, strict=True):
            if spec.dtype.kind == "f" or spec.scale:
                bound: Callable[..., Any] = np.minimum if sign < 0 else np.maximum
                if sign and spec.scale:
                    bound(array, spec.quantize(sign * spec.scale), out=array)
                elif sign:
                    np.copysign(array, sign, out=array)
            elif sign > 0 or not array.ndim:
                array[...] = 1
            else:
                array[..., 0] = 1  # a mask that hides everything means nothing
        yield arrays


def _results(source: Source, calls: Sequence[Arrays]) -> list[Arrays]:
    """The calls follow one another, so padding that gets into a model's state shows in the next."""
    for kernels in source.frontend.fast_kernels[::-1] or ("",) * bool(source.frontend.reference):
        try:
            reference = source.reference(kernels)
            return [list(map(np.array, reference(*call))) for call in calls]
        except UnsupportedError:  # a custom op, say
            continue
    executable = Executable(compile_module(source.load(), threads=1), threads=1)
    return [results_of(executable, call) for call in calls]
