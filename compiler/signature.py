"""What a compiled function takes and returns, in the source model's terms."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A quantized one stands for `scale * (value - zero_point)`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    """An exported function. `function` is its symbol in the module, `name` what the source model calls it."""

    function: str
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def to_json(self) -> str:
        def specs(items: tuple[TensorSpec, ...]) -> list[dict[str, Any]]:
            return [vars(spec) | {"dtype": spec.dtype.name} for spec in items]

        return json.dumps(vars(self) | {"inputs": specs(self.inputs), "outputs": specs(self.outputs)})

    @classmethod
    def from_json(cls, text: str) -> Signature:
        fields = json.loads(text)
        inputs, outputs = (tuple(TensorSpec(**spec) for spec in fields[side]) for side in ("inputs", "outputs"))
        return cls(fields["function"], fields["name"], inputs, outputs)
