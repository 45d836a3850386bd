"""What a phase reads, writes and multiplies, for the cost model."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.dynamic import DynamicDense
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa import Tensor


@dataclass(frozen=True)
class Work:
    """One phase. An op is known by its `Origin.index`.

    The bytes leave out what passes between its stages. `copies` has the op and the bytes of each that only copies.
    """

    output: str
    ops: tuple[int, ...]
    packed_weight_bytes: int
    bytes_read: int
    bytes_written: int
    copies: tuple[tuple[int, int], ...]
    rounds_inputs: bool  # and so multiplies integers, though its ops are float


def work_of(phase: Phase) -> Work:
    stages, written = phase.stages, {x for stage in phase.stages for x in stage.outputs}
    fetched: Counter[Tensor] = Counter()
    for stage in stages:
        for view in {view for view, _ in stage.reads if view.base not in written}:
            fetched[view.base] += _elements_fetched(stage, view)
    stored = [stage for stage in stages if stage.output not in phase.rings]
    copies = [
        (stage.output.producer or next(reversed(stage.ops), None), stage) for stage in stages if stage.name == "copy"
    ]
    return Work(
        output=", ".join(map(repr, dict.fromkeys(phase.outputs))),
        ops=tuple(op.origin.index for stage in stages for op in stage.ops),
        packed_weight_bytes=sum(stage.weight_bytes for stage in stages if not isinstance(stage, Gather)),
        bytes_read=sum(min(count, x.size) * x.dtype.itemsize for x, count in fetched.items()),
        bytes_written=sum(map(_bytes_stored, stored)),
        copies=tuple((op.origin.index, _bytes_stored(stage)) for op, stage in copies if op),
        rounds_inputs=any(isinstance(stage, DynamicDense) for stage in stages),
    )


def _elements_fetched(stage: Stage, view: View) -> int:
    if isinstance(stage, Gather) and view == stage.table:
        return math.prod(stage.domain)
    return math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)


def _bytes_stored(stage: Stage) -> int:
    others = sum(x.size * x.dtype.itemsize for x in stage.outputs if x != stage.output)
    return min(stage.destination.size, math.prod(stage.domain)) * stage.output.dtype.itemsize + others
