"""LLVM IR to machine code in this process, with the optimisations that IREE applies."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from llvmlite import binding as llvm

from tosakit.compiler.cpu.machine import Machine


def cpu_name(machine: Machine) -> str:
    return str(llvm.get_host_cpu_name()) if machine.cpu == "host" else machine.cpu


def object_of(text: str, architecture: str, cpu: str, features: Iterable[str]) -> bytes:
    """Position-independent ELF."""
    _initialize()
    target = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    wanted = ",".join(f"+{name}" for name in features)
    machine = target.create_target_machine(cpu, wanted, opt=3, reloc="pic", codemodel="small")
    return bytes(machine.emit_object(_optimized(text, machine)))


def loaded(text: str) -> llvm.ExecutionEngine:
    """For this CPU, ready to call."""
    _initialize()
    target, features = llvm.Target.from_default_triple(), llvm.get_host_cpu_features().flatten()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)
    engine = llvm.create_mcjit_compiler(_optimized(text, machine), machine)
    engine.finalize_object()
    return engine


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_target()
    llvm.initialize_native_asmparser()


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module
