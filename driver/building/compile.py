"""The whole way from a model to an executable."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from tosakit.building import cache
from tosakit.building.callbacks import Callbacks, chain
from tosakit.building.garbage import no_full_collections
from tosakit.compiler.backend import BuildOptions, stage
from tosakit.compiler.backend.iree import invocation
from tosakit.compiler.backend.planning import Dump
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.compiled import open_entry
from tosakit.inputs.models.sources import Source
from tosakit.pipeline.optimize import is_builtin, optimize
from tosakit.pipeline.spec import Passes
from tosakit.runtime.base import progress
from tosakit.runtime.base.files import atomic_write, cache_folder
from tosakit.runtime.executable import Entry, Executable, open_executable

_WORTH_COLLECTING = 50 << 20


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
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    gradients: bool = False,
    dims: Dims | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    pad: Sequence[str] | None = None,
    context: int | None = None,
    callbacks: Callbacks | None = None,
) -> Executable:
    """Compile a module, or any source that `load` takes.

    `backend="iree"` uses IREE's kernels in place of tosakit's. `threads` defaults to the cores that this process
    may use. `tune` is the seconds to spend timing schedules. `winograd=False` computes 3x3 convolutions directly.
    `callbacks` maps the name of a partition's device, or of a custom op, to a function `(part, *arrays)` that runs it.
    The other keywords are those of `load`.
    """
    options = BuildOptions(target, backend, threads, tune, winograd)
    model = Source.of(
        source, example_inputs, input_shapes, signature, gradients, dims=dims, sizes=sizes, pad=pad, context=context
    )
    return Recipe.of(passes, options, callbacks).build(model)


@dataclass(frozen=True)
class Recipe:
    """How to compile. `builtin_passes` names what `optimize` runs, if that is nothing but tosakit's own code."""

    optimize: Callable[[Module], Module]
    builtin_passes: str | None
    options: BuildOptions
    cached: bool = True
    dump_folder: str | None = None
    callbacks: Callbacks | None = None

    @classmethod
    def of(cls, passes: Passes, options: BuildOptions, callbacks: Callbacks | None = None) -> Recipe:
        builtin = str(passes) if is_builtin(passes) else None
        return cls(lambda module: optimize(module, passes), builtin, options, callbacks=callbacks)

    @property
    def dump(self) -> Dump | None:
        """Writes the back end's own forms of the module."""

        def write(name: str, text: str) -> None:
            with atomic_write(Path(self.dump_folder or "", name), durable=False) as file:
                file.write(text.encode(errors="backslashreplace"))

        return None if self.dump_folder is None else write

    def entry(self, source: Source) -> Entry:
        """The signature that `source` names, where the source may be a .vmfb already."""
        if not source.is_compiled:
            return self.build(source)
        options = self.options
        plain = self.builtin_passes == "default" and options == BuildOptions(options.target, threads=options.threads)
        as_it_is = plain and not source.options.input_shapes and not source.sizes and not self.callbacks
        return open_entry(source.model, source.options.signature, options.threads, options.target, as_it_is=as_it_is)

    @no_full_collections()
    def build(self, source: Source) -> Executable:
        if self.callbacks:  # a chain is called as an executable is, but cannot be saved
            between = replace(self, callbacks=None)
            return cast(Executable, chain(source.load(), self.callbacks, lambda part: between.build(Source.of(part))))
        options = self.options
        is_plain = not (options.tune_seconds or self.dump or source.is_compiled)
        cached = self.cached and is_plain and cache_folder() is not None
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
                stage(job, module, options, self.dump)
            with progress.step("Compiling with IREE"):
                vmfb = job.run()
            del module
            if vmfb.stat().st_size > _WORTH_COLLECTING:
                gc.collect()  # the plan's cycles hold the model's weights
            if key:
                cache.store(key, vmfb)
            return open_executable(vmfb, options.threads, "the executable")
