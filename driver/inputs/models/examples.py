"""The arrays that `verify` and `benchmark` call a model with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tosakit.inputs.models.sources import Source, leaves
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.arguments import as_array, conform, in_order
from tosakit.runtime.executable import Entry
from tosakit.runtime.samples import random_inputs
from tosakit.runtime.sizes import open_inputs, shaped_for, sizes_of

Arrays: TypeAlias = list[NDArray[Any]]
Supplier: TypeAlias = Callable[[Sequence[TensorSpec]], Arrays]


def supplier_of(inputs: Any) -> Supplier | None:
    """`inputs` is one array, a tuple or list of them, or a mapping by name."""
    if inputs is None:
        return None
    positional = inputs if isinstance(inputs, tuple | list) else [inputs]

    def conformed(value: Any, spec: TensorSpec) -> NDArray[Any]:
        return conform(value, shaped_for(spec, as_array(value, f"the input {spec.name!r}").shape))

    return lambda specs: list(map(conformed, in_order(specs, positional, {}), specs))


def calls_for(source: Source, entry: Entry, supplier: Supplier | None, count: int) -> list[Arrays]:
    """The user's inputs for every call, or else seeded ones for the first size."""
    sizes = sizes_of(entry)
    return [supplier(open_inputs(sizes))] * count if supplier else seeded_calls(source, sizes[0], count)


def seeded_calls(source: Source, signature: Signature, count: int) -> list[Arrays]:
    """Random inputs, led by the examples that the model was traced on.

    An example's integers stay in every call, repeated or cut to the size, since random ones may not be valid indices.
    """
    calls = [random_inputs(signature, seed) for seed in range(count)]
    examples = source.options.example_inputs
    names = [spec.name for spec in signature.inputs]
    if isinstance(examples, Mapping) and set(examples) <= set(names):
        positions = {names.index(name): example for name, example in examples.items()}
    else:
        positions = dict(zip(range(len(names)), leaves(examples), strict=False))
    for position, example in positions.items():
        if not hasattr(example, "__array__"):  # a tf.TensorSpec, say
            continue
        array, spec = as_array(example, "an example input"), signature.inputs[position]
        if spec.dtype.kind != "f" and array.ndim == len(spec.shape) > 0 and array.size:
            array = array[np.ix_(*(np.arange(n) % m for n, m in zip(spec.shape, array.shape, strict=True)))]
        if (array.shape, array.dtype) == (spec.shape, spec.dtype):
            for call in calls[:1] if spec.dtype.kind == "f" else calls:
                call[position] = array
    return calls
