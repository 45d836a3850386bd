"""A PyTorch model as a function of flat tensors, and as a graph of ATen ops.

The frontend and the reference runner both start here, so they agree on every name and order.
"""

from __future__ import annotations

import os
from typing import Any

from torch.export import ExportedProgram

from tosakit.compiler.frameworks.torch.archive import read_archive
from tosakit.compiler.frameworks.torch.exported import Export, ExportedModel
from tosakit.compiler.frameworks.torch.gradients import with_gradients
from tosakit.compiler.frameworks.torch.models import Model, PythonModel, Shapes
from tosakit.compiler.frameworks.torch.program import Program
from tosakit.runtime.base.errors import UsageError

__all__ = ["Model", "Program", "open_model", "read_source", "trace"]


def read_source(source: Any) -> Any:
    """The part of `open_model` that is the same for every size."""
    if isinstance(source, str | os.PathLike):
        return read_archive(source)
    return Export.of(source) if isinstance(source, ExportedProgram) else source


def open_model(
    source: Any,
    example_inputs: Any,
    input_shapes: Shapes | None = None,
    context: int | None = None,
    signature: str | None = None,
) -> Model:
    """`source` is a module, a function, an `ExportedProgram` or the path of a .pt2."""
    if context is not None:
        source = getattr(source, "_orig_mod", source)
        if not hasattr(source, "can_generate"):
            raise UsageError("context= needs a causal language model or an encoder-decoder from transformers")
        from tosakit.compiler.frameworks.torch.generation import Generator  # which needs transformers

        return Generator(source, example_inputs, input_shapes or {}, context, signature)
    if signature not in (None, "main"):
        raise UsageError(f"a torch model has no signature {signature!r}; pass a method to compile that method")
    source = read_source(source)
    kind = ExportedModel if isinstance(source, Export) else PythonModel
    return kind(source, example_inputs, input_shapes or {})


def trace(model: Model, *, gradients: bool) -> Program:
    return with_gradients(model) if gradients else model.program
