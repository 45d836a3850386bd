"""The way from a module to its plan, which every emitter, the cost model and the profiler share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from iree.compiler.passmanager import PassManager

from tosakit.compiler import cpu
from tosakit.compiler.backend.expansions import expand
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base import host

Dump: TypeAlias = Callable[[str, str], None]  # is given a file's name and its text


def plan_in_place(module: Module, options: BuildOptions) -> cpu.Plan:
    if not all(function.is_public for function in module.functions):
        inliner = PassManager.parse("builtin.module(inline{default-pipeline=},symbol-dce)", module.mlir.context)
        inliner.run(module.mlir.operation)
    expand(module)
    machine, threads = cpu.machine_for(options.target), host.thread_count(options.threads)
    return cpu.plan(module, cpu.Options(machine, threads, options.winograd, options.small), options.tune_seconds)


def dump_legalized(dump: Dump, module: Module) -> None:
    dump("legalized.mlir", module.mlir.operation.get_asm(large_elements_limit=16, large_resource_limit=16))


def dump_image(dump: Dump, image: cpu.Image) -> None:
    dump("plan.txt", str(image))
    dump("kernels.ll", "\n\n".join(image.library.texts))
