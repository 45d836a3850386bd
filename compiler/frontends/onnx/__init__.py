"""The ONNX frontend: a graph to TOSA, op by op."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tosakit.compiler.frameworks.onnx import inputs
from tosakit.compiler.frameworks.onnx.reading import Model
from tosakit.compiler.frontends.custom_ops import declared_custom_ops
from tosakit.compiler.frontends.onnx import definitions
from tosakit.compiler.frontends.onnx.importer import Importer
from tosakit.compiler.frontends.onnx.registry import built_in
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import BuildError, FileError, UnsupportedError, UsageError


def import_model(source: Any, options: ImportOptions) -> Module:
    with _opened(source, options) as model:
        return Importer(model, options).export(tapped=False)[0]


def import_layers(source: Any, options: ImportOptions) -> tuple[Module, list[Tap]]:
    """A tap's key is the name of its tensor. A loop, a conditional or a function counts as one op."""
    with _opened(source, options) as model:
        return Importer(model, options).export(tapped=True)


def input_specs_at(source: Any, options: ImportOptions, shapes: Mapping[str, Sequence[int | None]]) -> list[TensorSpec]:
    with _opened(source, options) as model:
        return inputs.input_specs(model.proto.graph, options.example_inputs, {**shapes, **options.input_shapes})


def named_axes(source: Any) -> dict[str, list[int | str | None]]:
    with _opened(source, ImportOptions()) as model:
        return inputs.named_axes(model.proto.graph)


def external_files(source: Any) -> list[Path]:
    with _opened(source, ImportOptions()) as model:
        return model.external_files()


def supported_ops() -> list[tuple[str, bool, str]]:
    """Each op's name, whether it is outside ONNX's standard, and a note."""
    notes = dict.fromkeys(definitions.defined_ops(), "through its definition") | dict.fromkeys(built_in(), "")
    rows = [(name, "::" in name, note) for name, note in notes.items()]
    return sorted([*rows, *((name, True, "yours") for name in declared_custom_ops())], key=lambda row: (row[1], row[0]))


@contextmanager
def _opened(source: Any, options: ImportOptions) -> Iterator[Model]:
    if options.signature not in (None, "main"):
        raise UsageError(f"an ONNX model has one graph, so it has no signature {options.signature!r}")
    subject = os.fspath(source) if isinstance(source, str | os.PathLike) else "the ONNX model"
    try:
        yield Model.read(source)
    except (FileError, UnsupportedError, BuildError) as error:
        kind = FileError if isinstance(error, FileError) else UnsupportedError
        raise kind(f"cannot import {subject}: {error}") from error.__cause__
