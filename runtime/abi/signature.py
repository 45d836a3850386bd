"""What a compiled function takes and returns, in the source model's terms."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.base.errors import FileError, UsageError

PADDING_ATTRIBUTE = "tosakit.padding"  # of a function in TOSA: its `Padding`s as JSON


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


class Padding(NamedTuple):
    """A named axis along which zeros are harmless, and where it lies: pairs of a tensor's position and its axis."""

    name: str
    inputs: tuple[tuple[int, int], ...]
    outputs: tuple[tuple[int, int], ...]


def padding_from_json(text: str) -> tuple[Padding, ...]:
    def places(pairs: Iterable[Any]) -> tuple[tuple[int, int], ...]:
        return tuple((int(position), int(axis)) for position, axis in pairs)

    try:
        return tuple(Padding(str(name), places(inputs), places(outputs)) for name, inputs, outputs in json.loads(text))
    except (TypeError, ValueError):
        raise FileError("the model's record of the axes that may be padded is damaged; import it again") from None


@dataclass(frozen=True)
class Signature:
    """An exported function. `function` is its symbol in the module, `name` what the source model calls it.

    Functions that share a name are one model at several sizes.
    """

    function: str
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    padding: tuple[Padding, ...] = ()

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(TensorSpec.from_dict, fields[side])) for side in ("inputs", "outputs"))
        padding = padding_from_json(json.dumps(fields.get("padding", ())))
        return cls(fields["function"], fields["name"], inputs, outputs, padding)

    def to_dict(self) -> dict[str, Any]:
        sides = {side: [spec.to_dict() for spec in getattr(self, side)] for side in ("inputs", "outputs")}
        return (
            {"function": self.function, "name": self.name} | sides | ({"padding": self.padding} if self.padding else {})
        )
