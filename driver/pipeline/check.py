"""Running the model after each pass, to find the first that changes its results."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.module import Module
from tosakit.inputs.examples import supplier_of
from tosakit.passes import Pass
from tosakit.passes.engine.base import describe
from tosakit.passes.engine.structure import structure_of
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import CompileError, MismatchError, PassError, RunError, UnsupportedError
from tosakit.runtime.differences import difference
from tosakit.runtime.executable import Executable, results_of
from tosakit.runtime.samples import random_inputs

# Calls follow one another, so they exercise a model's state too. The larger inputs reach bounds such as ReLU6's.
_SCALES_OF_FLOAT_INPUTS = (1, 1, 8)
_SUMS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d", "tosa.matmul", "tosa.transpose_conv2d")

Results = list[tuple[TensorSpec, NDArray[Any]]]


class NumericsChecker:
    """Compares each state of a module with the one that it started from, so that small errors cannot add up unseen."""

    def __init__(self, module: Module, inputs: Any) -> None:
        """`inputs` are for the first signature, as `verify` takes them. None stands for random ones."""
        self._original = module.clone()
        supplier = supplier_of(inputs)
        self._inputs = supplier(module.signatures[0].inputs) if supplier else None
        self._structure = structure_of(module)
        self._expected: Results | None = None
        self._rounds_floats = any(op.name in _SUMS and op.result.dtype.kind == "f" for op in module.walk())

    def check(self, module: Module, step: Pass) -> None:
        structure = structure_of(module)
        if structure == self._structure:
            return
        self._structure = structure
        if self._expected is None:
            with progress.step("Running the model before any pass"):
                self._expected = self._run(self._original)
            self._warn_if_blind(self._expected)
        if module.signatures != self._original.signatures:
            raise PassError(f"the pass {describe(step)} changes the model's inputs or outputs, so it cannot be checked")
        try:
            with progress.step(f"Checking {step.name}"):
                results = self._run(module)
        except (CompileError, RunError, UnsupportedError) as error:
            raise PassError(f"the model no longer runs after the pass {describe(step)}: {error}") from error

        pairs = zip(results, self._expected, strict=True)
        gaps = [(spec, difference(got, expected)) for (spec, got), (_, expected) in pairs]
        wrong = [(spec, gap) for spec, gap in gaps if not gap.agrees and gap.error > self._steps_allowed(spec)]
        if wrong:
            spec, gap = max(wrong, key=lambda item: item[1].relative)
            raise MismatchError(
                f"the pass {describe(step)} changes the numbers: the output {spec.name!r} is off by up to "
                f"{gap.error:.3g}, where its values reach {gap.extent:.3g} and the tolerance is {gap.tolerance:.3g}"
            )

    def _steps_allowed(self, spec: TensorSpec) -> int:
        """A float sum in another order may round to the next quantized value."""
        return int(self._rounds_floats and spec.scale is not None)

    def _run(self, module: Module) -> Results:
        # Winograd would add an error of its own wherever a pass makes it apply, or keeps it from applying.
        executable = Executable(compile_module(module, threads=1, winograd=False), threads=1)
        results: Results = []
        for position, entry in enumerate(executable.signatures.values()):
            for seed, scale in enumerate(_SCALES_OF_FLOAT_INPUTS):
                drawn = [np.asarray(x * scale) if x.dtype.kind == "f" else x for x in random_inputs(entry, seed)]
                outputs = results_of(entry, self._inputs if self._inputs is not None and position == 0 else drawn)
                results += zip(entry.outputs, outputs, strict=True)
        return results

    def _warn_if_blind(self, expected: Results) -> None:
        first = dict(expected)
        if self._inputs is None and all(difference(values, first[spec]).agrees for spec, values in expected):
            warnings.warn(
                "the outputs are the same for all the random inputs, so checking each pass proves little", stacklevel=2
            )
