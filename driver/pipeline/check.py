"""Running the model after each pass, to find the first rewrite that changes its results."""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler.backend import compile_module
from tosakit.compiler.backend.iree import invocation
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Hit
from tosakit.compiler.tosa.core.traits import PRODUCTS
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.examples import Arrays, supplier_of
from tosakit.measuring.differences import Difference, difference
from tosakit.measuring.timing import restarting
from tosakit.passes import Pass
from tosakit.passes.engine.base import describe, run_pass
from tosakit.passes.engine.structure import structure_of
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import (
    CompileError,
    Error,
    MismatchError,
    PassError,
    RunError,
    UnsupportedError,
    UsageError,
)
from tosakit.runtime.executable import Executable, results_of
from tosakit.runtime.samples import random_inputs
from tosakit.runtime.sizes import open_inputs, sizes_of_first

# Calls follow one another, so they exercise a model's state too. The larger inputs reach bounds such as ReLU6's.
_SCALES_OF_FLOAT_INPUTS = (1, 1, 8)


@dataclass(frozen=True)
class Call:
    """`item` names its place in a data set."""

    signature: Signature
    arrays: Arrays
    item: str = ""


@dataclass(frozen=True)
class Mismatch:
    call: Call
    output: TensorSpec
    gap: Difference

    def __str__(self) -> str:
        return (
            f"{self.call.item and f'on {self.call.item}, '}the output {self.output.name!r} is off by up to "
            f"{self.gap.error:.3g}, where its values reach {self.gap.extent:.3g} and the tolerance is "
            f"{self.gap.tolerance:.3g}"
        )


class Baseline:
    """What a module computes, for others to be held to.

    `inputs`, as `verify` takes them, or a `dataset` are for the first signature. The rest get random ones.
    """

    def __init__(self, module: Module, inputs: Any = None, dataset: Any = None, tolerance: float | None = None) -> None:
        if inputs is not None and dataset is not None:
            raise UsageError("give either one call's inputs or a data set, not both")
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
            raise UsageError(f"the tolerance is a share of an output's largest value, such as 0.01, not {tolerance!r}")
        self.module, self.tolerance = module, tolerance
        supplier = supplier_of(inputs)
        self._inputs = supplier(open_inputs(sizes_of_first(module.signatures))) if supplier else None
        self._dataset = None if dataset is None else DataSet.of(dataset)
        self._expected: list[Arrays] | None = None
        self._rounds_floats = any(op.name in PRODUCTS and op.result.dtype.kind == "f" for op in module.walk())

    def calls(self) -> Iterator[Call]:
        signatures = self.module.signatures
        if self._dataset is not None:
            for sample in self._dataset.samples(signatures, "Running the data set"):
                yield Call(sample.signature, sample.unpadded, sample.name)
            signatures = [signature for signature in signatures if signature.name != signatures[0].name]
        for position, signature in enumerate(signatures):
            for seed, scale in enumerate(_SCALES_OF_FLOAT_INPUTS):
                drawn = [np.asarray(x * scale) if x.dtype.kind == "f" else x for x in random_inputs(signature, seed)]
                yield Call(signature, self._inputs if self._inputs is not None and position == 0 else drawn)

    def expected(self, **options: Any) -> list[Arrays]:
        """Each call's outputs. They are computed once, with the back end's `options` of that time."""
        if self._expected is None:
            with progress.step("Running the model as it was"):
                self._expected = [outputs for _, outputs in self._run(self.module, **options)]
        return self._expected

    def is_blind(self) -> bool:
        """Whether every random input gives the same outputs."""
        if self._inputs is not None or self._dataset is not None:
            return False
        expected, count = self.expected(), len(_SCALES_OF_FLOAT_INPUTS)
        pairs = (zip(outputs, expected[at - at % count], strict=True) for at, outputs in enumerate(expected))
        return all(difference(got, first).agrees for pair in pairs for got, first in pair)

    def mismatch(self, module: Module, **options: Any) -> Mismatch | None:
        """The worst. `options` are those of the back end."""
        worst = None
        for expected, (call, outputs) in zip(self.expected(), self._run(module, **options), strict=True):
            for spec, got, wanted in zip(call.signature.outputs, outputs, expected, strict=True):
                gap = difference(got, wanted, self.tolerance)
                # A float sum in another order may round to the next quantized value.
                is_wrong = not gap.agrees and gap.error > int(self._rounds_floats and spec.scale is not None)
                if is_wrong and (worst is None or gap.relative > worst.gap.relative):
                    worst = Mismatch(call, spec, gap)
        return worst

    def _run(self, module: Module, **options: Any) -> Iterator[tuple[Call, Arrays]]:
        # Winograd would add an error of its own wherever a pass makes it apply, or keeps it from applying.
        options = {"threads": 1, "winograd": False} | options
        executable = Executable(compile_module(module, **options), threads=options["threads"])
        run = restarting(results_of, executable.reset)
        return ((call, run(executable.signatures[call.signature.name], call.arrays)) for call in self.calls())


class NumericsChecker:
    """Compares each state of a module with the one that it started from, so that small errors cannot add up unseen."""

    def __init__(self, module: Module, inputs: Any, dataset: Any, tolerance: float | None) -> None:
        self._last = module.clone()
        self._baseline = Baseline(self._last, inputs, dataset, tolerance)
        self._structure = structure_of(module)
        self._has_run = False

    def check(self, module: Module, step: Pass, hits: int | None) -> None:
        before, self._last = self._last, module.clone()
        structure = structure_of(module)
        if structure == self._structure:
            return
        self._structure = structure
        if not self._has_run and self._baseline.is_blind():
            warnings.warn(
                "the outputs are the same for all the random inputs, so checking each pass proves little", stacklevel=2
            )
        self._has_run = True
        self._baseline.expected()  # a model that never ran is no fault of the pass
        if module.signatures != self._baseline.module.signatures:
            raise PassError(f"the pass {describe(step)} changes the model's inputs or outputs, so it cannot be checked")
        try:
            with progress.step(f"Checking {step.name}"):
                mismatch = self._baseline.mismatch(module)
        except (CompileError, RunError, UnsupportedError) as error:
            raise PassError(f"the model no longer runs after the pass {describe(step)}: {error}") from error
        if mismatch:
            with progress.step("Looking for the rewrite that changes the numbers"):
                culprit = self._culprit(before, step, hits or 0)
            raise MismatchError(f"the pass {describe(step)} changes the numbers: {mismatch}{culprit}")

    def _culprit(self, before: Module, step: Pass, hits: int) -> str:
        """Bisect, by running the pass again and stopping it early. One that edits MLIR itself may have no culprit."""
        last_hits: dict[int, Hit | None] = {}

        def is_wrong_after(count: int) -> bool:
            partial = before.clone()
            last_hits[count] = run_pass(step, partial, stop_after=count).last_hit
            return structure_of(partial) == self._structure or self._baseline.mismatch(partial) is not None

        try:
            with warnings.catch_warnings(action="ignore"), invocation.trials():
                count = 1 + bisect.bisect_left(range(1, hits + 1), True, key=is_wrong_after)
        except Error:  # a pass that is halfway may leave what cannot be compiled
            return ""
        if not (hit := last_hits.get(count)):
            return ""
        return f"\n  they hold until its rewrite {count} of {hits}: {hit.pattern.name} on {hit}"
