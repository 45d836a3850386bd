"""A module's IR for people to read: without its weights, and as a diff."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from tosakit.compiler.tosa.core.module import Module

_ELEMENTS_SHOWN = 16
_VALUE_NAME = re.compile(r"%(?!arg\d)[\w.$-]+")


def without_weights(module: Module) -> str:
    return str(module.mlir.operation.get_asm(large_elements_limit=_ELEMENTS_SHOWN))


def diff_lines(before: str, after: str) -> Iterator[str]:
    """A unified diff that overlooks the renumbering of values, which would otherwise mark every later line."""
    old, new = before.splitlines(), after.splitlines()
    left, right = (_VALUE_NAME.sub("%", text).splitlines() for text in (before, after))
    hunks = list(difflib.SequenceMatcher(None, left, right).get_grouped_opcodes(1))
    if not hunks:
        yield "no change" if before == after else "the same ops, connected differently"
    for hunk in hunks:
        yield f"@@ -{hunk[0][1] + 1},{hunk[-1][2] - hunk[0][1]} +{hunk[0][3] + 1},{hunk[-1][4] - hunk[0][3]} @@"
        for tag, old_start, old_end, new_start, new_end in hunk:
            if tag != "equal":
                yield from (f"-{line}" for line in old[old_start:old_end])
            yield from (f"{' ' if tag == 'equal' else '+'}{line}" for line in new[new_start:new_end])
