"""What a compiled module launches: read from the plan for our kernels, and from IREE's IR for its own."""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.iree import invocation, vmfb
from tosakit.compiler.backend.planning import plan_in_place
from tosakit.compiler.cost import launches, planned
from tosakit.compiler.cost.program import Program, program_of
from tosakit.compiler.tosa.core.module import Module, new_context
from tosakit.runtime.base import progress


def compiled_program(module: Module, options: BuildOptions) -> Program:
    """For a module that has been through its passes."""

    def find(numbered: Module, symbol: str) -> launches.Launches:
        if options.uses_our_kernels:
            return planned.read_plan(plan_in_place(numbered, replace(options, tune_seconds=0)), symbol)
        prepared, context = vmfb.prepare(numbered, options), new_context()
        flags = (*prepared.flags, *launches.FLAGS)
        texts = (invocation.iree_compile(prepared.module, [*flags, f"--compile-to={p}"]) for p in launches.PHASES)
        dispatches, stream = (ir.Module.parse(text, context) for text in texts)
        return launches.read_launches(dispatches, stream, symbol)

    with progress.step("Finding the dispatches"):
        return program_of(module, find)
