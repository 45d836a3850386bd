"""The PyTorch frontend: torch.export gives a graph of ATen ops, and each is lowered to TOSA."""

from __future__ import annotations

from typing import Any

from tosakit.compiler.frameworks.torch import Program, open_model, trace
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.frontends.torch.importer import import_program
from tosakit.compiler.tosa.module import Module
from tosakit.runtime.base.errors import UsageError


def import_model(source: Any, options: ImportOptions) -> Module:
    return import_program(_program(source, options), with_taps=False)[0]


def import_layers(source: Any, options: ImportOptions) -> tuple[Module, list[Tap]]:
    return import_program(_program(source, options), with_taps=True)


def _program(source: Any, options: ImportOptions) -> Program:
    if options.signature not in (None, "main"):
        raise UsageError(f"a torch model has no signature {options.signature!r}; pass a method to compile that method")
    return trace(open_model(source, options.example_inputs, options.input_shapes), gradients=options.gradients)
