"""Our CPU kernels: shape-specialised vector code, and the plan by which a module runs it."""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.fusion.control import forward_constants
from tosakit.compiler.cpu.fusion.pairing import pair_products
from tosakit.compiler.cpu.fusion.prepare import prepare
from tosakit.compiler.cpu.fusion.pruning import PRUNING
from tosakit.compiler.cpu.fusion.sinking import sink_into_loops
from tosakit.compiler.cpu.fusion.tabulate import tabulate
from tosakit.compiler.cpu.kernels.stage import Options
from tosakit.compiler.cpu.lowered import LoweredModule
from tosakit.compiler.cpu.plan.planner import make_plan
from tosakit.compiler.cpu.plan.records import Plan
from tosakit.compiler.cpu.plan.tuning import Tuner
from tosakit.compiler.cpu.targets import TARGETS, target_for
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import rewrite_all

__all__ = ["TARGETS", "LoweredModule", "Options", "Plan", "Target", "plan", "target_for"]


def plan(module: Module, options: Options, tune_seconds: float = 0.0) -> Plan:
    """Rewrite `module`, in place, in the ops that have kernels, and plan it."""
    with module.mlir.context, ir.Location.unknown():
        forward_constants(module)
        prepare(module)
        if options.target.is_microcontroller:
            rewrite_all(module, [PRUNING])
            pair_products(module)
            sink_into_loops(module)
            options = replace(options, small=True)
        tabulate(module)
        return make_plan(module, options, Tuner(tune_seconds) if tune_seconds else None)
