"""Functions that take and return integers in place of floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Function
from tosakit.passes import Tensor
from tosakit.passes.quantization.choices import Choices, Knob
from tosakit.passes.quantization.grids import Grid
from tosakit.passes.quantization.pairs import Borders, redirecting
from tosakit.runtime.abi.signature import TensorSpec


class Port(NamedTuple):
    grid: Grid
    knob: Knob


Ports: TypeAlias = Sequence[Port | None]  # for each argument, or each result. One that has none stays as it is


def use_integers(function: Function, inputs: Ports, outputs: Ports, borders: Borders, choices: Choices) -> None:
    """Within a module pass."""
    signature = function.signature
    choices.rounded |= {port.knob.key: port.knob for port in (*inputs, *outputs) if port}
    for x, port in zip(function.arguments, inputs, strict=True):
        if port:
            borders.receive(x, port.grid, port.knob.origin.layer)
    _return(function, outputs, lambda y, port: borders.quantize(y, port.grid, port.knob.origin.layer))
    described = tuple(map(_on, signature.inputs, inputs)), tuple(map(_on, signature.outputs, outputs))
    function.describe(replace(signature, inputs=described[0], outputs=described[1]))


def imitate_integers(function: Function, inputs: Ports, outputs: Ports, borders: Borders, choices: Choices) -> None:
    """Round as `use_integers` would, and keep the types."""

    def rounded(x: Tensor, port: Port) -> Tensor:
        name = port.knob.origin.layer
        y = borders.dequantize(borders.quantize(x, port.grid, name), port.grid, name)
        return choices.result(port.knob, y, lambda: x)

    for x, port in zip(function.arguments, inputs, strict=True):
        if port:
            with redirecting(x) as use:
                use(rounded(x, port))
    _return(function, outputs, rounded)


def _return(function: Function, ports: Ports, convert: Callable[[Tensor, Port], Tensor]) -> None:
    results = function.results
    function.ops[-1].mlir.erase()
    with ir.InsertionPoint(function.mlir):
        function.returns([convert(y, port) if port else y for y, port in zip(results, ports, strict=True)])


def _on(spec: TensorSpec, port: Port | None) -> TensorSpec:
    return (
        replace(spec, dtype=port.grid.dtype, scale=port.grid.scale, zero_point=port.grid.zero_point) if port else spec
    )
