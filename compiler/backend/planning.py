"""The way from a module to its plan, which every emitter, the cost model and the profiler share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from iree.compiler.passmanager import PassManager

from tosakit.compiler import cpu
from tosakit.compiler.backend.expansions import expand
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.fusion.statements import Check, Jump, Label
from tosakit.compiler.cpu.plan.records import Region
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base import host

Dump: TypeAlias = Callable[[str, str], None]  # is given a file's name and its text


def plan_in_place(module: Module, options: BuildOptions) -> cpu.Plan:
    if not all(function.is_public for function in module.functions):
        inliner = PassManager.parse("builtin.module(inline{default-pipeline=},symbol-dce)", module.mlir.context)
        inliner.run(module.mlir.operation)
    expand(module)
    target, threads = options.cpu_target, host.thread_count(options.threads)
    return cpu.plan(module, cpu.Options(target, threads, options.winograd, options.small), options.tune_seconds)


def harmless_failures(plan: cpu.Plan) -> list[str]:
    """The messages of the checks that no call reaches after it has written to the state."""
    early, late = set[str](), set[str]()
    for function in plan.functions:
        for launch in function.launches:
            program = launch.program
            writes = [
                position
                for position, each in enumerate(program)
                if isinstance(each, Phase) and any(launch.places[x].region is Region.STATE for x in each.outputs)
            ]
            first = min(writes, default=len(program)) if function.is_whole else 0
            labels = {each: position for position, each in enumerate(program) if isinstance(each, Label)}
            while back := [
                labels[x.target] for x in program[first:] if isinstance(x, Jump) and labels[x.target] < first
            ]:
                first = min(back)  # a loop's next trip
            for position, each in enumerate(program):
                if isinstance(each, Check):
                    (early if position < first else late).add(each.message)
    return sorted(early - late)


def dump_legalized(dump: Dump, module: Module) -> None:
    dump("legalized.mlir", module.mlir.operation.get_asm(large_elements_limit=16, large_resource_limit=16))


def dump_lowered(dump: Dump, lowered: cpu.LoweredModule) -> None:
    dump("plan.txt", str(lowered))
    dump("kernels.ll", "\n\n".join(lowered.library.texts))
