"""What a module offers to callers outside Python: functions for its state, and results of their true types."""

from __future__ import annotations

from collections.abc import Mapping

from iree.compiler import ir

from tosakit.compiler.tosa import Tensor, Variable
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.runtime.abi.signature import TensorSpec


def add_reset(module: Module, initial_values: Mapping[str, Tensor]) -> Function:
    """It is called `reset`, unless the model has taken that name."""
    with module.function("reset", []) as function:
        for name, value in initial_values.items():
            Variable(name, value.shape, value.dtype).write(value)
        function.returns([], [])
    return function


def add_state_access(module: Module, values: Mapping[str, Tensor]) -> tuple[str, str]:
    """The symbols of a function that returns these variables, and of one that takes them."""
    variables = [Variable(name, x.shape, x.dtype) for name, x in values.items()]
    with module.function("read_state", []) as read:
        read.returns([variable.read() for variable in variables])
    with module.function("write_state", [TensorSpec(x.name, x.shape, x.dtype) for x in variables]) as write:
        for variable, value in zip(variables, write.arguments, strict=True):
            variable.write(value)
        write.returns([], [])
    return read.symbol, write.symbol


def declare_unsigned_results(module: Module) -> None:
    """TOSA's integers have no sign, and IREE's tools would read a uint8 score of 200 as -56."""
    with module.mlir.context:
        for function in (function for function in module.functions if function.is_public):
            specs = function.signature.plain.outputs
            if not any(spec.dtype.kind == "u" for spec in specs):
                continue
            results = [
                {entry.name: entry.attr for entry in each} for each in function.operation.attributes["res_attrs"]
            ]
            for spec, attributes in zip(specs, results, strict=True):
                if spec.dtype.kind == "u":
                    kind = "x".join([*map(str, spec.shape), f"ui{8 * spec.dtype.itemsize}"])
                    attributes["iree.abi.encoding"] = ir.TypeAttr.get(ir.Type.parse(f"tensor<{kind}>"))
            function.operation.attributes["res_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, results)))
