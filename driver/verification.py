"""What `verify` found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from tosakit.runtime.base.terminal import printable, table

Verdict: TypeAlias = Literal["match", "close", "differs"]
VERDICTS: tuple[Verdict, ...] = ("match", "close", "differs")


@dataclass(frozen=True)
class Check:
    """One output or inner tensor, in the call where it fared worst. `op` is empty for an output.

    `error` is the largest absolute difference, and `extent` the largest magnitude that the reference gave.
    """

    name: str
    op: str
    type: str
    error: float
    extent: float
    tolerance: float
    verdict: Verdict


@dataclass(frozen=True)
class Verification:
    """True if the compiled model agrees with `reference`."""

    reference: str
    calls: int
    outputs: tuple[Check, ...]
    layers: tuple[Check, ...]
    warnings: tuple[str, ...]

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

    def __str__(self) -> str:
        parts = [_table("Output", self.outputs), self._conclusion()]
        return "\n\n".join([_table("Layer", self.layers), *parts] if self.layers else parts)

    def _conclusion(self) -> str:
        against = f"{self.reference} over {self.calls} call{'s' * (self.calls > 1)}"
        if self.verdict == "match":
            return f"Matches {against}."
        if self.verdict == "close":
            return f"Close to {against}: further off than rounding, but no further than LiteRT's own kernels may be."
        if first := self.first_divergence:
            return printable(f"Differs from {against}. The first to diverge is {first.op} in layer {first.name!r}.")
        hint = "Each layer agrees when it is computed apart, so suspect a fusion or the state: try --backend iree."
        return f"Differs from {against}. {hint if self.layers else '--layers finds where it starts.'}"


def _table(title: str, checks: tuple[Check, ...]) -> str:
    rows = [
        (
            _shortened(c.name),
            f"{c.op} {c.type}".strip(),
            f"{c.error:.3g}",
            f"{c.tolerance:.3g}",
            f"{c.extent:.3g}",
            c.verdict,
        )
        for c in checks
    ]
    return table([title, "Value", "Error", "Tolerance", "Extent", "Verdict"], rows, "<<>>>")


def _shortened(name: str, limit: int = 48) -> str:
    """A converter names a fused layer after every op in it."""
    return name if len(name) <= limit else f"...{name[3 - limit :]}"
