"""A program's dynamic axes: exporting with them, and reading them. A .pt2 keeps their ranges, but not their names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.utils.weak import WeakIdKeyDictionary

from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.core.sizes import varies

_varying = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Varying:
    """The `shapes` of the inputs that a call may make shorter. The program holds where each of `conditions` is 1."""

    shapes: Mapping[str, Shape]
    conditions: Sequence[int]

    @classmethod
    def of(cls, model: Any, shapes: Mapping[str, Shape]) -> Varying:
        """Before the model is traced, since this has `export` leave those axes of its examples open."""
        for name, shape in shapes.items():
            _varying[model.inputs[name]] = [axis for axis, size in enumerate(shape) if varies(size)]
        return cls(shapes, model.conditions(shapes) if hasattr(model, "conditions") else ())


def export(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> ExportedProgram:
    """Of a module that takes `*tensors`."""
    axes = tuple(dict.fromkeys(_varying.get(x, ()), torch.export.Dim.AUTO) or None for x in tensors)
    with size_oblivious():
        return torch.export.export(module, tuple(tensors), dynamic_shapes=(axes,) if any(axes) else None, strict=False)


def size_oblivious() -> AbstractContextManager[Any]:
    """Without this torch takes every size to be 2 or more, and follows a model's `if n > 1` with no guard."""
    patch: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


def named_dimensions(model: Any) -> tuple[dict[str, list[str | None]], dict[str, tuple[int, float]]]:
    """For each input with a named axis, a text such as `2*seq_len` or None for each axis; and each name's range."""
    axes: dict[str, list[str | None]] = {}
    ranges: dict[str, tuple[int, float]] = {}
    if not isinstance(model, ExportedProgram):
        return axes, ranges

    def text_of(size: Any) -> str | None:
        if not isinstance(size, torch.SymInt) or len(size.node.expr.free_symbols) != 1:
            return None
        [symbol] = size.node.expr.free_symbols
        if (name := _name_of(symbol, size.node.shape_env)) is None:
            return None
        bounds = model.range_constraints[symbol]
        ranges[name] = int(bounds.lower), float(bounds.upper)
        return str(size.node.expr.subs(symbol, sympy.Symbol(name)))

    for node in model.graph.find_nodes(op="placeholder"):
        if node.name in model.graph_signature.user_inputs and isinstance(node.meta.get("val"), torch.Tensor):
            texts = list(map(text_of, node.meta["val"].shape))
            if any(texts):
                axes[node.name] = texts
    return axes, ranges


def _name_of(symbol: Any, shapes: Any) -> str | None:
    """A symbol's source is an axis of an input, or else the name itself, when only multiples of it are axes."""
    sources = [source.name for source in shapes.var_to_sources.get(symbol, ())]
    names = (shapes.source_name_to_debug_name.get(source, source) for source in sources)
    return next((name for name in names if name.isidentifier()), None)
