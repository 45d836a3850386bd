"""Every syntax that TOSA has had, rewritten to MLIR's generic form under a dialect name that MLIR does not know.

    %1 = tosa.reduce_sum %0 {axis = 1 : i32} : ...       up to LLVM 23
    %1 = tosa.reduce_sum %0 axis(1) : ...                since
    %1 = "TOSA.reduce_sum"(%0) {axis = 1} : ...          what MLIR is given

MLIR then parses the text without consulting its own TOSA dialect, whichever version that is. Lines keep
their numbers. Text that fits no pattern here is left for MLIR to report.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

OPAQUE_DIALECT = "TOSA"

_Edit = tuple[int, int, str]

_LITERAL = re.compile(r'(?P<op>"tosa\.[\w.]++"(?=\s*\(\s*[%)]))|dense<[^<>]*+>|//[^\n]*+|"(?:[^"\\\n]++|\\.)*+"')
_PLACEHOLDER = re.compile("\0([0-9]+)\0")
_BOOL_TENSOR = re.compile(r"\s*:\s*tensor<((?:[0-9]{1,9}x)+)i1>")

_VALUE = r"%[\w$.-]++(?:#\d++)?"
_SYMBOL = "@(?:[\\w$.-]++|\0[0-9]++\0)"
_TYPE = r"(?:tensor|![\w.]++)(?:<(?:[^<>]|<(?:[^<>]|<[^<>]*+>)*+>)*+>)?"
_TYPES = rf"{_TYPE}(?:\s*,\s*{_TYPE})*+"
_TYPE_LIST = rf"(?:\(\s*(?:{_TYPES})?\s*\)|{_TYPE})"

_OP = re.compile(r'"tosa\.([\w.]++)"(?=\s*\()|(?<![\w#!@%."])tosa\.([\w.]++)(?!\s*=)')
_OPERANDS = re.compile(rf"(?:\s*{_VALUE}(?:\s*,\s*{_VALUE})*+)?")
_CLAUSE = re.compile(
    r"\s*+,?\s*+(?:(?!loc\b)(?P<key>\w++)(?:<(?P<enum>\w++)>|(?=\())|(?:attributes\s*+)?(?P<open><?)(?=\{))"
)
_BARE_ENUM = re.compile(r"(=\s*)([A-Z][A-Z_0-9]++)(?=\s*(?:,|$))")
_YIELD = re.compile(rf"\s*(?P<values>{_VALUE}(?:\s*,\s*{_VALUE})*+)\s*:\s*(?P<types>{_TYPES})")
_VARIABLE = re.compile(
    rf"\s*(?:private|public)?\s*(?P<name>{_SYMBOL})\s*(?:,\s*(?P<value>{_VALUE})\s*|=\s*(?P<initial>[^:\n]++))?"
    rf"(?:\{{(?P<notes>[^{{}}]++)\}}\s*)?:\s*(?P<type>{_TYPE})"
)
_CONTROL = re.compile(
    rf"\s*(?P<condition>{_VALUE})?\s*(?:\((?P<bindings>[^()]*+)\))?\s*:?\s*(?P<condition_type>{_TYPE})?"
    rf"\s*(?P<inputs>\(\s*(?:{_TYPES})?\s*\))?\s*(?:->\s*(?P<results>{_TYPE_LIST}))?\s*(?=\{{)"
)
_SECOND_REGION = re.compile(r"\s*(?:do|else)\s*(?=\{)")
_BLOCK_LABEL = re.compile(r"\s*\^")


def to_generic(text: str) -> str:
    literals: list[str] = []

    def hide(match: re.Match[str]) -> str:
        literal = match[0]
        if match["op"]:
            return literal
        if literal.startswith("//"):
            return ""
        literals.append(_unpack_bools(literal, _BOOL_TENSOR.match(text, match.end())))
        return f"\0{len(literals) - 1}\0"

    skeleton = _LITERAL.sub(hide, text)
    skeleton = re.sub(r"([#!])tosa(?=[.<])", rf"\1{OPAQUE_DIALECT}", skeleton)
    skeleton = re.sub(r"(?<![\w.])func(?=\s+(?:private\s+)?@)", "func.func", skeleton)  # before LLVM 15
    pieces, position = [], 0
    for start, end, replacement in sorted(_Rewriter(skeleton).edits()):
        if start >= position:
            lost_lines = skeleton.count("\n", start, end) - replacement.count("\n")
            pieces += [skeleton[position:start], replacement, "\n" * lost_lines]
            position = end
    return _PLACEHOLDER.sub(lambda match: literals[int(match[1])], "".join([*pieces, skeleton[position:]]))


def _unpack_bools(literal: str, bool_type: re.Match[str] | None) -> str:
    """Older versions of MLIR print eight bools to a byte."""
    if not bool_type or not (packed := re.fullmatch(r'dense<"0x((?:[0-9A-Fa-f]{2})++)">', literal)):
        return literal
    count = math.prod(int(size) for size in bool_type[1].split("x")[:-1])
    data = np.frombuffer(bytes.fromhex(packed[1]), np.uint8)
    if data.size != -(-count // 8):
        return literal
    return f'dense<"0x{np.unpackbits(data, count=count, bitorder="little").tobytes().hex()}">'


class _Rewriter:
    """Works on text whose strings, comments and dense literals are out of the way."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._closers: dict[int, int] = {}
        opened = []
        for bracket in re.finditer(r"[(){}]", text):
            if bracket[0] in "({":
                opened.append(bracket.start())
            elif opened:
                self._closers[opened.pop()] = bracket.start()

    def edits(self) -> Iterator[_Edit]:
        for op in _OP.finditer(self._text):
            name = op[1] or op[2]
            head = f'"{OPAQUE_DIALECT}.{name}"'
            if op[1]:
                yield from self._generic(op, head)
            elif name in ("while_loop", "cond_if"):
                yield from self._control(op, head)
            elif name.startswith("variable"):
                yield from self._variable(op, head)
            elif name == "yield":
                found = _YIELD.match(self._text, op.end())
                values, kinds = found.groups() if found else ("", "")
                yield op.start(), (found or op).end(), f"{head}({values}) : ({kinds}) -> ()"
            elif operands := _OPERANDS.match(self._text, op.end()):
                attributes, end = self._attributes(operands.end())
                yield op.start(), end, f"{head}({operands[0].strip()}) {attributes}"

    def _generic(self, op: re.Match[str], head: str) -> Iterator[_Edit]:
        yield op.start(), op.end(), head
        if (close := self._closers.get(self._text.index("(", op.end()))) is not None:
            attributes, end = self._attributes(close + 1)  # an unknown op's properties could not be read back
            yield close + 1, end, f" {attributes}"

    def _attributes(self, position: int) -> tuple[str, int]:
        """The dictionary for any mix of `key(value)`, `key<ENUM>`, `{...}` and `<{...}>`, and where they end."""
        entries = []
        while clause := _CLAUSE.match(self._text, position):
            if clause["enum"]:
                entries.append(f'{clause["key"]} = "{clause["enum"]}"')
                position = clause.end()
                continue
            if (close := self._closers.get(clause.end())) is None:
                break
            body = self._text[clause.end() + 1 : close]
            entries.append(f"{clause['key']} = {body}" if clause["key"] else _BARE_ENUM.sub(r'\1"\2"', body))
            position = close + 1 + bool(clause["open"])
        body = ", ".join(entry for entry in entries if entry.strip())
        return f"{{{body}}}" if body else "", position

    def _variable(self, op: re.Match[str], head: str) -> Iterator[_Edit]:
        if not (found := _VARIABLE.match(self._text, op.end())):
            return
        name, kind = ", ".join(filter(None, [f"name = {found['name']}", found["notes"]])), found["type"]
        if found["value"]:
            generic = f"({found['value']}) {{{name}}} : ({kind}) -> ()"
        elif op[2] != "variable":
            generic = f"() {{{name}}} : () -> {kind}"
        else:
            initial = f", initial_value = {found['initial']} : {kind}" if found["initial"] else ""
            generic = f"() {{{name}, type = {kind}{initial}}} : () -> ()"
        yield op.start(), found.end(), head + generic

    def _control(self, op: re.Match[str], head: str) -> Iterator[_Edit]:
        header = _CONTROL.match(self._text, op.end())
        if not header or (first_end := self._closers.get(header.end())) is None:
            return
        second = _SECOND_REGION.match(self._text, first_end + 1)
        if not second or (second_end := self._closers.get(second.end())) is None:
            return
        bindings = re.findall(rf"({_VALUE})\s*=\s*({_VALUE})", header["bindings"] or "")
        operands, kinds = [value for _, value in bindings], re.findall(_TYPE, header["inputs"] or "")
        arguments = ", ".join(f"{name}: {kind}" for (name, _), kind in zip(bindings, kinds, strict=False))
        if header["condition"]:
            operands, kinds = [header["condition"], *operands], [header["condition_type"] or "tensor<i1>", *kinds]

        def opening(brace: int) -> str:
            return "{" if _BLOCK_LABEL.match(self._text, brace + 1) else f"{{ ^entry({arguments}):"

        yield op.start(), header.end() + 1, f"{head}({', '.join(operands)}) ({opening(header.end())}"
        yield first_end, second.end() + 1, f"}}, {opening(second.end())}"
        attributes, end = self._attributes(second_end + 1)
        yield second_end, end, f"}}) {attributes} : ({', '.join(kinds)}) -> {header['results'] or '()'}"
