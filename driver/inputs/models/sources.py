"""Telling what kind of model a source is, and handing it to its frontend or to its own framework."""

from __future__ import annotations

import operator
import os
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models import frontends
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.frontends import Frontend
from tosakit.inputs.models.sized import Sizes, first_shapes, import_sizes
from tosakit.runtime.base import progress, sniff
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import open_file

if TYPE_CHECKING:
    from tosakit.compiler.frameworks import Reference
    from tosakit.compiler.frontends.options import Tap

_FOLDER_MARKERS = ("saved_model.pb", "saved_model.pbtxt", "model.weights.h5")


@dataclass(frozen=True)
class Source:
    """A model as the user gave it, with how to import it."""

    model: Any
    frontend: Frontend
    options: ImportOptions
    sizes: Sizes | None = None

    @classmethod
    def of(
        cls,
        model: Any,
        example_inputs: Any = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        signature: str | None = None,
        gradients: bool = False,
        *,
        dims: Dims | None = None,
        sizes: Mapping[str, Sequence[int]] | None = None,
        pad: Sequence[str] | None = None,
        context: int | None = None,
    ) -> Source:
        if isinstance(model, Source):
            return model
        if isinstance(example_inputs, str):
            raise UsageError(f"the second argument is example_inputs, which are arrays, not {example_inputs!r}")
        model = Path(model) if isinstance(model, str | os.PathLike) else model
        if context is not None and (isinstance(context, bool) or not hasattr(context, "__index__") or context < 1):
            raise UsageError(f"context is how many tokens the cache holds, such as 2048, not {context!r}")
        shapes = _checked_shapes(input_shapes or {})
        options = ImportOptions(example_inputs, shapes, signature, gradients, context and int(context))
        return cls(model, _frontend_of(model), options, Sizes.of(dims, sizes, pad, context))

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, Path) else "the model"

    @property
    def is_compiled(self) -> bool:
        return not self.frontend.package

    def at(self, shapes: Mapping[str, Sequence[int]], lengths: Mapping[str, tuple[int, ...]] | None = None) -> Source:
        """The same model at one size, or at any up to that along the axes that vary in `lengths`."""
        options = replace(self.options, input_shapes={**self.options.input_shapes, **shapes}, lengths=lengths or {})
        return replace(self, options=options, sizes=None)

    def load(self) -> Module:
        self._check()
        with progress.step(f"Importing {self.name}"):
            if self.sizes:
                return import_sizes(self, self.sizes)
            module: Module = self.frontend.entry_point("import_model")(self.model, self.options)
        if not self.frontend.traces:
            _check_examples(module, self.options.example_inputs)
        return module

    def load_layers(self) -> tuple[Module, list[Tap]]:
        self._check()
        with progress.step(f"Importing {self.name}"):
            module, taps = self.frontend.entry_point("import_layers")(self.model, self.options)
        return module, taps

    def reference(self, kernels: str = "reference", threads: int = 1) -> Reference:
        """The model in its own framework. `kernels` chooses among LiteRT's."""
        assert self.frontend.reference
        if self.sizes:
            return self.at(first_shapes(self, self.sizes)).reference(kernels, threads)
        with progress.step(f"Loading {self.name} in its framework"):
            return self.frontend.reference(self.model, self.options, kernels, threads)

    def _check(self) -> None:
        """What can be refused without the seconds that a framework takes to load."""
        frontend = self.frontend
        if self.is_compiled:
            raise UsageError(f"{self.model} is already compiled; give the model that it was made from")
        for option in frontends.TORCH.options:
            if (value := getattr(self.options, option)) and option not in frontend.options:
                raise UsageError(f"{option}={value} needs a PyTorch model")
        if isinstance(self.model, Path) and frontend.traces:
            _check_container(self.model)
        frontend.require_installed(f"importing {self.name}")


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


def _frontend_of(model: Any) -> Frontend:
    if isinstance(model, Module):
        return frontends.TOSA
    if isinstance(model, bytes | bytearray | memoryview):
        return frontends.ONNX if sniff.is_onnx(bytes(model[:4096])) and model[4:8] != b"TFL3" else frontends.TFLITE
    if isinstance(model, Path):
        try:
            mode = model.stat().st_mode
        except (OSError, ValueError) as error:
            if "\n" in str(model):
                raise UsageError("a string is taken for a path; save MLIR text to a .mlir file first") from None
            raise FileError(f"cannot read {model}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise FileError(f"cannot read {model}: it is a pipe or a device; save the model to a file first")
        by_suffix = frontends.BY_SUFFIX.get(model.suffix.lower(), frontends.TFLITE)
        return frontends.KERAS if stat.S_ISDIR(mode) else by_suffix
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if type(model).__name__ == "ModelProto":
        return frontends.ONNX
    if packages & {"keras", "tf_keras", "tensorflow"}:
        return frontends.KERAS
    if "torch" in packages or (callable(model) and "torch" in sys.modules):
        return frontends.TORCH
    raise UsageError(
        f"cannot import an object of type {type(model).__name__}; give a path, .tflite or .onnx bytes, a ModelProto, "
        "a Keras model, a torch module, a function of torch tensors or an ExportedProgram"
    )


def _checked_shapes(input_shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in input_shapes.items()}
        if all(size > 0 for shape in shapes.values() for size in shape):
            return shapes
    except (AttributeError, TypeError):
        pass
    raise UsageError(f'input_shapes maps names to positive sizes, as in {{"x": (8, 4)}}, not {input_shapes!r}')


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
