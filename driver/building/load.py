"""From a model to TOSA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tosakit.compiler.tosa.module import Module
from tosakit.inputs.sources import Source


def load(
    source: Any,
    example_inputs: Any = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    gradients: bool = False,
) -> Module:
    """Import a model to TOSA, running no passes.

    `source` is a path, .tflite bytes, a Keras model, a torch module, a function of torch tensors or an
    `ExportedProgram`. `example_inputs` give the shapes and dtypes that a Python model is traced with.
    """
    return Source.of(source, example_inputs, input_shapes, signature, gradients).load()
