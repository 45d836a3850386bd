"""Rewrites that change the numbers, and say so."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tosakit.compiler.tosa import Op, Origin
from tosakit.passes.engine.base import decline


@dataclass(frozen=True)
class Approximation:
    """On the same input, `form` is within `steps` integer steps of the sequence of `origin` that it replaced."""

    origin: Origin
    form: str
    steps: int

    def __str__(self) -> str:
        return f"{self.origin} is not bit-exact: {self.form} is within {self.steps} step{'s' * (self.steps != 1)}"


@dataclass
class _Ledger:
    kept_exact: Collection[Origin]
    entries: list[Approximation] = field(default_factory=list)


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


def approximate(op: Op, form: str, steps: int) -> None:
    """Say that the replacement about to be returned, such as "an int16 table", is off by up to `steps`.

    Legalizing for a device lists it, or ends the rule if the layer stays on the host anyway. Elsewhere it warns.
    """
    if not steps:
        return
    entry, ledger = Approximation(op.origin, form, int(steps)), _ledger.get()
    if ledger is None:
        warnings.warn(str(entry), stacklevel=2)
    elif entry.origin in ledger.kept_exact:
        decline("the layer stays on the host, where it can be exact")
    else:
        ledger.entries.append(entry)


@contextmanager
def recorded(kept_exact: Collection[Origin] = ()) -> Iterator[list[Approximation]]:
    ledger = _Ledger(kept_exact)
    token = _ledger.set(ledger)
    try:
        yield ledger.entries
    finally:
        _ledger.reset(token)
