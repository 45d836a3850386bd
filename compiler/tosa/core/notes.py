"""What the module records about an op beyond what it computes: its tags, and the scale of its result.

Tags are metadata of the op's location, so whatever is built in the op's place inherits them. A scale is true of one
tensor alone, so it is an attribute.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core.attributes import to_python
from tosakit.compiler.tosa.core.traits import CONSTANTS, KEEP_SCALE, VIEWS
from tosakit.runtime.base.errors import BuildError

Tag: TypeAlias = str | int | float | bool

PREFIX = "tosakit."
_TAGS = "tosakit.tags"


class Quantization(NamedTuple):
    """The bits of a model's own input or output may be `unsigned`."""

    scale: float
    zero_point: int
    unsigned: bool = False


def tags_of(location: ir.Location) -> dict[str, Tag]:
    return _split(location)[0]


def with_tags(location: ir.Location, changes: Mapping[str, Tag | None]) -> ir.Location:
    tags, bare = _split(location)
    with location.context, bare:
        entries = {key: _tag(key, value) for key, value in {**tags, **changes}.items() if value is not None}
        return ir.Location.fused([bare], ir.DictAttr.get({_TAGS: ir.DictAttr.get(entries)})) if entries else bare


def _split(location: ir.Location) -> tuple[dict[str, Tag], ir.Location]:
    """The tags, and the location without them."""
    inner = location
    while isinstance(inner, ir.FusedLoc) and inner.locations:
        metadata = None if inner.metadata is None else inner.metadata.maybe_downcast()
        inner = inner.locations[0]
        if isinstance(metadata, ir.DictAttr) and _TAGS in metadata and isinstance(metadata[_TAGS], ir.DictAttr):
            return to_python(metadata[_TAGS]), inner
    return {}, location


def _tag(key: str, value: object) -> ir.Attribute:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if isinstance(value, str):
        return ir.StringAttr.get(value.encode(errors="replace"))
    raise BuildError(f"the tag {key} must be text, a bool or a 64-bit number, not {value!r}")


def set_quantization(value: ir.Value, scale: float, zero_point: int) -> None:
    """An argument's is in the signature, and a constant may be shared by tensors of any scale: they stay as is."""
    if isinstance(value, ir.OpResult) and value.owner.operation.name not in CONSTANTS:
        value.owner.attributes[_key(value)] = ir.DenseF64ArrayAttr.get([scale, zero_point], value.context)
        if value.owner.operation.name in VIEWS:  # which passes merge and erase, and the note would go with them
            hand_on(value, value.owner.operation.operands[0])


def hand_on(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the scale that is noted on `old`, whose place it takes."""
    if (noted := _noted(old)) and not _noted(new):
        set_quantization(new, noted.scale, noted.zero_point)


def quantization_of(value: ir.Value) -> Quantization | None:
    """The nearest that is noted, across the ops that cannot change it. Rewrites move those about freely."""
    nearest, seen = [value], {value}
    for current in nearest:
        if found := _noted(current) or _in_signature(current):
            return found
        fresh = [other for other in _in_same_units(current) if other not in seen]
        seen.update(fresh)
        nearest += fresh
    return None


def _key(result: ir.OpResult) -> str:
    return f"{PREFIX}quantization{result.result_number or ''}"


def _noted(value: ir.Value) -> Quantization | None:
    if not isinstance(value, ir.OpResult) or (key := _key(value)) not in (attributes := value.owner.attributes):
        return None
    pair = list(attributes[key]) if isinstance(attributes[key], ir.DenseF64ArrayAttr) else []
    return Quantization(pair[0], int(pair[1])) if len(pair) == 2 and all(map(math.isfinite, pair)) else None


def _in_signature(value: ir.Value) -> Quantization | None:
    returned = (use for use in value.uses if use.owner.operation.name == "func.return")
    ports = [(use.owner.operation.parent, "res_attrs", use.operand_number) for use in returned]
    if isinstance(value, ir.BlockArgument):
        ports.insert(0, (value.owner.owner, "arg_attrs", value.arg_number))
    for function, side, position in ports:
        fields = to_python(function.attributes[side][position]) if side in function.attributes else {}
        if "tosakit.scale" in fields:
            return Quantization(fields["tosakit.scale"], fields["tosakit.zero_point"], "tosakit.unsigned" in fields)
    return None


def _in_same_units(value: ir.Value) -> Iterator[ir.Value]:
    if isinstance(value, ir.OpResult):
        producer = value.owner.operation
        if producer.name in CONSTANTS:
            return
        if producer.name in KEEP_SCALE:
            yield producer.operands[0]
    for use in value.uses:
        user = use.owner.operation
        if user.name in KEEP_SCALE and (use.operand_number == 0 or user.name == "tosa.concat"):
            yield user.results[0]
