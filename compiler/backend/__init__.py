"""From a TOSA module to an IREE .vmfb."""

import subprocess

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from tosakit.compiler.errors import CompileError
from tosakit.compiler.module import Module

_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-type=tosa",
]


def compile_module(module: Module, *, target: str = "host", backend: str = "tuned") -> bytes:
    """The .vmfb. Each exported function carries its signature as the reflection attribute `tosakit.signature`."""
    module = module.clone()
    with module.mlir.context:
        for function in module.functions:
            signature = ir.StringAttr.get(function.signature.to_json())
            function.operation.attributes["iree.reflection"] = ir.DictAttr.get({"tosakit.signature": signature})
    done = subprocess.run([find_tool("iree-compile"), *_FLAGS, "-"], input=module.bytecode(), capture_output=True)
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace")[:4000])
    return done.stdout
