"""Which subgraphs become exported functions, and the names and shapes of what they take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.tflite.model import Model, SignatureDef, TensorInfo
from tosakit.compiler.tosa.core.types import Shape
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True)
class EntryPoint:
    """Names and shapes are in the subgraph's order, which need not be the signature's."""

    name: str
    subgraph: int
    input_names: list[str]
    input_shapes: list[Shape]
    output_names: list[str]
    guessed: dict[str, Shape]  # the inputs whose sizes the file leaves open, and nobody gave
    lengths: dict[str, Shape]  # the inputs that a call may make shorter


def entry_points(model: Model, options: ImportOptions) -> list[EntryPoint]:
    """The chosen signature alone, or the first subgraph and then every other signature."""
    signature, input_shapes = options.signature, options.input_shapes
    signatures = sorted(model.signatures, key=lambda entry: entry.subgraph != 0)
    if not signatures or signatures[0].subgraph != 0:
        signatures.insert(0, SignatureDef("main", 0, {}, {}))
    if signature is not None:
        known = ", ".join(repr(entry.key) for entry in signatures)
        signatures = [entry for entry in signatures if entry.key == signature][:1]
        if not signatures:
            raise UsageError(f"the model has no signature {signature!r}; it has {known}")
    used: set[str] = set()
    entries = [_entry_point(model, entry, options, used) for entry in signatures]
    for name in input_shapes.keys() - used:
        known = ", ".join(dict.fromkeys(repr(name) for entry in entries for name in entry.input_names))
        raise UsageError(f"the model has no input {name!r}; it has {known}")
    return entries


def _entry_point(model: Model, signature: SignatureDef, options: ImportOptions, used: set[str]) -> EntryPoint:
    subgraph, input_shapes = model.subgraphs[signature.subgraph], options.input_shapes
    input_names = _names(subgraph.tensors, subgraph.inputs, signature.inputs)
    shapes, guessed, lengths = [], {}, {}
    for name, index in zip(input_names, subgraph.inputs, strict=True):
        info = subgraph.tensors[index]
        given = [key for key in (name, info.name) if key in input_shapes]
        used.update(given)
        if varying := options.lengths.get(name) or options.lengths.get(info.name):
            lengths[name] = varying
        shapes.append(_resized(name, info, input_shapes[given[0]]) if given else _default_shape(info))
        if not given and _is_open(info):
            guessed[name] = shapes[-1]
    output_names = _names(subgraph.tensors, subgraph.outputs, signature.outputs)
    return EntryPoint(signature.key, signature.subgraph, input_names, shapes, output_names, guessed, lengths)


def _names(tensors: Sequence[TensorInfo], indices: Sequence[int], aliases: Mapping[str, int]) -> list[str]:
    """The signature's name for each tensor, or else its own, made distinct."""
    spare: dict[int, list[str]] = {}
    for alias, index in aliases.items():
        spare.setdefault(index, []).append(alias)
    names: dict[str, None] = {}
    for position, index in enumerate(indices):
        name = (spare[index].pop(0) if spare.get(index) else "") or tensors[index].name
        while name in names:
            name = f"{name}_{position}"
        names[name] = None
    return list(names)


def _is_open(info: TensorInfo) -> bool:
    """In more than its batch. Files from before shape signatures record an open image as one pixel."""
    declared = info.shape_signature or info.shape
    return -1 in (declared[1:] or declared) or (len(declared) == 4 and declared[1:3] == (1, 1))


def _default_shape(info: TensorInfo) -> Shape:
    return tuple(1 if size < 0 else size for size in info.shape)


def _resized(name: str, info: TensorInfo, shape: Sequence[int]) -> Shape:
    """As in LiteRT, any size may change, marked dynamic or not: the ops then refuse what does not fit."""
    declared = info.shape_signature or info.shape
    if min(shape, default=1) < 1 or (declared and len(shape) != len(declared)):
        raise UsageError(f"input {name!r} has the shape {list(declared)}, so it cannot be {list(shape)}")
    limits.check_shape(shape)
    return tuple(int(size) for size in shape)
