"""From a TOSA module to an IREE .vmfb, or to a C library."""

from tosakit.compiler.backend.iree.vmfb import compile_module, stage
from tosakit.compiler.backend.options import BuildOptions

__all__ = ["BuildOptions", "compile_module", "stage"]
