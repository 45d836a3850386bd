"""From a TOSA module to an IREE .vmfb."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tosakit.compiler import cpu
from tosakit.compiler.backend import planning
from tosakit.compiler.backend.iree import emitter, entries, interface, invocation
from tosakit.compiler.backend.iree.legalize import legalize
from tosakit.compiler.backend.iree.parallelism import gains_from_threads
from tosakit.compiler.backend.iree.targets import gpu_for
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.cpu.codegen.constants import ConstantPool
from tosakit.compiler.cpu.layout.library import Library
from tosakit.compiler.cpu.plan.planner import initial_values
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.filled import filled_variables
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.manifest import Kernels, Manifest, State, StateVariable
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.versions import version_of

_FLAGS = (
    "--iree-input-type=tosa",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # it compiles and runs a second module; what is left is computed on loading
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its checksums take seconds, and would be those of the weights' placeholder
    "--mlir-print-debuginfo",  # so that an error names its layer
    "--mlir-elide-elementsattrs-if-larger=16",
    "--mlir-elide-resource-strings-if-larger=16",
)
# Where it compiles nothing of a model.
_SHELL_FLAGS = ("--iree-llvmcpu-link-ukernel-bitcode=false", "--verify=false", "--mlir-disable-threading")
_CPU_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class Prepared:
    """What iree-compile is given, and what is added to its output."""

    module: Module
    flags: tuple[str, ...]
    weights: ConstantPool | None
    manifest: Manifest


def compile_module(module: Module, **options: Any) -> bytes:
    """The .vmfb. `options` are the fields of `BuildOptions`."""
    with invocation.job() as job:
        stage(job, module, BuildOptions(**options))
        return job.run().read_bytes()


def stage(job: invocation.Job, module: Module, options: BuildOptions, dump: planning.Dump | None = None) -> None:
    """Give `job` all that it needs. Our kernels are already being compiled by then."""
    if not gpu_for(options.target) and "vmfb" not in (forms := cpu.target_for(options.target).outputs):
        raise UsageError(
            f"IREE's runtime does not run on {options.target}; make a library with `tosakit compile --emit {forms[0]}` "
            "or `tosakit.export`, which `verify --executable` checks"
        )
    target = cpu.target_for(options.target) if options.uses_our_kernels else None
    library = Library(target, compile=job.linking_for(target).add) if target else None
    prepared = prepare(module, options, library, dump)
    job.write(prepared.module, prepared.flags, prepared.manifest, prepared.weights)


def prepare(
    module: Module, options: BuildOptions, library: Library | None = None, dump: planning.Dump | None = None
) -> Prepared:
    """Lower a copy of `module` to what IREE can compile for the target, and to our kernels if they have a `library`."""
    signatures = tuple(module.signatures)
    if not signatures:
        raise UsageError("the module has no public function to compile")
    module = module.clone()
    has_loops = any(op.name == "tosa.while_loop" for op in module.walk())
    initial = initial_values(module)
    lowered = cpu.LoweredModule(planning.plan_in_place(module, options), library) if library else None
    ours = lowered.plan.variables if lowered else {}
    if lowered:
        lowered.finish(entries.functions(lowered))
    if dump and lowered:
        planning.dump_legalized(dump, module)
        planning.dump_lowered(dump, lowered)
    reset = (
        interface.add_reset(module, {name: x for name, x in initial.items() if name not in ours}) if initial else None
    )
    state = _state_of(module, initial, lowered) if initial else None
    kernels = _kernels_of(lowered, reset.symbol if reset else None, len(ours) == len(initial)) if lowered else None
    if lowered:
        emitter.emit(module, lowered, reset)
    gpu = gpu_for(options.target)
    own_threads = lowered is not None and lowered.plan.workers > 1
    iree_threads = not own_threads and gpu is None and gains_from_threads(module)  # they would slow our calls
    legalize(module)
    if dump and not lowered:
        planning.dump_legalized(dump, module)
    interface.declare_unsigned_results(module)
    target = None if gpu else cpu.target_for(options.target)
    manifest = Manifest(
        signatures=signatures,
        stateful=bool(initial),
        target=options.target,
        device=gpu.driver if gpu else "cpu",
        architecture=target.architecture if target else "",
        features=tuple(sorted(target.features)) if target else (),
        threads=host.thread_count(options.threads) if iree_threads or own_threads else 1,
        parallel=iree_threads or own_threads,
        iree_version=version_of("iree-base-compiler"),
        tosakit_version=version_of("tosakit"),
        own_threads=own_threads,
        reset=reset.symbol if reset else "",
        has_loops=has_loops,
        kernels=kernels,
        state=state,
    )
    flags = gpu.iree_flags if gpu else (*_CPU_FLAGS, *cpu.target_for(options.target).iree_flags)
    if kernels and not kernels.left_to_iree:
        flags = (*flags, *_SHELL_FLAGS)
    return Prepared(module, (*_FLAGS, *flags), lowered.weights if lowered else None, manifest)


def _kernels_of(lowered: cpu.LoweredModule, reset: str | None, keeps_all_state: bool) -> Kernels:
    plan = lowered.plan
    starts = {each.function.symbol: lowered.starts[each.launches[0]] for each in plan.functions if each.is_whole}
    if reset and keeps_all_state and len(starts) == len(plan.functions):
        starts[reset] = lowered.starts[plan.reset]
    elif reset:
        starts = {}  # IREE is free to move the memory in a call of its own, and the state is in there
    left = [repr(op) for each in plan.functions for op in each.left]
    harmless = planning.harmless_failures(plan)
    return Kernels(
        starts, lowered.failures, len(plan.phases), lowered.memory_bytes, left, harmless, entries.has_win64(lowered)
    )


def _state_of(module: Module, initial: Mapping[str, Tensor], lowered: cpu.LoweredModule | None) -> State:
    """Adds the functions for the variables that IREE keeps."""
    offsets = (
        {name: lowered.header_bytes + place.at for name, (_, place) in lowered.plan.variables.items()}
        if lowered
        else {}
    )
    values = {name: x for name, x in initial.items() if x.size}
    filled = {name: part for name, part in filled_variables(module).items() if part.counter in values}
    variables = [
        StateVariable(name, list(x.shape), x.dtype.name, offsets.get(name), *filled.get(name, ()))
        for name, x in values.items()
    ]
    theirs = {name: x for name, x in values.items() if name not in offsets}
    return State(variables, *(interface.add_state_access(module, theirs) if theirs else ()))
