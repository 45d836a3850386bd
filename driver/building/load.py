"""From a model to TOSA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.sources import Source


def load(
    source: Any,
    example_inputs: Any = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    gradients: bool = False,
    *,
    dims: Dims | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    pad: Sequence[str] | None = None,
    context: int | None = None,
) -> Module:
    """Import a model to TOSA, running no passes.

    `source` is a path, .tflite bytes, a Keras model, a torch module, a function of torch tensors or an
    `ExportedProgram`. `example_inputs` give the shapes and dtypes that a Python model is traced with.

    `dims` names axes, as in `{"ids": ("_", "seq")}`, and `sizes` lists what to compile, as in `{"seq": [16, 64]}`.
    `pad` names the axes along which zeros are harmless, so that sizes in between can be padded.
    `context` gives a `transformers` causal language model a cache of that many tokens.
    """
    shaping: dict[str, Any] = {"dims": dims, "sizes": sizes, "pad": pad, "context": context}
    return Source.of(source, example_inputs, input_shapes, signature, gradients, **shaping).load()
