"""From a compiled model to one that `transformers` can drive."""

from __future__ import annotations

from typing import Any

from tosakit.runtime.executable import Executable


def as_transformers(executable: Executable, model: Any) -> Any:
    """`model`, with `executable` in the place of its layers, so that its own `generate` runs the compiled code.

    `model` is what was loaded with `context`, or its name or folder, from which only the configuration is read.
    """
    from tosakit.compiler.frameworks.torch.generation.adapter import adapted  # which needs transformers

    return adapted(executable, model)
