"""The `tosa.custom` ops that are a stage of their own. The elementwise ones join expressions instead."""

from __future__ import annotations

from collections.abc import Callable

from tosakit.compiler.cpu.codegen.expression import is_supported
from tosakit.compiler.cpu.kernels.callback import Callback
from tosakit.compiler.cpu.kernels.fourier import Fourier
from tosakit.compiler.cpu.kernels.sorting import TopK
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.cpu.kernels.suppression import Suppression
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.ops.control import custom_options

_STAGES: dict[str, Callable[..., Stage]] = {
    "tosakit.callback": Callback,
    "tosakit.fft": Fourier,
    "tosakit.non_max_suppression": Suppression,
    "tosakit.top_k": TopK,
}


def stages_for(op: Op, options: Options) -> list[Stage] | None:
    """None for any other op."""
    stage = _STAGES.get(operator_of(op.mlir))
    return [stage(op, options, **custom_options(op))] if stage and is_supported(*op.operands) else None
