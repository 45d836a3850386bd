"""From a model to TOSA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tosakit.building.garbage import no_full_collections
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base.errors import UsageError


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
    sequences: int = 1,
    logits_to_keep: int = 1,
) -> Module:
    """Import a model to TOSA, running no passes.

    `source` is a path, .tflite bytes, a Keras model, a torch module, a function of torch tensors or an
    `ExportedProgram`. `example_inputs` give the shapes and dtypes that a Python model is traced with.

    `dims` names axes, as in `{"ids": ("_", "seq")}`, and `sizes` lists what to compile, as in `{"seq": [16, 64]}`.
    `pad` names the axes along which zeros are harmless, so that sizes in between can be padded.
    `context` gives a `transformers` model that generates text a cache of that many tokens, for each of `sequences`.
    A call returns the logits of its last `logits_to_keep` tokens, or of all for 0.
    """
    shaping: dict[str, Any] = {"dims": dims, "sizes": sizes, "pad": pad, "context": context}
    model = Source.of(source, example_inputs, input_shapes, signature, gradients, **shaping)
    for name, value, least in (("sequences", sequences, 1), ("logits_to_keep", logits_to_keep, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise UsageError(f"{name} is a whole number from {least} up, not {value!r}")
        if value != 1 and context is None:
            raise UsageError(f"{name} is for a model that generates text; give context too")
    if context is not None:
        options = replace(model.options, sequences=int(sequences), logits_to_keep=int(logits_to_keep))
        model = replace(model, options=options)
    with no_full_collections():
        return model.load()
