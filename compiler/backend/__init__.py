"""From a TOSA module to an IREE .vmfb."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tosakit.compiler import cpu
from tosakit.compiler.backend.iree import invocation
from tosakit.compiler.backend.iree.parallelism import gains_from_threads
from tosakit.compiler.backend.iree.targets import GPU_TARGETS, gpu_for
from tosakit.compiler.backend.legalize import legalize, narrow_accumulators
from tosakit.compiler.tosa import Block
from tosakit.compiler.tosa.module import Module
from tosakit.runtime.abi.manifest import Manifest
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.versions import version_of

_BACKENDS = ("tuned", "iree")
_FLAGS = (
    "--iree-input-type=tosa",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # it compiles and runs a second module; what is left is computed on loading
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--mlir-print-debuginfo",  # so that an error names its layer
    "--mlir-elide-elementsattrs-if-larger=16",
    "--mlir-elide-resource-strings-if-larger=16",
)
_CPU_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class BuildOptions:
    target: str = "host"
    backend: str = "tuned"
    threads: int | None = None
    tune_seconds: float = 0.0
    winograd: bool = True
    merge: bool = True  # off, each kernel has a dispatch of its own, which a profile can time

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise UsageError(f"there is no back end {self.backend!r}; choose {' or '.join(map(repr, _BACKENDS))}")
        if not isinstance(self.target, str) or not (self.target in ("host", *cpu.TARGETS) or gpu_for(self.target)):
            choices = ", ".join(["host", *cpu.TARGETS, *GPU_TARGETS])
            raise UsageError(f"there is no target {self.target!r}; choose from {choices}")
        if not isinstance(self.tune_seconds, int | float) or not 0 <= self.tune_seconds < math.inf:
            raise UsageError(f"the time for tuning must be a number of seconds, not {self.tune_seconds!r}")
        if self.tune_seconds and (self.backend, self.target) != ("tuned", "host"):
            raise UsageError(
                "tuning times tosakit's kernels on this machine, so it needs the default target and back end"
            )
        host.thread_count(self.threads)


@dataclass(frozen=True)
class Prepared:
    """What iree-compile is given."""

    module: Module
    flags: tuple[str, ...]
    kernels: list[cpu.Launch]
    weights: list[cpu.Pool]
    manifest: Manifest


def compile_module(module: Module, **options: Any) -> bytes:
    """The .vmfb. `options` are the fields of `BuildOptions`."""
    with invocation.job() as job:
        stage(job, module, BuildOptions(**options))
        return job.run().read_bytes()


def stage(job: invocation.Job, module: Module, options: BuildOptions) -> None:
    """Give `job` all that it needs, so that the module's memory can be freed before it runs."""
    prepared = prepare(module, options)
    job.write(prepared.module, prepared.flags, prepared.manifest)
    if prepared.weights:
        with job.parameters() as file:
            cpu.write_safetensors(prepared.weights, file)


def prepare(module: Module, options: BuildOptions) -> Prepared:
    """Lower a copy of `module` to what IREE can compile for the target."""
    signatures = tuple(module.signatures)
    if not signatures:
        raise UsageError("the module has no public function to compile")
    gpu = gpu_for(options.target)
    threads = host.thread_count(options.threads)
    stateful = any(op.name == "tosa.variable" for op in Block(module.mlir.body).ops)
    module = module.clone()
    kernels: list[cpu.Launch] = []
    weights: list[cpu.Pool] = []
    features: set[str] = set()
    architecture = ""
    if gpu:
        flags = list(gpu.iree_flags)
    else:
        machine = cpu.machine_for(options.target)
        flags, architecture, features = [*_CPU_FLAGS, *machine.iree_flags], machine.architecture, set(machine.features)
        if options.target == "host":
            features |= {name for name, present in host.features().items() if present}
        if options.backend == "tuned":
            narrow_accumulators(module)
            kernels, weights = cpu.lower(
                module,
                machine,
                threads=threads,
                tune_seconds=options.tune_seconds,
                winograd=options.winograd,
                merge=options.merge,
            )
    pool = gpu is None and gains_from_threads(module)  # for what is left to IREE
    crew = not pool and any(launch.workers > 1 for launch in kernels)
    legalize(module)
    manifest = Manifest(
        signatures=signatures,
        stateful=stateful,
        target=options.target,
        device=gpu.driver if gpu else "cpu",
        architecture=architecture,
        features=tuple(sorted(features)),
        threads=threads if pool or crew else 1,
        parallel=pool or crew,
        iree_version=version_of("iree-base-compiler"),
        tosakit_version=version_of("tosakit"),
        crew=crew,
    )
    return Prepared(module, (*_FLAGS, *flags), kernels, weights, manifest)
