"""The whole way from a model to an executable."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tosakit import progress
from tosakit.compiler.backend import compile_module
from tosakit.runtime import Executable
from tosakit.sources import Source


def compile(
    source: Any,
    example_inputs: Any = None,
    passes: Any = "default",
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
) -> Executable:
    """Compile a module, or any source that `load` takes."""
    module = Source.of(source, example_inputs).load()
    if passes != "none":
        from tosakit.pipeline import optimize

        module = optimize(module, passes)
    with progress.step("Compiling"):
        return Executable(compile_module(module, target=target, backend=backend, threads=threads), threads)


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Executable:
    """Open a .vmfb that tosakit saved."""
    return Executable(Path(path).read_bytes(), threads=threads)
