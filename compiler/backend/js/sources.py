"""The ES module and its types. A model's names reach the first only through the .wasm, and the second as literals."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import jinja2

from tosakit.compiler.backend.c.interface import BAD_SNAPSHOT, Interface
from tosakit.compiler.backend.c.sources import BANNER
from tosakit.compiler.backend.js import binary, description, relaxed, segments
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.files import open_file

_HEAD_BYTES = 100


def is_ours(path: Path) -> bool:
    """Whether the file starts as the .wasm or the texts that we write do."""
    with open_file(path) as file:
        return (relaxed.SECTION if path.suffix == ".wasm" else BANNER).encode() in file.read(_HEAD_BYTES)


def es_module(name: str) -> str:
    replacements = {
        each.first[1]: [list(each.relaxed), bool(each.last)] for each in relaxed.MARKS.values() if each.relaxed
    }
    return _template("module.js").render(
        name=name,
        format=description.FORMAT,
        arrays=description.ARRAYS,
        description_section=description.SECTION,
        data_section=list(binary.sized(segments.SECTION.encode())),
        data_head_bytes=segments.HEAD.size,
        header_bytes=len(binary.HEADER),
        relaxed_section=relaxed.SECTION,
        relaxed_probe=list(relaxed.PROBE),
        replacements=json.dumps(replacements),
        bad_snapshot=BAD_SNAPSHOT,
        nop=binary.NOP,
    )


def types(interface: Interface) -> str:
    largest = [max(each, key=sizes.elements) for each in sizes.by_name(interface.signatures).values()]
    return _template("types.d.ts").render(name=interface.name, signatures=largest, stateful=interface.stateful)


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.globals["banner"] = BANNER
    environment.filters |= {"array": lambda spec: description.ARRAYS[spec.dtype.name], "comment": _comment}
    return environment.get_template(f"{name}.jinja")


def _comment(spec: TensorSpec) -> str:
    """On one line, and unable to end the comment."""
    return json.dumps(str(spec))[1:-1].replace("*/", "*\\/")
