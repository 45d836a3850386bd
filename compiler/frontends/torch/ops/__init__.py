"""The lowerings of ATen ops, by family. Importing this registers them all."""

from tosakit.compiler.frontends.torch.ops import (
    arithmetic,
    complex_numbers,
    convolution,
    functions,
    indexing,
    layout,
    linear,
    normalization,
    pooling,
    quantization,
    reduction,
    resampling,
    scattering,
    sequences,
    sorting,
    varying,
)

__all__ = [
    "arithmetic",
    "complex_numbers",
    "convolution",
    "functions",
    "indexing",
    "layout",
    "linear",
    "normalization",
    "pooling",
    "quantization",
    "reduction",
    "resampling",
    "scattering",
    "sequences",
    "sorting",
    "varying",
]
