"""What a microcontroller's library takes for one call, counted in QEMU."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, cast

from tosakit.analysis.linked import build_library
from tosakit.building.compile import Recipe
from tosakit.inputs.models.examples import Supplier, calls_for
from tosakit.inputs.models.sources import Source
from tosakit.report import Report
from tosakit.report.document import Document, Fact, Notes, Summary
from tosakit.runtime.executable import Entry


@dataclass(frozen=True, repr=False)
class Emulation(Report):
    """`instructions` are those of one call. `ram_bytes` includes the stack, the inputs and the outputs."""

    model: str
    target: str
    instructions: int
    flash_bytes: int
    ram_bytes: int
    stack_bytes: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _records(self) -> list[dict[str, Any]]:
        return [self.to_dict()]

    def _document(self) -> Document:
        facts = [Fact("Instructions", f"{self.instructions:,}"), *memory_facts(self)]
        note = "QEMU counts instructions, and not cycles. A board's time also depends on its flash and its caches."
        return Document(self.model, f"one call on an emulated {self.target}", [Summary(facts), Notes([note])])


def memory_facts(sizes: Any) -> list[Fact]:
    """Of anything that has `flash_bytes`, `ram_bytes` and `stack_bytes`."""
    return [
        Fact("Flash", f"{sizes.flash_bytes:,} bytes"),
        Fact("RAM", f"{sizes.ram_bytes:,} bytes", "with the stack, the inputs and the outputs"),
        Fact("Stack", f"{sizes.stack_bytes:,} bytes", "at most"),
    ]


def emulate(source: Source, recipe: Recipe, supplier: Supplier | None) -> Emulation:
    library = build_library(source, recipe)
    library(*calls_for(source, cast(Entry, library), supplier, 1)[0])
    interface = library.interface
    sizes = interface.flash_bytes, interface.ram_bytes, interface.stack_bytes
    return Emulation(source.name, interface.target, library.instructions(), *sizes)
