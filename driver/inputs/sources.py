"""Telling what kind of model a source is, and handing it to its frontend or to its own framework."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import os
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tosakit.compiler import formats
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.tosa.module import Module
from tosakit.runtime.base import progress, sniff
from tosakit.runtime.base.errors import FileError, UnsupportedError, UsageError
from tosakit.runtime.base.files import open_file

if TYPE_CHECKING:
    from tosakit.compiler.frameworks import Reference
    from tosakit.compiler.frontends.options import Tap

Kind: TypeAlias = Literal["tflite", "keras", "torch", "tosa", "vmfb"]

KINDS: dict[str, Kind] = {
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
_EXTRAS = {"keras": ("keras", "tensorflow"), "torch": ("torch",)}
_FOLDER_MARKERS = ("saved_model.pb", "saved_model.pbtxt", "model.weights.h5")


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
        if isinstance(example_inputs, str):
            raise UsageError(f"the second argument is example_inputs, which are arrays, not {example_inputs!r}")
        model = Path(model) if isinstance(model, str | os.PathLike) else model
        options = ImportOptions(example_inputs, _checked_shapes(input_shapes or {}), signature, gradients)
        return cls(model, _kind_of(model), options)

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, Path) else "the model"

    def load(self) -> Module:
        self._check()
        with progress.step(f"Importing {self.name}"):
            if self.kind != "tosa":
                module = self._frontend().import_model(self.model, self.options)
            else:
                module = self.model if isinstance(self.model, Module) else formats.read_module(self.model, self.options)
        if self.kind not in _EXTRAS:
            _check_examples(module, self.options.example_inputs)
        return module

    def load_layers(self) -> tuple[Module, list[Tap]]:
        self._check()
        with progress.step(f"Importing {self.name}"):
            return self._frontend().import_layers(self.model, self.options)

    def tflite_bytes(self) -> bytes:
        if not isinstance(self.model, Path):
            return bytes(self.model)
        with open_file(self.model) as file:
            return file.read()

    def reference(self, kernels: str = "reference", threads: int = 1) -> Reference:
        """The model in its own framework. `kernels` chooses among LiteRT's."""
        options = self.options
        chosen: dict[str, Any] = {"input_shapes": options.input_shapes, "signature": options.signature}
        if self.kind == "tflite":
            from tosakit.compiler.frameworks.litert.reference import LiteRTReference

            return LiteRTReference(self.tflite_bytes(), kernels=kernels, threads=threads, **chosen)
        with progress.step(f"Loading {self.name} in its framework"):
            if self.kind == "keras":
                from tosakit.compiler.frameworks.keras.reference import KerasReference

                return KerasReference(self.model, options.example_inputs, threads=threads, **chosen)
            from tosakit.compiler.frameworks.torch.reference import TorchReference

            return TorchReference(self.model, options.example_inputs, gradients=options.gradients, threads=threads)

    def _check(self) -> None:
        """What can be refused without the seconds that a framework takes to load."""
        if self.kind == "vmfb":
            raise UsageError(f"{self.model} is already compiled; give the model that it was made from")
        if isinstance(self.model, Module) and (self.options.input_shapes or self.options.signature):
            raise UsageError("a module is already imported; give its import options to tosakit.load")
        if self.options.gradients and self.kind != "torch":
            raise UsageError("gradients=True needs a PyTorch model")
        if isinstance(self.model, Path) and self.kind in _EXTRAS:
            _check_container(self.model)
        if missing := [name for name in _EXTRAS.get(self.kind, ()) if not _is_installed(name)]:
            raise UnsupportedError(
                f"importing {self.name} needs {' and '.join(missing)}; "
                f'in your clone of tosakit, run: pip install ".[{self.kind}]"'
            )

    def _frontend(self) -> ModuleType:
        return importlib.import_module(f"tosakit.compiler.frontends.{self.kind}")


def leaves(value: Any) -> Iterator[Any]:
    """The arrays and tensors in nested example inputs."""
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif hasattr(value, "shape"):
        yield value


def _check_examples(module: Module, examples: Any) -> None:
    """Where nothing is traced, an example of another shape would be ignored."""
    for shape in (tuple(example.shape) for example in leaves(examples)):
        specs = [spec for signature in module.signatures for spec in signature.inputs]
        if all(spec.shape != shape for spec in specs):
            raise UsageError(
                f"an example input has the shape {list(shape)}, and the model takes {'; '.join(map(str, specs))}. "
                "Only Python models are traced; to choose other shapes, give input_shapes to tosakit.load"
            )


def _kind_of(model: Any) -> Kind:
    if isinstance(model, Module):
        return "tosa"
    if isinstance(model, bytes | bytearray | memoryview):
        return "tflite"
    if isinstance(model, Path):
        try:
            mode = model.stat().st_mode
        except (OSError, ValueError) as error:
            if "\n" in str(model):
                raise UsageError("a string is taken for a path; save MLIR text to a .mlir file first") from None
            raise FileError(f"cannot read {model}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise FileError(f"cannot read {model}: it is a pipe or a device; save the model to a file first")
        return "keras" if stat.S_ISDIR(mode) else KINDS.get(model.suffix.lower(), "tflite")
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if packages & {"keras", "tf_keras", "tensorflow"}:
        return "keras"
    if "torch" in packages or (callable(model) and "torch" in sys.modules):
        return "torch"
    raise UsageError(
        f"cannot import an object of type {type(model).__name__}; give a path, .tflite bytes, a Keras model, "
        "a torch module, a function of torch tensors or an ExportedProgram"
    )


def _checked_shapes(input_shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in input_shapes.items()}
        if all(size > 0 for shape in shapes.values() for size in shape):
            return shapes
    except (AttributeError, TypeError):
        pass
    raise UsageError(f'input_shapes maps names to positive sizes, as in {{"x": (8, 4)}}, not {input_shapes!r}')


def _is_installed(package: str) -> bool:
    return sys.modules[package] is not None if package in sys.modules else bool(importlib.util.find_spec(package))


def _check_container(path: Path) -> None:
    if path.is_dir():
        if not any((path / name).exists() for name in _FOLDER_MARKERS):
            raise FileError(f"{path} is a folder with no saved_model.pb; give a model file or a SavedModel folder")
        return
    with open_file(path) as file:
        head = file.read(1 << 20)
    if path.suffix.lower() in (".h5", ".hdf5"):
        sound = b"\x89HDF\r\n\x1a\n" in head
    else:
        sound = head.startswith(b"PK") and zipfile.is_zipfile(path)
    if not sound:
        cut = head.startswith(b"PK") and not zipfile.is_zipfile(path)
        found = "cut short; fetch it again" if cut else sniff.describe(head) or "damaged, or of another kind"
        raise FileError(f"cannot import {path}: it is {found}")
