"""Import models to TOSA, rewrite them in Python, and compile them with IREE."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tosakit.runtime.base.errors import Error

if TYPE_CHECKING:
    from tosakit.analysis.benchmark import benchmark
    from tosakit.analysis.compare import compare
    from tosakit.analysis.cost import cost
    from tosakit.analysis.profile import profile
    from tosakit.analysis.verify import verify
    from tosakit.building.adapt import as_transformers
    from tosakit.building.compile import compile
    from tosakit.building.load import load
    from tosakit.building.partition import partition
    from tosakit.building.quantize import quantize
    from tosakit.compiler.cost.device import Device
    from tosakit.compiler.frontends.tflite import custom_op
    from tosakit.compiler.tosa.core.module import Module
    from tosakit.exporting.export import export
    from tosakit.inputs.data.datasets import DataSet
    from tosakit.pipeline.extract import extract
    from tosakit.pipeline.optimize import optimize
    from tosakit.runtime.executable import Executable, load_executable

__all__ = [
    "DataSet",
    "Device",
    "Error",
    "Executable",
    "Module",
    "as_transformers",
    "benchmark",
    "compare",
    "compile",
    "cost",
    "custom_op",
    "export",
    "extract",
    "load",
    "load_executable",
    "optimize",
    "partition",
    "profile",
    "quantize",
    "verify",
]

# Each name is imported on first use, so that `tosakit --help` loads neither NumPy nor MLIR.
_HOMES = {
    "DataSet": "inputs.data.datasets",
    "Device": "compiler.cost.device",
    "Executable": "runtime.executable",
    "Module": "compiler.tosa.core.module",
    "as_transformers": "building.adapt",
    "benchmark": "analysis.benchmark",
    "compare": "analysis.compare",
    "compile": "building.compile",
    "cost": "analysis.cost",
    "custom_op": "compiler.frontends.tflite",
    "export": "exporting.export",
    "extract": "pipeline.extract",
    "load": "building.load",
    "load_executable": "runtime.executable",
    "optimize": "pipeline.optimize",
    "partition": "building.partition",
    "profile": "analysis.profile",
    "quantize": "building.quantize",
    "verify": "analysis.verify",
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
