"""MLIR's attributes and printed strings as Python values."""

from __future__ import annotations

import re
from typing import Any

from iree.compiler import ir

from tosakit.compiler.tosa.core import types

_ENUM = re.compile(r"#tosa[^=]*[< ](\w+)>", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|\\)")
_SCALARS = (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.FlatSymbolRefAttr)
_ARRAYS = (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseI16ArrayAttr, ir.DenseI8ArrayAttr)


def to_python(attribute: ir.Attribute) -> Any:
    """Arrays as tuples, enums as their names, and records as dicts. The rest, weights too, stays an attribute."""
    if isinstance(attribute, _SCALARS):
        return attribute.value
    if isinstance(attribute, _ARRAYS):
        return tuple(ord(item) if isinstance(item, str) else item for item in attribute)
    if isinstance(attribute, ir.StringAttr):
        return types.text_of(attribute)
    if isinstance(attribute, ir.TypeAttr) and isinstance(attribute.value, ir.IntegerType | ir.FloatType):
        return types.dtype_of(attribute.value)
    if isinstance(attribute, ir.DenseElementsAttr | ir.TypeAttr):
        return attribute
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(to_python, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: to_python(entry.attr) for entry in attribute}
    text = str(attribute)
    if not text.lower().startswith("#tosa"):
        return attribute
    if enum := _ENUM.fullmatch(text):
        return enum[1]
    return {key: int(value) for key, value in re.findall(r"(\w+)\s*=\s*(-?\d+)", text)}


def unescape(text: bytes) -> bytes:
    """MLIR prints a string's quotes and unprintable bytes as a backslash and two hexadecimal digits."""
    return _ESCAPE.sub(lambda code: b"\\" if code[1] == b"\\" else bytes([int(code[1], 16)]), text)
