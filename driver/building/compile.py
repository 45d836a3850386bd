"""The whole way from a model to an executable."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tosakit.building import cache
from tosakit.compiler.backend import BuildOptions, stage
from tosakit.compiler.backend.iree import invocation
from tosakit.compiler.tosa.module import Module
from tosakit.inputs.sources import Source
from tosakit.pipeline.optimize import is_builtin, optimize
from tosakit.pipeline.spec import Passes
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.files import cache_folder
from tosakit.runtime.executable import Entry, Executable, load_executable, manifest_of, open_executable


def compile(
    source: Any,
    example_inputs: Any = None,
    passes: Passes = "default",
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
    *,
    tune: float = 0.0,
    winograd: bool = True,
) -> Executable:
    """Compile a module, or any source that `load` takes.

    `backend="iree"` uses IREE's kernels in place of tosakit's. `threads` defaults to the cores that this process
    may use. `tune` is the seconds to spend timing schedules. `winograd=False` computes 3x3 convolutions directly.
    """
    options = BuildOptions(target, backend, threads, tune, winograd)
    return Recipe.of(passes, options).build(Source.of(source, example_inputs))


@dataclass(frozen=True)
class Recipe:
    """How to compile. `builtin_passes` names what `optimize` runs, if that is nothing but tosakit's own code."""

    optimize: Callable[[Module], Module]
    builtin_passes: str | None
    options: BuildOptions
    cached: bool = True

    @classmethod
    def of(cls, passes: Passes, options: BuildOptions) -> Recipe:
        builtin = str(passes) if is_builtin(passes) else None
        return cls(lambda module: optimize(module, passes), builtin, options)

    def entry(self, source: Source) -> Entry:
        """The signature that `source` names, where the source may be a .vmfb already."""
        if not source.is_compiled:
            return self.build(source)
        options = self.options
        executable, name = load_executable(source.model, options.threads), source.options.signature
        as_built = [
            BuildOptions(target, threads=options.threads) for target in ("host", manifest_of(executable).target)
        ]
        if source.options.input_shapes or source.sizes or self.builtin_passes != "default" or options not in as_built:
            raise UsageError(f"{source.model} is already compiled, so its shapes, passes, kernels and target are fixed")
        if name is not None and name not in executable.signatures:
            raise UsageError(f"{source.model} has no signature {name!r}; it has {list(executable.signatures)}")
        return executable if name is None else executable.signatures[name]

    def build(self, source: Source) -> Executable:
        options = self.options
        cached = self.cached and not options.tune_seconds and cache_folder() is not None and not source.is_compiled
        key = cache.key_of_source(source, self.builtin_passes, options) if cached and self.builtin_passes else None
        if key and (executable := cache.fetch(key, options.threads)):
            return executable
        module = self.optimize(source.load())
        if cached and not key:
            key = cache.key_of_module(module, options)
            if executable := cache.fetch(key, options.threads):
                return executable
        with invocation.job() as job:
            with progress.step("Tuning kernels" if options.tune_seconds else "Generating kernels"):
                stage(job, module, options)
            del module
            gc.collect(1)  # the weights can go before IREE needs its own memory
            with progress.step("Compiling with IREE"):
                vmfb = job.run()
            if key:
                cache.store(key, vmfb)
            return open_executable(vmfb, options.threads, "the executable")
