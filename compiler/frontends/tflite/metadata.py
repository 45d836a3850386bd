"""TFLite's model metadata: a second flatbuffer inside the file, and a zip archive of labels after it.

LiteRT ships no classes for that schema (`metadata_schema.fbs` in tflite-support), so fields are read by position.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from tosakit.compiler.frontends.tflite.model import Subgraph
from tosakit.runtime.abi.metadata import Metadata

NAME = b"TFLITE_METADATA"

# Positions of fields in their tables.
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_CONTENT, _TENSOR_PROCESS_UNITS, _TENSOR_FILES = 3, 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
_MEAN, _DEVIATION = 0, 1
_SAMPLE_RATE = 0
# Members of unions and enums.
_AUDIO_PROPERTIES, _NORMALIZATION_OPTIONS = 4, 1
_LABEL_FILES = (2, 3)  # for an axis, and for values

_MOST_LABEL_BYTES = 1 << 24
_DAMAGE = (struct.error, IndexError, ValueError, TypeError, OverflowError)
_DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError, ValueError)


def read_metadata(buffer: bytes, file: bytes, main: Subgraph) -> dict[int, Metadata]:
    """By the index of each input and output. No result depends on it, so what is damaged counts as absent."""
    if buffer[4:8] != b"M001":
        return {}
    found: dict[int, Metadata] = {}
    try:
        for subgraph in _Table.at(buffer, 0).tables(_MODEL_SUBGRAPHS, 1):
            for field, indices in ((_SUBGRAPH_INPUTS, main.inputs), (_SUBGRAPH_OUTPUTS, main.outputs)):
                tensors = subgraph.tables(field, len(indices) + 1)
                if len(tensors) == len(indices):
                    found |= {index: _metadata(tensor, file) for index, tensor in zip(indices, tensors, strict=True)}
    except _DAMAGE:
        return {}
    return found


def _metadata(tensor: _Table, file: bytes) -> Metadata:
    content = tensor.table(_TENSOR_CONTENT)
    audio = content and content.member(_AUDIO_PROPERTIES)
    rate = audio.number(_SAMPLE_RATE, number_types.Uint32Flags) if audio else 0
    return Metadata(*_normalization(tensor), rate, _labels(tensor, file))


def _normalization(tensor: _Table) -> tuple[tuple[float, ...], tuple[float, ...]]:
    for unit in tensor.tables(_TENSOR_PROCESS_UNITS):
        if options := unit.member(_NORMALIZATION_OPTIONS):
            mean, deviation = options.floats(_MEAN), options.floats(_DEVIATION)
            if mean and deviation and all(deviation) and all(map(math.isfinite, mean + deviation)):
                return mean, deviation
    return (), ()


def _labels(tensor: _Table, file: bytes) -> tuple[str, ...]:
    """The first list is the default, and any others are translations."""
    for entry in tensor.tables(_TENSOR_FILES):
        if entry.number(_FILE_TYPE, number_types.Int8Flags) in _LABEL_FILES:
            try:
                with zipfile.ZipFile(io.BytesIO(file)) as archive, archive.open(entry.text(_FILE_NAME)) as member:
                    lines = member.read(_MOST_LABEL_BYTES).rstrip().splitlines()
                    return () if member.read(1) else tuple(x.decode("utf-8-sig", "replace").strip() for x in lines)
            except _DAMAGED_ARCHIVE:
                break
    return ()


@dataclass(frozen=True)
class _Table:
    raw: Table

    @classmethod
    def at(cls, buffer: bytes, pointer: int) -> _Table:
        return cls(Table(buffer, pointer + struct.unpack_from("<I", buffer, pointer)[0]))

    def table(self, field: int) -> _Table | None:
        return self.at(self.raw.Bytes, self.raw.Pos + offset) if (offset := self._offset(field)) else None

    def member(self, kind: int) -> _Table | None:
        """What a union in the first field holds, if that is of this kind."""
        return self.table(1) if self.number(0, number_types.Uint8Flags) == kind else None

    def tables(self, field: int, most: int = 64) -> list[_Table]:
        count = min(self.raw.VectorLen(offset), most) if (offset := self._offset(field)) else 0
        return [self.at(self.raw.Bytes, self.raw.Vector(offset) + 4 * index) for index in range(count)]

    def number(self, field: int, flags: type) -> int:
        return int(self.raw.Get(flags, self.raw.Pos + offset)) if (offset := self._offset(field)) else 0

    def floats(self, field: int) -> tuple[float, ...]:
        offset = self._offset(field)
        values = self.raw.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else np.empty(0)
        return tuple(values.tolist())

    def text(self, field: int) -> str:
        return self.raw.String(self.raw.Pos + offset).decode() if (offset := self._offset(field)) else ""

    def _offset(self, field: int) -> int:
        return int(self.raw.Offset(4 + 2 * field))
