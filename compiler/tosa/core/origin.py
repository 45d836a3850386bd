"""Where an op came from, kept in its MLIR location as `"layer"("OP#index"("file":line:0))`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from iree.compiler import ir

_NUMBERED = re.compile(r"(.*)#(\d+)", re.DOTALL)


def short_name(layer: str) -> str:
    """TensorFlow's converter joins the names of the ops that it fuses with semicolons. The first will do."""
    return layer.partition(";")[0] or layer


@dataclass(frozen=True)
class Origin:
    """The source op behind a TOSA op. `index` tells one source op from another within a module."""

    layer: str = ""
    op: str = ""
    index: int = -1
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        layer = short_name(self.layer)
        parts = [self.op, layer and f"in layer {layer!r}", self.file and f"at {self.file}:{self.line}"]
        return " ".join(filter(None, parts)) or "an op of unknown origin"

    def location(self) -> ir.Location:
        """Use as `with origin.location():` around the building of the source op."""
        layer, file = (name.encode(errors="replace").decode() for name in (self.layer, self.file))  # MLIR's are UTF-8
        location = ir.Location.file(file, self.line, 0) if file else ir.Location.unknown()
        if self.index >= 0:
            location = ir.Location.name(f"{self.op}#{self.index}", location)
        return ir.Location.name(layer, location)

    @classmethod
    def of(cls, location: ir.Location) -> Origin:
        """Also reads other producers' locations: the outermost name is the layer."""
        names: list[str] = []
        while not isinstance(location, ir.FileLineColLoc | ir.UnknownLoc):
            if isinstance(location, ir.NameLoc):
                names.append(location.name_str)
                location = location.child_loc
            elif isinstance(location, ir.FusedLoc) and location.locations:
                location = location.locations[0]
            elif isinstance(location, ir.CallSiteLoc):
                location = location.callee
            else:
                break
        numbered = _NUMBERED.fullmatch(names[1]) if len(names) > 1 else None
        op, index = (numbered[1], int(numbered[2])) if numbered else ("", -1)
        file, line = (location.filename, location.start_line) if isinstance(location, ir.FileLineColLoc) else ("", 0)
        return cls(names[0] if names else "", op, index, file, line)
