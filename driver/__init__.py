"""Import models to TOSA, rewrite them in Python, and compile them with IREE."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tosakit.runtime.base.errors import Error

if TYPE_CHECKING:
    from tosakit.benchmarking import benchmark
    from tosakit.comparing import compare
    from tosakit.compiler.frontends.tflite import custom_op
    from tosakit.compiler.tosa.module import Module
    from tosakit.compiling import compile
    from tosakit.costing import cost
    from tosakit.pipeline import optimize
    from tosakit.profiling import profile
    from tosakit.runtime.executable import Executable, load_executable
    from tosakit.sources import load
    from tosakit.verifying import verify

__all__ = [
    "Error",
    "Executable",
    "Module",
    "benchmark",
    "compare",
    "compile",
    "cost",
    "custom_op",
    "load",
    "load_executable",
    "optimize",
    "profile",
    "verify",
]

# Each name is imported on first use, so that `tosakit --help` loads neither NumPy nor MLIR.
_HOMES = {
    "Executable": "runtime.executable",
    "Module": "compiler.tosa.module",
    "benchmark": "benchmarking",
    "compare": "comparing",
    "compile": "compiling",
    "cost": "costing",
    "custom_op": "compiler.frontends.tflite",
    "load": "sources",
    "load_executable": "runtime.executable",
    "optimize": "pipeline",
    "profile": "profiling",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("tosakit.runtime.base.versions").version_of("tosakit")
    if name not in _HOMES:
        raise AttributeError(f"module 'tosakit' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tosakit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
