"""Running a device's passes, and saying where they changed the numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tosakit.building.compile import compile
from tosakit.compiler.cost import arithmetic, support
from tosakit.compiler.cost.device import Device
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.inputs.data.datasets import DataSet
from tosakit.passes import Pass
from tosakit.passes.engine import approximations
from tosakit.passes.engine.approximations import Approximation
from tosakit.passes.engine.catalog import Catalog
from tosakit.pipeline.optimize import optimize
from tosakit.pipeline.spec import resolve
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable, table
from tosakit.runtime.executable import results_of
from tosakit.runtime.samples import random_inputs

Rewrite: TypeAlias = Callable[[Module, Sequence[Pass]], Module]

_CALLS, _FEWEST_CALLS, _MULTIPLY_ADDS = 512, 16, 2 * 10**10  # as many calls as that much work allows
_IN_A_ROW = 8  # calls between resets of the state, and at one loudness


@dataclass(frozen=True)
class Drift:
    """How far an output moved, in its own units: the most that was `seen` in some calls, and what to `allow`.

    Only each layer's error has a proof. What reaches the output depends on the input, hence the margin.
    """

    output: str
    seen: float
    allow: float
    calls: int

    def __str__(self) -> str:
        return f"The output {self.output!r} moved by up to {self.seen:g} in {self.calls} calls; allow {self.allow:g}."


def steps_of(device: Device, catalog: Catalog) -> list[Pass]:
    try:
        return resolve(device.passes, catalog)
    except UsageError as error:
        raise UsageError(f"in passes of the device {device.name}, {error}") from None


def legalize(
    module: Module,
    steps: Sequence[Pass],
    on_host: Callable[[Module], set[Origin]],
    rewrite: Rewrite = optimize,
) -> tuple[Module, list[Approximation]]:
    """The module after `steps`, and its inexact layers. A layer that ends up `on_host` is left exact."""
    kept_exact: set[Origin] = set()
    while True:
        with approximations.recorded(kept_exact) as inexact:
            legal = rewrite(module, steps)
        in_vain = {entry.origin for entry in inexact} & on_host(legal) if inexact else set()
        if not in_vain:
            return legal, _worst_of_each(inexact)
        kept_exact |= in_vain


def outside(device: Device) -> Callable[[Module], set[Origin]]:
    return lambda module: {violation.origin for violation in support.violations(module, device)}


def _worst_of_each(entries: Sequence[Approximation]) -> list[Approximation]:
    ordered = sorted(entries, key=lambda entry: (entry.origin.index, entry.steps))
    return list({(entry.origin, entry.form): entry for entry in ordered}.values())


def place_of(origin: Origin) -> dict[str, str]:
    return {"layer": origin.layer or (origin.file and f"{origin.file}:{origin.line}"), "source_op": origin.op}


def numerics_record(inexact: Sequence[Approximation], drift: Sequence[Drift]) -> dict[str, Any]:
    layers = [place_of(entry.origin) | {"form": entry.form, "steps": entry.steps} for entry in inexact]
    return {"approximations": layers, "drift": list(map(vars, drift))}


def numerics_text(inexact: Sequence[Approximation], drift: Sequence[Drift]) -> str:
    if not inexact:
        return "No pass reports a change in the numbers."
    rows = [(short_name(entry.origin.layer), entry.origin.op, entry.form, entry.steps) for entry in inexact]
    layers = table(["not bit-exact", "source op", "now", "steps off, at most"], rows, "<<<>")
    return "\n".join([layers, *(printable(moved) for moved in drift)])


def measure_drift(exact: Module, legal: Module, dataset: DataSet | None = None) -> list[Drift]:
    """Compile both, and run them side by side on a data set, or on seeded noise of several strengths."""
    first, second = (compile(module, threads=1) for module in (exact, legal))
    seen, count = [0.0] * len(first.outputs), 0
    with progress.step("Measuring how far the outputs move"):
        for count, arrays in enumerate(_calls(exact, dataset), 1):
            pairs = zip(results_of(first, arrays), results_of(second, arrays), strict=True)
            seen = np.fmax(seen, [np.abs(a.astype(np.float64) - b).max() for a, b in pairs]).tolist()
            if dataset is None and count % _IN_A_ROW == 0:
                first.reset()
                second.reset()
    gaps = zip(first.outputs, seen, strict=True)
    return [Drift(spec.name, gap, 2 * gap + (spec.dtype.kind in "iu"), count) for spec, gap in gaps]


def _calls(module: Module, dataset: DataSet | None) -> Iterator[Sequence[Any]]:
    signature = module.signatures[0]
    if dataset is not None:
        yield from (sample.unpadded for sample in dataset.samples([signature], "Comparing"))
        return
    work = sum(map(arithmetic.multiply_adds, module.walk()))
    for seed in range(min(max(_MULTIPLY_ADDS // max(work, 1), _FEWEST_CALLS), _CALLS)):
        drawn = zip(random_inputs(signature, seed), signature.inputs, strict=True)
        yield [_quieter(x, spec, 4 ** (seed // _IN_A_ROW % 4)) for x, spec in drawn]


def _quieter(x: Any, spec: TensorSpec, divisor: int) -> Any:
    """Noise over the whole range saturates a network, which hides its errors."""
    if spec.scale is None:
        return x
    return np.asarray((x.astype(np.int64) - spec.zero_point) // divisor + spec.zero_point, spec.dtype)
