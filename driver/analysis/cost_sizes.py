"""The costs of a module's other sizes, beside those of its first."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tosakit.compiler.cost.rows import Tally, total
from tosakit.compiler.tosa.core.module import Module
from tosakit.report import rows as show
from tosakit.runtime.sizes import sizes_of_first


def notes_on_sizes(module: Module, count: Callable[[Module], Tally]) -> Iterator[str]:
    """`count` counts a module's first function."""
    first, *others = sizes_of_first(module.signatures)
    if first.varies:
        yield "These figures are at the bounds. A shorter call does less: to count one, give its shapes without pad."
    if others:
        yield f"These figures are for the first size, {'; '.join(map(str, first.inputs))}."
        rest = module.clone()
        for size in others:
            while (function := rest.functions[0]).symbol != size.function:
                function.operation.erase()
            whole = total(count(rest).rows)
            traffic = f"{show.BYTES.show(whole.bytes_read)} read, {show.BYTES.show(whole.bytes_written)} written"
            yield f"At {'; '.join(map(str, size.inputs))}: {show.FLOPS.show(whole.flops)} FLOPs, {traffic}."
