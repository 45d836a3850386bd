"""The memory that a phase reads and writes, for the cost model."""

from __future__ import annotations

import math
from collections import Counter

from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.loop import Loop
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.cpu.plan.work import Work
from tosakit.compiler.tosa import Tensor


def work_of(phase: Phase) -> Work:
    stages, written = phase.stages, {x for stage in phase.stages for x in stage.outputs}
    fetched: Counter[Tensor] = Counter()
    for stage in stages:
        for view in {view for view, _ in stage.reads if view.base not in written}:
            fetched[view.base] += _elements_fetched(stage, view)
    stored = [stage for stage in stages if stage.output not in phase.rings]
    copies = [(stage.output.producer, _bytes_stored(stage)) for stage in stages if stage.name == "copy"]
    return Work(
        name="_".join(stage.name for stage in stages),
        output=", ".join(map(repr, dict.fromkeys(stage.output for stage in stored))),
        ops=tuple(op.origin.index for stage in stages for op in stage.ops),
        packed_weight_bytes=sum(stage.weight_bytes for stage in stages if not isinstance(stage, Gather)),
        bytes_read=sum(min(count, x.size) * x.dtype.itemsize for x, count in fetched.items()),
        bytes_written=sum(map(_bytes_stored, stored)),
        copies=tuple((op.origin.index, size) for op, size in copies if op),
    )


def _elements_fetched(stage: Stage, view: View) -> int:
    if isinstance(stage, Gather) and view == stage.table:
        return math.prod(stage.domain)
    return math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)


def _bytes_stored(stage: Stage) -> int:
    if isinstance(stage, Loop):
        return sum(x.size * x.dtype.itemsize for x in stage.outputs)
    return min(stage.destination.size, math.prod(stage.domain)) * stage.output.dtype.itemsize
