"""A `transformers` model that generates text, as functions of new tokens with its cache as state.

The model's own code is traced, against a cache of ours that speaks the library's protocol. So nothing here knows a
model by name. Importing this needs `transformers`.
"""

from tosakit.compiler.frameworks.torch.generation.generator import Generator, Programs

__all__ = ["Generator", "Programs"]
