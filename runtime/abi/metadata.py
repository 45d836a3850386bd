"""What a model's file says an input or an output means. It travels with the model, through TOSA into a .vmfb."""

from __future__ import annotations

import json
from dataclasses import dataclass

from tosakit.runtime.base.errors import FileError

METADATA_ATTRIBUTE = "tosakit.metadata"  # of an argument or a result in TOSA: its `Metadata` as JSON


@dataclass(frozen=True)
class Metadata:
    """An input holds `(pixel - mean) / deviation`, with one value of each or one for each channel; or sound at
    `sample_rate`. `labels` name an output's scores, or the class numbers in it. What the file does not say is empty.
    """

    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    sample_rate: int = 0
    labels: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in vars(self).items() if value})

    @classmethod
    def from_json(cls, text: str | None) -> Metadata:
        try:
            fields = json.loads(text or "{}")
            mean, deviation = (tuple(map(float, fields.get(key, ()))) for key in ("mean", "deviation"))
            return cls(mean, deviation, int(fields.get("sample_rate", 0)), tuple(map(str, fields.get("labels", ()))))
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise FileError("the model's record of its scaling and labels is damaged; import it again") from None
