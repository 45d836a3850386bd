"""Functions that take and return integers in place of floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.module import Function
from tosakit.passes import Tensor
from tosakit.passes.quantization.grids import Grid
from tosakit.passes.quantization.pairs import Borders
from tosakit.runtime.abi.signature import TensorSpec


def use_integers(
    function: Function, inputs: Sequence[Grid | None], outputs: Sequence[Grid | None], borders: Borders
) -> None:
    """Within a module pass. An argument or a result that has no grid stays as it is."""
    signature = function.signature
    with ir.InsertionPoint.at_block_begin(function.mlir):
        for argument, spec, grid in zip(function.mlir.arguments, signature.inputs, inputs, strict=True):
            if grid:
                uses = [(use.owner, use.operand_number) for use in argument.uses]
                argument.set_type(types.tensor_type(spec.shape, grid.dtype))
                real = borders.dequantize(Tensor(argument), grid, spec.name).mlir
                for user, position in uses:
                    user.operands[position] = real
    results = function.results
    function.ops[-1].mlir.erase()
    with ir.InsertionPoint(function.mlir):
        ends = zip(results, signature.outputs, outputs, strict=True)
        function.returns([borders.quantize(y, grid, spec.name) if grid else y for y, spec, grid in ends])
    described = tuple(map(_on, signature.inputs, inputs)), tuple(map(_on, signature.outputs, outputs))
    function.describe(replace(signature, inputs=described[0], outputs=described[1]))


def _on(spec: TensorSpec, grid: Grid | None) -> TensorSpec:
    return replace(spec, dtype=grid.dtype, scale=grid.scale, zero_point=grid.zero_point) if grid else spec
