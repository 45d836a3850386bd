"""Build a module from a Python function of tensors, and run it."""

from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.core.module import build
from tosakit.runtime.executable import Executable

__all__ = ["build", "run"]


def run(module, *arrays, **options):
    """The outputs, always as a list."""
    outputs = Executable(compile_module(module, **options), threads=options.get("threads", 1))(*arrays)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]
