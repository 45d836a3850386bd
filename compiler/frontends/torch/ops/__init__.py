"""The lowerings of ATen ops, by family. Importing this registers them all."""

from tosakit.compiler.frontends.torch.ops import (
    arithmetic,
    convolution,
    functions,
    indexing,
    layout,
    linear,
    normalization,
    pooling,
    reduction,
    resampling,
    scattering,
)

__all__ = [
    "arithmetic",
    "convolution",
    "functions",
    "indexing",
    "layout",
    "linear",
    "normalization",
    "pooling",
    "reduction",
    "resampling",
    "scattering",
]
