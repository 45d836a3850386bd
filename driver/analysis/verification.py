"""What `verify` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tosakit.analysis.oracles import VERDICTS, Check, Verdict
from tosakit.compiler.tosa.origin import short_name
from tosakit.report import Report, units
from tosakit.report.document import Column, Document, Notes, Table


@dataclass(frozen=True, repr=False)
class Verification(Report):
    """True if the compiled model agrees with `reference`. `worst_item` is the data set's item that fared worst."""

    reference: str
    calls: int
    outputs: tuple[Check, ...]
    layers: tuple[Check, ...]
    warnings: tuple[str, ...]
    worst_item: str | None = None
    _model: str = "the model"

    @property
    def verdict(self) -> Verdict:
        return max((check.verdict for check in self.outputs + self.layers), key=VERDICTS.index, default="match")

    @property
    def ok(self) -> bool:
        return self.verdict != "differs"

    @property
    def first_divergence(self) -> Check | None:
        return next((check for check in self.layers if check.verdict == "differs"), None)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        first = self.first_divergence
        summary = {"ok": self.ok, "verdict": self.verdict, "first_divergence": first and asdict(first)}
        return summary | {key: value for key, value in asdict(self).items() if not key.startswith("_")}

    def _records(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.layers + self.outputs))

    def _document(self) -> Document:
        tables = [_table("Layer", self.layers), _table("Output", self.outputs)]
        return Document(
            self._model, "checked against its source", [*tables, Notes([*self._details(), self._conclusion()])]
        )

    def _details(self) -> Iterator[str]:
        for check in self.outputs:
            ours, theirs = check.float64_error, check.reference_float64_error
            if ours is not None and theirs is not None:
                further = "tosakit" if ours > theirs else self.reference
                yield (
                    f"{check.name}: against float64, tosakit is off by {ours:.3g} and {self.reference} by "
                    f"{theirs:.3g}, so {further} is further off."
                )
        if self.worst_item and self.verdict != "match":
            yield f"The worst item is {self.worst_item}."

    def _conclusion(self) -> str:
        against = f"{self.reference} over {units.counted(self.calls, 'call')}"
        if self.verdict == "match":
            return f"Matches {against}."
        if self.verdict == "close":
            if any(check.float64_error is not None for check in self.outputs + self.layers):
                return f"Close to {against}: the float type is the limit, and both are about as far from float64."
            return f"Close to {against}: further off than rounding, but no further than LiteRT's own kernels may be."
        if first := self.first_divergence:
            return f"Differs from {against}. The first to diverge is {first.op} in layer {first.name!r}."
        hint = "Each layer agrees when it is computed apart, so suspect a fusion or the state: try --backend iree."
        return f"Differs from {against}. {hint if self.layers else '--layers finds where it starts.'}"


def _table(title: str, checks: Sequence[Check]) -> Table:
    numbers = [Column(name, "{:.3g}".format) for name in ("Error", "Tolerance", "Extent")]
    rows = [
        [
            short_name(c.name),
            f"{c.op} {c.type}".strip() + f", {c.part}" * bool(c.part),
            c.error,
            c.tolerance,
            c.extent,
            c.verdict,
        ]
        for c in checks
    ]
    return Table(f"{title}s", [Column(title), Column("Value"), *numbers, Column("Verdict")], rows)
