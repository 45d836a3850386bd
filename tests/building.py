"""Build a module from a Python function of tensors, and run it."""

import numpy as np

from tosakit.compiler.backend import compile_module
from tosakit.compiler.module import Module
from tosakit.compiler.signature import TensorSpec
from tosakit.runtime import Executable


def build(body, *examples):
    """A module whose inputs are shaped like `examples`. `body` returns a tensor or a list of them."""
    module = Module()
    specs = [TensorSpec(f"x{i}", np.shape(x), np.asarray(x).dtype) for i, x in enumerate(examples)]
    with module.function("main", specs) as function:
        results = body(*function.arguments)
        function.returns(results if isinstance(results, list | tuple) else [results])
    module.verify()
    return module


def run(module, *arrays, **options):
    """The outputs, always as a list."""
    outputs = Executable(compile_module(module, **options), threads=options.get("threads", 1))(*arrays)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]
