"""From the way a pipeline is written to its passes."""

from __future__ import annotations

import ast
import difflib
import inspect
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from tosakit.passes import Pass, group
from tosakit.passes.engine.catalog import RESERVED_NAMES, Catalog
from tosakit.passes.engine.module_pass import MlirPass
from tosakit.runtime.base.errors import UsageError

Passes: TypeAlias = str | Pass | Iterable[str | Pass] | None

DEFAULT_PIPELINE = (
    "fold-constants{large_views=false}",
    "lower-quantized",
    "simplify",
    "merge-duplicates",
    "cancel-transposes",
    "matmul-to-conv2d{max_batch=1}",
    "fold-reshapes",
    "fold-pads",
    "fold-batch-norm",
    "fuse-activations",
    "fold-constants",
    "merge-duplicates",
)

_CALL = re.compile(r"([^{}()\s]+)\s*(?:\{(.*)\})?", re.DOTALL)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def resolve(passes: Passes, catalog: Catalog) -> list[Pass]:
    """`passes` is text such as `default,a{limit=3},b+c`, a pass, or a list of either."""
    if passes is None:
        return []
    if isinstance(passes, Pass):
        return [passes]
    if isinstance(passes, str):
        return [step for item in _split(passes, ",") for step in _resolve_item(item, catalog)]
    if isinstance(passes, Iterable) and not isinstance(passes, bytes):
        return [step for item in passes for step in resolve(item, catalog)]
    remedy = 'put @rule("tosa....") or @module_pass on it' if callable(passes) else "give a name or a rule"
    raise UsageError(f"{getattr(passes, '__name__', repr(passes))} is not a pass; {remedy}")


def _split(text: str, separator: str) -> Iterator[str]:
    """At each separator outside brackets."""
    depth = start = 0
    for position, character in enumerate(text + separator):
        depth += (character in "{(") - (character in "})")
        if depth < 0:
            break
        if character == separator and depth == 0:
            if item := text[start:position].strip():
                yield item
            start = position + 1
    if depth:
        raise UsageError(f"the brackets in the pipeline {text!r} do not match; options are written name{{key=value}}")


def _resolve_item(item: str, catalog: Catalog) -> list[Pass]:
    if item in RESERVED_NAMES:
        return resolve(DEFAULT_PIPELINE if item == "default" else None, catalog)
    if len(members := list(_split(item, "+"))) > 1:
        return [group(item, *resolve(members, catalog))]
    call = _CALL.fullmatch(item)
    name = call[1] if call else item
    if call and (step := catalog.get(name.replace("_", "-")) or catalog.get(name)):
        return [step.with_options(**_parse_options(step, call[2] or ""))]
    try:
        return [MlirPass(item)]
    except (ValueError, TypeError) as error:
        if call and call[2] and "does not refer" not in str(error):
            raise UsageError(f"MLIR does not accept the pass {item!r}; check its options") from None
    close = difflib.get_close_matches(name, [*catalog.entries(), *RESERVED_NAMES, "canonicalize", "cse"], 1)
    guess = f" (did you mean {close[0]}?)" if close else ""
    raise UsageError(
        f"there is no pass called {name!r}{guess}; `tosakit passes` lists them, and --plugin adds the @rule "
        "functions of a file"
    )


def _parse_options(step: Pass, text: str) -> dict[str, Any]:
    words = shlex.shlex(text, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = words.whitespace + ",", True, ""
    try:
        pairs = [word.partition("=") for word in words]
    except ValueError as error:
        raise UsageError(f"cannot read the options {text!r} of {step.name}: {str(error).lower()}") from None
    options = {}
    for key, equals, value in pairs:
        name = key.replace("-", "_")
        default = step.options.get(name, inspect.Parameter.empty)
        try:
            options[name] = _parse_value(value if equals else "true", default)
        except (ValueError, KeyError):
            raise UsageError(
                f"the option {key} of {step.name} is of type {type(default).__name__}, not {value!r}"
            ) from None
    return options


def _parse_value(text: str, default: Any) -> Any:
    """As the type of the option's default, or else as a Python literal, or else as text."""
    if isinstance(default, bool):
        return _BOOLEANS[text.lower()]
    if type(default) in (int, float, str):
        return type(default)(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
