"""A PyTorch model as a function of flat tensors, and as a graph of ATen ops.

The frontend and the reference runner both start here, so they agree on every name and order.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from tosakit.compiler.frameworks.torch.archive import read_archive
from tosakit.compiler.frameworks.torch.gradients import with_gradients
from tosakit.compiler.frameworks.torch.models import ExportedModel, Model, PythonModel
from tosakit.compiler.frameworks.torch.program import Program

__all__ = ["Model", "Program", "open_model", "trace"]


def open_model(source: Any, example_inputs: Any, input_shapes: Mapping[str, Sequence[int]] | None = None) -> Model:
    """`source` is a module, a function, an `ExportedProgram` or the path of a .pt2."""
    if isinstance(source, str | os.PathLike):
        source = read_archive(source)
    kind = ExportedModel if isinstance(source, ExportedProgram) else PythonModel
    return kind(source, example_inputs, input_shapes or {})


def trace(model: Model, *, gradients: bool) -> Program:
    return with_gradients(model) if gradients else model.program
