"""The PyTorch frontend: torch.export gives a graph of ATen ops, and each is lowered to TOSA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch

from tosakit.compiler.frameworks.torch import Model, Program, open_model, read_source, trace
from tosakit.compiler.frameworks.torch.dimensions import Varying, decisions_guarded
from tosakit.compiler.frameworks.torch.weightless import stand_in_examples, stand_in_weights
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.frontends.torch.importer import import_programs
from tosakit.compiler.frontends.torch.values import spec_of
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UsageError

Shapes = Mapping[str, Sequence[int]]


def import_model(source: Any, options: ImportOptions) -> Module:
    if not options.lengths:
        return import_sizes(source, options, [{}])
    with _on_the_cpu(), decisions_guarded():
        with _opened(source, options, {}) as model:
            varying = Varying.of(model, options.lengths)
            program = trace(model, gradients=options.gradients)
        return import_programs([program], with_taps=False, varying=varying)[0]


def import_sizes(source: Any, options: ImportOptions, shapes: Sequence[Shapes]) -> Module:
    """A function for each entry of `shapes`. They share their weights and their state."""
    with _on_the_cpu():
        if options.context:
            return _import_generator(source, options, shapes)
        source = read_source(source)
        return import_programs([_program(source, options, each) for each in shapes], with_taps=False)[0]


def import_layers(source: Any, options: ImportOptions) -> tuple[Module, list[Tap]]:
    return import_programs([_program(source, options, {})], with_taps=True)


def input_specs(source: Any, options: ImportOptions) -> list[TensorSpec]:
    """Without tracing the model."""
    with _opened(source, options, {}) as model:
        return [spec_of(name, tensor) for name, tensor in model.inputs.items()]


def _on_the_cpu() -> AbstractContextManager[Any]:
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextmanager
def _opened(source: Any, options: ImportOptions, shapes: Shapes) -> Iterator[Model]:
    if options.gradients and options.context:
        raise UsageError("gradients=True does not go through a cache; leave context out")
    examples = stand_in_examples(options.example_inputs) if options.weightless else options.example_inputs
    with stand_in_weights(source) if options.weightless else nullcontext():
        yield open_model(source, examples, {**options.input_shapes, **shapes}, options.context, options.signature)


def _program(source: Any, options: ImportOptions, shapes: Shapes) -> Program:
    with _opened(source, options, shapes) as model:
        return trace(model, gradients=options.gradients)


def _import_generator(source: Any, options: ImportOptions, shapes: Sequence[Shapes]) -> Module:
    with _opened(source, options, shapes[0]) as generator:
        from tosakit.compiler.frontends.torch.generation import import_generator  # which needs transformers

        return import_generator(cast(Any, generator), options, [each for each in shapes if each])
