"""What every frontend is asked, and what it answers for a layer-by-layer check.

A frontend package has two entry points:

    import_model(source, options) -> Module
    import_layers(source, options) -> tuple[Module, list[Tap]]

The second module's default function returns the model's outputs, then one tensor for each tap. Two more
entry points are optional, and save importing a model once for each of its sizes:

    input_specs(source, options) -> Sequence[TensorSpec]
    import_sizes(source, options, shapes) -> Module       # a function for each mapping of inputs to shapes
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tosakit.compiler.frontends.custom_ops import CustomOps, declared_custom_ops
from tosakit.compiler.tosa import Origin


@dataclass(frozen=True)
class ImportOptions:
    example_inputs: Any = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    signature: str | None = None
    gradients: bool = False
    context: int | None = None  # how many tokens a causal language model keeps in its cache
    sequences: int = 1  # how many texts it reads at once
    logits_to_keep: int = 1  # for how many of a call's last tokens it gives logits; 0 is for all
    weightless: bool = False  # weights that have no values get stand-ins, so the module is good only for its cost
    # The shapes of the inputs that a call may make shorter, with a `Size` for each such axis. See docs/lengths.md.
    lengths: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    custom_ops: CustomOps = field(default_factory=declared_custom_ops)


@dataclass(frozen=True)
class Tap:
    """One result of a source op. `key` is how the framework's reference runner knows it."""

    key: str
    origin: Origin
