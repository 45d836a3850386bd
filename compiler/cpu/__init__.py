"""Our CPU kernels: shape-specialised vector code, which IREE compiles as it stands."""

from __future__ import annotations

from iree.compiler import ir

from tosakit.compiler.cpu.codegen.pool import Pool, write_safetensors
from tosakit.compiler.cpu.fusion.prepare import prepare
from tosakit.compiler.cpu.fusion.tabulate import tabulate
from tosakit.compiler.cpu.kernels.stage import Options
from tosakit.compiler.cpu.machine import TARGETS, Machine, machine_for
from tosakit.compiler.cpu.plan.lowering import Launch, Lowering
from tosakit.compiler.cpu.plan.tuning import Tuner
from tosakit.compiler.tosa.module import Module

__all__ = ["TARGETS", "Launch", "Machine", "Pool", "lower", "machine_for", "write_safetensors"]


def lower(
    module: Module,
    machine: Machine,
    *,
    threads: int = 1,
    winograd: bool = True,
    tune_seconds: float = 0.0,
    merge: bool = True,
) -> tuple[list[Launch], list[Pool]]:
    """Replace every op that has a kernel with a dispatch, in place. The module then needs the pools as parameters.

    Phases that follow each other share a dispatch, because IREE takes a microsecond to start one, and its
    barrier between threads far longer. A profile turns `merge` off.
    """
    with module.mlir.context, ir.Location.unknown():
        prepare(module)
        tabulate(module)
        tuner = Tuner(tune_seconds) if tune_seconds else None
        lowering = Lowering(Options(machine, threads, winograd), merge, tuner)
        for function in module.functions:
            lowering.lower_block(function)
        lowering.finish(module.mlir)
    return lowering.launches, lowering.pools
