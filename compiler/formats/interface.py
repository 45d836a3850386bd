"""A file's functions as their callers see them: which are exported, and the names and shapes of their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir

from tosakit.compiler.formats.values import Declared
from tosakit.compiler.tosa.core.attributes import to_python
from tosakit.compiler.tosa.core.types import Shape
from tosakit.runtime.abi.metadata import METADATA_ATTRIBUTE, Metadata
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError, UsageError

_NAME_KEYS = ("tosakit.name", "ml_program.identifier", "iree.identifier", "tosa.tensor_name")


@dataclass(frozen=True)
class Port:
    """One input or output."""

    name: str
    declared: Declared
    attrs: Mapping[str, Any]

    def spec(self, shape: Shape) -> TensorSpec:
        limits.check_shape(shape)
        declared = self.declared
        unsigned = declared.dtype.kind == "i" and (declared.unsigned or self.attrs.get("tosakit.unsigned"))
        dtype = np.dtype(f"u{declared.dtype.itemsize}") if unsigned else declared.dtype
        scale = self.attrs.get("tosakit.scale", declared.scale)
        zero_point = int(self.attrs.get("tosakit.zero_point", declared.zero_point))
        metadata = Metadata.from_json(self.attrs.get(METADATA_ATTRIBUTE))
        scale = None if scale is None else float(scale)
        return TensorSpec(self.name, shape, dtype, scale, zero_point, metadata=metadata)

    def input_spec(self, input_shapes: Mapping[str, Sequence[int]]) -> TensorSpec:
        """A dynamic batch is 1 unless `input_shapes` says otherwise."""
        sizes = self.declared.shape
        if self.name in input_shapes:
            shape = tuple(input_shapes[self.name])
            if not self.declared.admits(shape):
                raise UsageError(
                    f"the input {self.name!r} is {self.declared} and cannot be {list(shape)}: only a dynamic size "
                    "can be set in TOSA. Import the source model again with that shape"
                )
            return self.spec(shape)
        if sizes is None or None in sizes[1:]:
            raise UsageError(
                f"the input {self.name!r} is {self.declared}; give its shape with "
                f"--input-shape {self.name}=... or input_shapes"
            )
        return self.spec(tuple(1 if size is None else size for size in sizes))


class SourceFunction:
    def __init__(self, operation: ir.Operation) -> None:
        self.operation = operation
        self.body = operation.regions[0].blocks[0]
        self._attrs = {key: to_python(operation.attributes[key]) for key in operation.attributes}
        self.symbol = str(self._attrs["sym_name"])
        self.is_public = self._attrs.get("sym_visibility", "public") == "public"
        exported = self._attrs.get("tf_saved_model.exported_names") or [self.symbol]
        self.name = str(self._attrs.get("tosakit.name", exported[0]))

    @property
    def inputs(self) -> list[Port]:
        return self._ports("input", "arg_attrs", self._attrs["function_type"].value.inputs)

    @property
    def outputs(self) -> list[Port]:
        return self._ports("output", "res_attrs", self._attrs["function_type"].value.results)

    def _ports(self, side: str, key: str, kinds: Sequence[ir.Type]) -> list[Port]:
        listed = self._attrs.get("tf.entry_function", {}).get(f"{side}s", "").split(",")
        ports: list[Port] = []
        for position, (kind, attrs) in enumerate(zip(kinds, self._attrs.get(key) or [{}] * len(kinds), strict=True)):
            names = [attrs.get(name_key) for name_key in _NAME_KEYS]
            names += [
                listed[position] if len(listed) == len(kinds) else None,
                *attrs.get("tf_saved_model.index_path", ()),
            ]
            name = next((name for name in names if name and isinstance(name, str)), f"{side}_{position}")
            if "tosakit.name" not in attrs and any(port.name == name for port in ports):
                name = f"{name}_{position}"
            ports.append(Port(name, Declared.of(kind), attrs))
        return ports


def exported(functions: Sequence[SourceFunction], called: set[str], signature: str | None) -> list[SourceFunction]:
    """The entry points, with the default one first. A public function that another calls is only a helper."""
    public = [function for function in functions if function.is_public]
    entries = [function for function in public if function.symbol == "main" or function.symbol not in called] or public
    if not entries:
        raise FileError("it has no public function")
    if signature is None:
        return sorted(entries, key=lambda function: function.symbol != "main")
    chosen = [function for function in entries if signature in (function.name, function.symbol)]
    if not chosen:
        is_sized = len({function.name for function in entries}) < len(entries)
        names = (repr(function.symbol if is_sized else function.name) for function in entries)
        raise UsageError(f"it has no signature {signature!r}; it has {', '.join(names)}")
    if len({function.name for function in entries}) == 1:  # one model at several sizes, and a symbol picks one
        return [function for function in chosen if function.symbol == signature] or chosen
    return chosen
