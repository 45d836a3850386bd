"""What a compiled function takes and returns, in the source model's terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.base.errors import UsageError

# Of a function in TOSA, as JSON: its `Padding`s; its `lengths` and `cuts`.
PADDING_ATTRIBUTE, LENGTHS_ATTRIBUTE = "tosakit.padding", "tosakit.lengths"

Place: TypeAlias = tuple[int, int]  # a tensor's position among the inputs or the outputs, and one of its axes


def type_name(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """As in `float32[1, 4]`."""
    return f"{dtype.name}{list(shape)}"


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A quantized one stands for `scale * (value - zero_point)`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    zero_point: int = 0
    metadata: Metadata = field(default=Metadata(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    def __str__(self) -> str:
        return f"{self.name}: {type_name(self.dtype, self.shape)}"

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """Real values as this tensor's integers: ties round away from zero, and the ends saturate."""
        steps = np.asarray(values, np.float64) / self._known_scale()
        if np.isnan(steps).any():
            raise UsageError(f"cannot quantize NaN for {self.name!r}")
        limits = np.iinfo(self.dtype)
        rounded = np.trunc(steps + np.copysign(0.5, steps)) + self.zero_point
        return np.asarray(np.clip(rounded, limits.min, limits.max), self.dtype)

    def dequantize(self, values: ArrayLike) -> NDArray[np.float32]:
        """This tensor's integers as the real values that they stand for."""
        return np.asarray((np.asarray(values, np.float64) - self.zero_point) * self._known_scale(), np.float32)

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "metadata"}
        return fields | {"dtype": self.dtype.name} | ({"metadata": self.metadata.to_json()} if self.metadata else {})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> TensorSpec:
        return cls(**{**fields, "metadata": Metadata.from_json(fields.get("metadata"))})

    def _known_scale(self) -> float:
        if not self.scale or self.dtype.kind not in "iu":
            raise UsageError(f"{self.name!r} is not quantized, so its values need no conversion")
        return self.scale


class Length(NamedTuple):
    """A named axis along which a call may be shorter than its `inputs`. The function takes its true size."""

    name: str
    inputs: tuple[Place, ...]
    least: int = 1
    step: int = 1  # between the sizes that it takes
    split: tuple[int, ...] = ()  # where no item affects another, the axis of each output that they lie along


class Padding(NamedTuple):
    """What modules of format 2 have in place of a `Length`: an axis to fill with zeros, and the outputs to cut back."""

    name: str
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]


@dataclass(frozen=True)
class Signature:
    """An exported function. `function` is its symbol in the module, `name` what the source model calls it.

    Functions that share a name are one model at several sizes. After its inputs the function takes an `int32[1]` for
    each of `lengths`, and after its outputs it returns one for each of `cuts`, the axes whose size varies.
    """

    function: str
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    padding: tuple[Padding, ...] = ()
    lengths: tuple[Length, ...] = ()
    cuts: tuple[Place, ...] = ()

    @property
    def varies(self) -> bool:
        """Whether an input or an output can be smaller than its shape."""
        return bool(self.padding or self.lengths or self.cuts)

    @property
    def plain(self) -> Signature:
        """The function as it is called, with the lengths as tensors like the others."""
        given = [f"{length.name}_length" for length in self.lengths]
        returned = [f"{self.outputs[position].name}_length_{axis}" for position, axis in self.cuts]
        inputs, outputs = _with_lengths(self.inputs, given), _with_lengths(self.outputs, returned)
        return Signature(self.function, self.name, inputs, outputs)

    def accepted(self, length: Length | Padding) -> range:
        position, axis = length.inputs[0]
        least, step = (length.least, length.step) if isinstance(length, Length) else (1, 1)
        return range(least, self.inputs[position].shape[axis] + 1, step)

    def varying(self, fields: Mapping[str, Any]) -> Signature:
        """With the `padding`, `lengths` and `cuts` that `to_dict` wrote, which must lie within its tensors."""

        def places(pairs: Iterable[Any], specs: Sequence[TensorSpec]) -> tuple[Place, ...]:
            found = tuple((int(position), int(axis)) for position, axis in pairs)
            if not all(0 <= at < len(specs) and 0 <= axis < len(specs[at].shape) for at, axis in found):
                raise ValueError("a length is of an axis that the function does not have")
            return found

        padding = tuple(
            Padding(str(name), places(inputs, self.inputs), places(outputs, self.outputs))
            for name, inputs, outputs in fields.get("padding", ())
        )
        lengths = tuple(
            Length(str(name), places(inputs, self.inputs), int(least), int(step), tuple(map(int, split)))
            for name, inputs, least, step, split in fields.get("lengths", ())
        )
        if not all(length.inputs and self.accepted(length) and length.least > 0 for length in lengths):
            raise ValueError("a length can have no value")
        places((place for length in lengths for place in enumerate(length.split)), self.outputs)
        return replace(self, padding=padding, lengths=lengths, cuts=places(fields.get("cuts", ()), self.outputs))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(TensorSpec.from_dict, fields[side])) for side in ("inputs", "outputs"))
        return cls(fields["function"], fields["name"], inputs, outputs).varying(fields)

    def to_dict(self) -> dict[str, Any]:
        sides = {side: [spec.to_dict() for spec in getattr(self, side)] for side in ("inputs", "outputs")}
        varying = {key: value for key in ("padding", "lengths", "cuts") if (value := getattr(self, key))}
        return {"function": self.function, "name": self.name} | sides | varying


def _with_lengths(specs: tuple[TensorSpec, ...], names: Iterable[str]) -> tuple[TensorSpec, ...]:
    for name in names:
        while any(spec.name == name for spec in specs):
            name += "_"
        specs += (TensorSpec(name, (1,), np.dtype(np.int32)),)
    return specs
