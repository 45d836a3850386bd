"""Telling what kind of model a source is, and handing it to its frontend or to its own framework."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tosakit import progress
from tosakit.compiler import formats
from tosakit.compiler.errors import FileError, UsageError
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.module import Module

if TYPE_CHECKING:
    from tosakit.compiler.frontends.options import Tap

Kind: TypeAlias = Literal["tflite", "keras", "torch", "tosa", "vmfb"]

_KINDS: dict[str, Kind] = {
    ".tflite": "tflite",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
    ".pt2": "torch",
    ".mlir": "tosa",
    ".mlirbc": "tosa",
    ".tosa": "tosa",
    ".vmfb": "vmfb",
}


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


@dataclass(frozen=True)
class Source:
    """A model as the user gave it, with how to import it."""

    model: Any
    kind: Kind
    options: ImportOptions

    @classmethod
    def of(
        cls,
        model: Any,
        example_inputs: Any = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        signature: str | None = None,
        gradients: bool = False,
    ) -> Source:
        if isinstance(model, Source):
            return model
        model = Path(model) if isinstance(model, str | os.PathLike) else model
        return cls(model, _kind_of(model), ImportOptions(example_inputs, input_shapes or {}, signature, gradients))

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, Path) else "the model"

    def load(self) -> Module:
        if isinstance(self.model, Module):
            return self.model
        with progress.step(f"Importing {self.name}"):
            if self.kind == "tosa":
                return formats.read_module(self.model, self.options)
            return self._frontend().import_model(self._contents(), self.options)

    def load_layers(self) -> tuple[Module, list[Tap]]:
        with progress.step(f"Importing {self.name}"):
            return self._frontend().import_layers(self._contents(), self.options)

    def _contents(self) -> Any:
        return self.model.read_bytes() if self.kind == "tflite" and isinstance(self.model, Path) else self.model

    def _frontend(self) -> ModuleType:
        return importlib.import_module(f"tosakit.compiler.frontends.{self.kind}")


def _kind_of(model: Any) -> Kind:
    if isinstance(model, Module):
        return "tosa"
    if isinstance(model, bytes | bytearray | memoryview):
        return "tflite"
    if isinstance(model, Path):
        if not model.exists():
            raise FileError(f"{model} does not exist")
        return "keras" if model.is_dir() else _KINDS.get(model.suffix.lower(), "tflite")
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if packages & {"keras", "tf_keras", "tensorflow"}:
        return "keras"
    if "torch" in packages or (callable(model) and "torch" in sys.modules):
        return "torch"
    raise UsageError(
        f"cannot import a {type(model).__name__}; give a path, .tflite bytes, a Keras model, "
        "a torch module, a function of torch tensors or an ExportedProgram"
    )
