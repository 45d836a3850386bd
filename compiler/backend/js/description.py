"""What the ES module needs to know of a model. It lies in the .wasm, so a cache cannot pair it with another's code."""

from __future__ import annotations

import json
from dataclasses import dataclass
from itertools import accumulate, starmap
from typing import Any

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.js import binary
from tosakit.compiler.cpu.codegen.frame import round_up
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Length, Signature, TensorSpec
from tosakit.runtime.memory import byte_count

FORMAT = 1
SECTION = "tosakit"
ARRAYS = {
    "bool": "Uint8Array",
    "float16": "Uint16Array",
    **{f"float{bits}": f"Float{bits}Array" for bits in (32, 64)},
    **{f"{kind}{bits}": f"{kind.title()}{bits}Array" for kind in ("int", "uint") for bits in (8, 16, 32)},
    **{f"{kind}64": f"Big{kind.title()}64Array" for kind in ("int", "uint")},
}

_FAILURES = {
    codes.NEEDS_RESET: "a failed call left the model's state half written; call reset() or restore() first",
    codes.BAD_SNAPSHOT: "the snapshot is damaged, or of another model",
}


@dataclass(frozen=True)
class Description:
    """The ES module adds `size` bytes to the memory: the instance, then a call's arguments or a snapshot."""

    interface: Interface

    @property
    def size(self) -> int:
        ends = (self._offsets(signature)[-1] for signature in self.interface.signatures)
        return max(*ends, self._after_instance + self.interface.snapshot_bytes)

    def sections(self) -> bytes:
        """One for the ES module, and one that `Interface.read` finds."""
        interface = self.interface
        signatures = [
            {"name": name, "sizes": [self._function(size) for size in sorted(each, key=sizes.elements)]}
            for name, each in sizes.by_name(interface.signatures).items()
        ]
        fields = {
            "format": FORMAT,
            "prefix": interface.name,
            "bytes": self.size,
            "snapshot": {"offset": self._after_instance, "bytes": interface.snapshot_bytes},
            "failures": _FAILURES | dict(enumerate(interface.failures, codes.FIRST_FAILURE)),
            "signatures": signatures,
        }
        contents = {SECTION: json.dumps(fields).encode(), f"{SECTION}.interface": interface.to_bytes()}
        return b"".join(starmap(binary.custom_section, contents.items()))

    @property
    def _after_instance(self) -> int:
        return round_up(self.interface.memory_bytes, self.interface.alignment)

    def _offsets(self, signature: Signature) -> list[int]:
        """Of each input, output and size of an output, and of their end."""
        specs = *signature.inputs, *signature.plain.outputs
        parts = (round_up(byte_count(spec), self.interface.alignment) for spec in specs)
        return list(accumulate(parts, initial=self._after_instance))

    def _function(self, signature: Signature) -> dict[str, Any]:
        offsets = iter(self._offsets(signature))

        def tensor(spec: TensorSpec) -> dict[str, Any]:
            fields = {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape, "offset": next(offsets)}
            return fields | ({"scale": spec.scale, "zeroPoint": spec.zero_point} if spec.scale else {})

        def length(each: Length) -> dict[str, Any]:
            most = signature.accepted(each)[-1]
            return {"name": each.name, "places": each.inputs, "least": each.least, "most": most, "step": each.step}

        def cut(position: int, axis: int) -> dict[str, Any]:
            return {"position": position, "axis": axis, "dtype": "int32", "shape": (), "offset": next(offsets)}

        return {
            "symbol": "invoke" + self.interface.suffixes[self.interface.signatures.index(signature)],
            "inputs": list(map(tensor, signature.inputs)),
            "lengths": list(map(length, signature.lengths)),
            "outputs": list(map(tensor, signature.outputs)),
            "cuts": list(starmap(cut, signature.cuts)),
        }
