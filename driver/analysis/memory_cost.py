"""What each layer takes of a microcontroller's flash, RAM and stack."""

from __future__ import annotations

from dataclasses import asdict, astuple, dataclass
from typing import Any

from tosakit.analysis.emulation import memory_facts
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.c.footprint import Layer
from tosakit.compiler.backend.c.library import compile_library
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.report import Report
from tosakit.report.document import Column, Document, Notes, Summary, Table


@dataclass(frozen=True, repr=False)
class MemoryCost(Report):
    """Of the library that `export` would write. `rows` has each kernel's call, in the order in which they run."""

    model: str
    target: str
    flash_bytes: int
    ram_bytes: int
    stack_bytes: int
    rows: tuple[Layer, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"rows": self._records()}

    def _records(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.rows))

    def _document(self) -> Document:
        columns = [
            Column("layer"),
            Column("kernel"),
            *(Column(name, "{:,}".format) for name in ("flash", "RAM", "stack")),
        ]
        table = Table("Bytes by layer", columns, [[short_name(row.layer), *astuple(row)[1:]] for row in self.rows])
        notes = [
            "A layer's flash is the code and the weights that no earlier one has. The rest is what calls the kernels.",
            "Its RAM is all that is in use while it runs, without gaps. Layers that advance together share one figure.",
        ]
        return Document(self.model, f"memory on a {self.target}", [Summary(memory_facts(self)), table, Notes(notes)])


def memory_cost(model: str, module: Module, options: BuildOptions) -> MemoryCost:
    footprint = compile_library(module, "model", options).objects.footprint
    assert footprint
    return MemoryCost(model, options.target, footprint.flash, footprint.ram, footprint.stack, tuple(footprint.layers))
