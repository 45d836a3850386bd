"""The text files around a library. A model's names reach them only as string literals."""

from __future__ import annotations

import functools
import math
import string
from typing import Any

import jinja2

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.boards import BOARDS, gcc_flags
from tosakit.compiler.backend.c.interface import Interface
from tosakit.runtime.abi.signature import TensorSpec

BANNER = "Written by tosakit"

_TYPES = {"bool": "bool", "float16": "uint16_t", "float32": "float", "float64": "double"}
_PLAIN = frozenset((string.ascii_letters + string.digits + " _-.,:;/()[]'=<>+").encode())


def render(template: str, interface: Interface, **values: Any) -> str:
    functions = list(zip(interface.suffixes, interface.signatures, strict=True))
    names: dict[str, Any] = {"name": interface.name, "NAME": interface.name.upper()}
    names |= {"board": BOARDS.get(interface.target), "gcc_flags": gcc_flags(interface)}
    return (
        _environment()
        .get_template(f"{template}.jinja")
        .render(library=interface, functions=functions, **names, **values)
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"banner": BANNER, "codes": codes}
    environment.filters |= {"literal": _literal, "c_type": _c_type, "count_of": _count, "number": _number}
    return environment


def _literal(text: str) -> str:
    """Octal escapes have three digits at most, so the next character cannot join one."""
    raw = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in raw) + '"'


def _c_type(spec: TensorSpec) -> str:
    return _TYPES.get(spec.dtype.name, f"{spec.dtype.name}_t")


def _count(spec: TensorSpec) -> int:
    return math.prod(spec.shape)


def _number(value: float) -> str:
    return repr(float(value)).replace("nan", "NAN").replace("inf", "INFINITY")
