"""From a path, bytes or a `ModelProto` to a model, and from its tensors to arrays."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from tosakit.runtime.base import limits, sniff
from tosakit.runtime.base.errors import FileError, UnsupportedError
from tosakit.runtime.base.files import open_file


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise FileError(f"{code} is not one of ONNX's tensor types")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "Oc":
        kind = "strings" if dtype.kind == "O" else "complex numbers"
        raise UnsupportedError(f"tensors of {kind} are not supported; move that step out of the model")
    return dtype


@dataclass(frozen=True)
class Model:
    """`path` is None for a model that came from memory, which can have no external data."""

    proto: onnx.ModelProto
    path: Path | None

    @classmethod
    def read(cls, source: Any) -> Model:
        path, data = Path(source) if isinstance(source, str | os.PathLike) else None, b""
        if path:
            with open_file(path) as file:
                data = file.read()
        elif not isinstance(source, onnx.ModelProto):
            data = bytes(source)
        try:
            proto = source if isinstance(source, onnx.ModelProto) else onnx.ModelProto.FromString(data)
            if proto.HasField("graph") and proto.opset_import:
                return cls(proto, path)
        except DecodeError:
            pass
        found = None if sniff.is_onnx(data) or isinstance(source, onnx.ModelProto) else sniff.describe(data)
        found = found or ("cut short or damaged; fetch it again" if data else "without a graph or an opset")
        raise FileError(f"it is {found}")

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> NDArray[Any]:
        limits.check_shape(shape := tuple(tensor.dims))
        name = text((tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor).name)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            if isinstance(tensor, onnx.SparseTensorProto):
                values, positions = self.array(tensor.values), self.array(tensor.indices)
                dense = np.zeros(shape, values.dtype)
                dense.flat[np.ravel_multi_index(positions.T, shape) if positions.ndim == 2 else positions] = values
                return dense
            dtype = dtype_of(tensor.data_type)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._mapped(tensor)
                if dtype.isbuiltin == 1:
                    return data[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
                tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise FileError(f"the data of the tensor {name!r} does not fit its shape {list(shape)}: {error}") from None

    def external_files(self) -> list[Path]:
        return sorted(set(map(self._file_of, _external_tensors(self.proto))))

    def whole(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """A copy of this model's graph, or of one that is made from it, with the external data inside."""
        proto = copy.deepcopy(proto)
        for tensor in _external_tensors(proto):
            tensor.CopyFrom(onnx.numpy_helper.from_array(self.array(tensor), tensor.name))
        return proto

    def _mapped(self, tensor: onnx.TensorProto) -> NDArray[np.uint8]:
        fields, path = {entry.key: entry.value for entry in tensor.external_data}, self._file_of(tensor)
        with open_file(path) as file:
            start, size = int(fields.get("offset", 0)), os.fstat(file.fileno()).st_size
            end = start + int(fields.get("length", size - start))
            if not 0 <= start <= end <= size:
                raise FileError(f"its external data {path} is cut short, or is another model's; fetch it again")
            if start == end:
                return np.zeros(0, np.uint8)
            return np.asarray(np.memmap(file, np.uint8, "r", start, end - start))

    def _file_of(self, tensor: onnx.TensorProto) -> Path:
        """A model must not be able to copy any other file into its weights."""
        location = next((text(entry.value) for entry in tensor.external_data if entry.key == "location"), "")
        if self.path is None:
            raise FileError(f"its weights are in the file {location!r} beside it; give the model's path instead")
        path = Path(os.path.realpath(self.path.parent / location.replace("\0", "")))
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        if not any(map(path.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise FileError(f"its external data {location!r} lies outside its folder; move that file beside it")
        if not os.path.isfile(path):
            raise FileError(f"its external data {location!r} is missing; put that file in {self.path.parent}")
        return path


def _external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = (each for each in messages(proto) if isinstance(each, onnx.TensorProto))
    return [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]


def messages(message: Message) -> Iterator[Message]:
    """The message and all that it holds, at any depth."""
    yield message
    if not isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        for field, value in message.ListFields():
            if field.message_type:
                for each in [value] if isinstance(value, Message) else value:
                    yield from messages(each)
