"""A compiled model, ready to call."""

from typing import Any

import iree.runtime as rt
import numpy as np

from tosakit.compiler.signature import Signature


class Executable:
    def __init__(self, vmfb: bytes, threads: int | None = None) -> None:
        self._vmfb = vmfb
        self.reset()

    def reset(self) -> None:
        self._module = rt.load_vm_flatbuffer(self._vmfb, driver="local-sync")

    def __call__(self, *arrays: Any) -> Any:
        function = self._module["main"]
        signature = Signature.from_json(function.vm_function.reflection["tosakit.signature"])
        results = function(*(np.array(x, order="C") for x in arrays))
        results = results if isinstance(results, tuple | list) else [results]
        outputs = tuple(np.array(y).view(spec.dtype) for y, spec in zip(results, signature.outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs
