"""The TFLite frontend: a .tflite flatbuffer to TOSA, op by op."""

from __future__ import annotations

import os
from pathlib import Path

from tosakit.compiler.frameworks.litert.batches import built_in_batch
from tosakit.compiler.frontends.custom_ops import custom_op
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.frontends.tflite.batching import for_one_item, take_batch
from tosakit.compiler.frontends.tflite.custom import CustomOp, lowerings_with
from tosakit.compiler.frontends.tflite.entry_points import EntryPoint, entry_points
from tosakit.compiler.frontends.tflite.importer import Importer
from tosakit.compiler.frontends.tflite.reader import read_model
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import BuildError, FileError, UnsupportedError, UsageError

__all__ = ["CustomOp", "custom_op", "import_layers", "import_model"]

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_FIXED_SIZE = "; if the model has the old input size built in, convert it again at the new size or with a dynamic one"


def import_model(source: Source, options: ImportOptions) -> Module:
    """Each signature becomes a function, unless `options.signature` picks one."""
    return _import(source, options, tapped=False)[0]


def import_layers(source: Source, options: ImportOptions) -> tuple[Module, list[Tap]]:
    """A tap's key is the index of its tensor. A loop, a conditional or a composite counts as one op."""
    return _import(source, options, tapped=True)


def _import(source: Source, options: ImportOptions, *, tapped: bool) -> tuple[Module, list[Tap]]:
    if options.gradients:
        raise UsageError("gradients=True needs a PyTorch model; a .tflite holds only the forward pass")
    subject = os.fspath(source) if isinstance(source, str | os.PathLike) else "the .tflite"
    try:
        data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)
        model = read_model(data)
        first, *others = entry_points(model, options)
        if not any(entry.output_names for entry in (first, *others)):
            raise UnsupportedError("it has no output, so there is nothing to compute")
        importer = Importer(model, lowerings_with(options.custom_ops))
        importer.refuse_unknown_ops([first, *others])
        taps = _export(importer, data, first, tapped=tapped)
        for entry in [] if tapped else others:
            _export(importer, data, entry, tapped=False)
        importer.module.verify()
    except OSError as error:
        raise FileError(f"cannot read {subject}: {error.strerror or error}") from None
    except (FileError, UnsupportedError, BuildError) as error:
        kind = FileError if isinstance(error, FileError) else UnsupportedError
        remedy = _FIXED_SIZE if options.input_shapes and isinstance(error.__cause__, BuildError) else ""
        raise kind(f"cannot import {subject}: {error}{remedy}") from error.__cause__
    return importer.module, taps


def _export(importer: Importer, data: bytes, entry: EntryPoint, *, tapped: bool) -> list[Tap]:
    shapes = list(zip(importer.subgraph(entry.subgraph).inputs, entry.input_shapes, strict=True))
    batch = built_in_batch(data, entry.subgraph, dict(shapes))
    try:
        if batch is None:
            return importer.export(entry, tapped=tapped)
        positions = [position for position, (index, _) in enumerate(shapes) if index in batch.tensors]
        one, name = for_one_item(entry, positions)
        taps = importer.export(one, tapped=tapped)
        take_batch(importer.module.functions[-1], batch, positions, name)
        return taps
    except (FileError, UnsupportedError) as error:
        if not entry.guessed:
            raise
        taken = ", ".join(f"{name!r} was taken as {list(shape)}" for name, shape in entry.guessed.items())
        remedy = f"give the real sizes with --input-shape {next(iter(entry.guessed))}=..., or input_shapes"
        raise UnsupportedError(f"{error}. The file leaves an input's size open, so {taken}; {remedy}") from None
