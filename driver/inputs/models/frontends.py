"""One record for each kind of model. Whatever depends on the kind is a field here."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.base.files import open_file

if TYPE_CHECKING:
    from tosakit.compiler.frameworks import Reference
    from tosakit.compiler.frontends.options import ImportOptions


@dataclass(frozen=True)
class Frontend:
    """Nothing heavy is imported until a model is."""

    name: str
    suffixes: tuple[str, ...]
    package: str = ""  # has the entry points that `compiler.frontends.options` describes
    distributions: tuple[str, ...] = ()  # whose versions decide what an import gives
    traces: bool = False  # whether it runs a framework, which may hold the user's code
    is_extra: bool = False  # whether those distributions are optional, in the extra of this name
    reference: Callable[[Any, ImportOptions, str, int], Reference] | None = None  # given kernels and threads
    exact_kernels: tuple[str, ...] = ()  # the reference's, best first for checking
    fast_kernels: tuple[str, ...] = ()  # and for timing
    reference_resizes: bool = False  # whether one reference takes every shape
    options: tuple[str, ...] = ()  # the import options that it alone knows
    named_axes: Callable[[Any], tuple[Mapping[str, Sequence[Any]], Mapping[str, tuple[int, float]]]] = lambda _: (
        {},
        {},
    )

    def entry_point(self, name: str) -> Any:
        return getattr(importlib.import_module(self.package), name, None) if self.package else None

    def require_installed(self, purpose: str) -> None:
        if missing := [name for name in self.distributions if self.is_extra and not _is_installed(name)]:
            remedy = f'in your clone of tosakit, run: pip install ".[{self.name}]"'
            raise UnsupportedError(f"{purpose} needs {' and '.join(missing)}; {remedy}")

    def files_beside(self, model: Path) -> list[Path]:
        """Those that hold a part of the model. Only ONNX has any, and the others' packages are slow to load."""
        return list(self.entry_point("external_files")(model)) if self is ONNX else []


def _is_installed(package: str) -> bool:
    return sys.modules[package] is not None if package in sys.modules else bool(importlib.util.find_spec(package))


def tflite_bytes(model: Any) -> bytes:
    if not isinstance(model, Path):
        return bytes(model)
    with open_file(model) as file:
        return file.read()


def _in_litert(model: Any, options: ImportOptions, kernels: str, threads: int) -> Reference:
    from tosakit.compiler.frameworks.litert.reference import LiteRTReference

    chosen: dict[str, Any] = {"input_shapes": options.input_shapes, "signature": options.signature}
    return LiteRTReference(tflite_bytes(model), kernels=kernels, threads=threads, **chosen)


def _in_keras(model: Any, options: ImportOptions, _: str, threads: int) -> Reference:
    from tosakit.compiler.frameworks.keras.reference import KerasReference

    chosen: dict[str, Any] = {"input_shapes": options.input_shapes, "signature": options.signature}
    return KerasReference(model, options.example_inputs, threads=threads, **chosen)


def _in_torch(model: Any, options: ImportOptions, _: str, threads: int) -> Reference:
    from tosakit.compiler.frameworks.torch.reference import TorchReference

    chosen: dict[str, Any] = {"input_shapes": options.input_shapes, "gradients": options.gradients}
    chosen |= {"context": options.context, "signature": options.signature} if options.context else {}
    return TorchReference(model, options.example_inputs, threads=threads, **chosen)


def _exported_axes(model: Any) -> tuple[Mapping[str, Sequence[Any]], Mapping[str, tuple[int, float]]]:
    if isinstance(model, Path):
        return {}, {}
    from tosakit.compiler.frameworks.torch.dimensions import named_dimensions

    return named_dimensions(model)


def _in_onnx_runtime(model: Any, _: ImportOptions, kernels: str, threads: int) -> Reference:
    ONNX.require_installed("running an ONNX model")
    from tosakit.compiler.frameworks.onnx.reference import OnnxReference

    return OnnxReference(model, optimized=kernels == "optimized", threads=threads)


def _declared_axes(model: Any) -> tuple[Mapping[str, Sequence[Any]], Mapping[str, tuple[int, float]]]:
    ONNX.require_installed("reading an ONNX model")
    return ONNX.entry_point("named_axes")(model), {}


TFLITE = Frontend(
    "tflite",
    (".tflite",),
    "tosakit.compiler.frontends.tflite",
    ("ai-edge-litert",),
    reference=_in_litert,
    exact_kernels=("reference", "optimized", "xnnpack"),
    fast_kernels=("xnnpack", "optimized"),
)
KERAS = Frontend(
    "keras",
    (".keras", ".h5", ".hdf5"),
    "tosakit.compiler.frontends.keras",
    ("keras", "tensorflow"),
    traces=True,
    is_extra=True,
    reference=_in_keras,
)
TORCH = Frontend(
    "torch",
    (".pt2",),
    "tosakit.compiler.frontends.torch",
    ("torch",),
    traces=True,
    is_extra=True,
    reference=_in_torch,
    reference_resizes=True,
    options=("gradients", "context"),
    named_axes=_exported_axes,
)
ONNX = Frontend(
    "onnx",
    (".onnx",),
    "tosakit.compiler.frontends.onnx",
    ("onnx",),
    is_extra=True,
    reference=_in_onnx_runtime,
    fast_kernels=("optimized",),
    reference_resizes=True,
    named_axes=_declared_axes,
)
TOSA = Frontend("tosa", (".mlir", ".mlirbc", ".tosa"), "tosakit.inputs.models.tosa_files")
COMPILED = Frontend("vmfb", (".vmfb",))

BY_SUFFIX = {suffix: each for each in (TFLITE, KERAS, TORCH, ONNX, TOSA, COMPILED) for suffix in each.suffixes}
