"""LLVM IR to machine code, with the optimisations that IREE applies.

As a script it answers pickled requests, so it imports nothing of tosakit's, and starts in a twentieth of a second.
"""

from __future__ import annotations

import contextlib
import pickle
import signal
import sys

from llvmlite import binding as llvm


def object_of(
    text: str, triple: str, cpu: str, features: str, abi: str, relocation: str, as_text: bool = False, *options: str
) -> bytes:
    for option in options:  # they last, but a worker serves only one target
        llvm.set_option("tosakit", option)
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel="small", abiname=abi)
    module = _optimized(text, machine)
    return bytes(machine.emit_assembly(module).encode() if as_text else machine.emit_object(module))


def loaded(text: str) -> llvm.ExecutionEngine:
    """For this CPU, ready to call."""
    target, features = llvm.Target.from_default_triple(), llvm.get_host_cpu_features().flatten()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)
    engine = llvm.create_mcjit_compiler(_optimized(text, machine), machine)
    engine.finalize_object()
    return engine


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(object_of(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
