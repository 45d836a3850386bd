"""Turning phases into one dispatch: its functions, its constants, and the memory that its inner tensors share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen import launcher
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Blob, round_up
from tosakit.compiler.cpu.codegen.launcher import ARENA, CONSTANTS, FIRST_TENSOR, SCRATCH, SLOT_BITS, SYNC, WEIGHTS
from tosakit.compiler.cpu.codegen.library import Export, Library
from tosakit.compiler.cpu.codegen.pool import Pool, choose_pool
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.types import Array

_MAX_STACK_BYTES = 32 << 10  # IREE's own limit for a kernel; a buffer instead is allocated for every call


@dataclass(frozen=True)
class Dispatch:
    """Its operands are the constants, the pool of weights, `inputs` and, with several workers, `sync_bytes` of zeros.

    Its results are the arena, if it has any bytes, and `outputs`. An output that is also an input is updated in place.
    """

    symbol: str
    constants: Array
    pool: Pool
    arena_bytes: int
    sync_bytes: int
    inputs: list[Tensor]
    outputs: list[Tensor]


def build_dispatch(
    library: Library,
    pools: list[Pool],
    phases: Sequence[Phase],
    inputs: list[Tensor],
    outputs: list[Tensor],
    workers: int,
) -> Dispatch:
    tensors = list(dict.fromkeys([*inputs, *outputs]))
    places = {tensor: FIRST_TENSOR + i for i, tensor in enumerate(tensors)}
    offsets, shared_bytes = _allocate(phases, set(tensors))
    places |= {tensor: ARENA | offset << SLOT_BITS for tensor, offset in offsets.items()}

    frames = {
        stage: stage.write(program, phase.rings)
        for phase in phases
        for stage, program in zip(phase.stages, phase.programs, strict=True)
    }
    pool = choose_pool(pools, [packing for frame in frames.values() for packing in frame.packings])
    small = Blob()
    records: list[list[int]] = []
    steps: list[tuple[int, int, int]] = []
    task_starts, phase_starts, scratch_bytes = [0], [0], 0
    for phase in phases:
        ring_bytes = 0
        for tensor, ring in phase.rings.items():
            places[tensor] = SCRATCH | ring_bytes << SLOT_BITS
            ring_bytes += round_up(ring.rows * ring.row_size * tensor.dtype.itemsize, CACHE_LINE)
        for task in phase.tasks:
            steps += [(len(records) + position, first, stop) for position, first, stop in task]
            task_starts.append(len(steps))
        phase_starts.append(len(task_starts) - 1)
        for stage in phase.stages:
            frame = frames.pop(stage)
            number = library.function(stage.name, frame)
            own = [small.extend(frame.constants), SCRATCH | ring_bytes << SLOT_BITS]
            packed = [WEIGHTS | pool.place(packing) << SLOT_BITS for packing in frame.packings]
            records.append([number, *own, *(places[tensor] for tensor in stage.tensors), *packed])
            scratch_bytes = max(scratch_bytes, ring_bytes + frame.scratch_bytes)

    constants = Blob()
    constants.add(_table(workers, phase_starts, task_starts, steps, records, shared_bytes, scratch_bytes))
    constants.extend(small)
    arena_bytes = shared_bytes + workers * scratch_bytes + CACHE_LINE
    stack_bytes = arena_bytes if workers == 1 and arena_bytes <= _MAX_STACK_BYTES else 0
    results = [*[ARENA] * (not stack_bytes), *(places[tensor] for tensor in outputs if tensor not in inputs)]
    stages = [stage for phase in phases for stage in phase.stages]
    name = "_".join(stage.name for stage in stages[:4]) if len(phases) == 1 else "kernels"
    operands = [CONSTANTS, WEIGHTS, *(places[x] for x in inputs), *[SYNC] * (workers > 1)]
    symbol = library.export(name, Export([*operands, *results], workers, stack_bytes))
    sync_bytes = launcher.sync_bytes(len(task_starts)) if workers > 1 else 0
    return Dispatch(symbol, constants.drain(), pool, arena_bytes - stack_bytes, sync_bytes, inputs, outputs)


def _table(
    workers: int,
    phase_starts: list[int],
    task_starts: list[int],
    steps: list[tuple[int, int, int]],
    records: list[list[int]],
    scratch_offset: int,
    scratch_bytes: int,
) -> Array:
    """What the launcher walks. Records are padded to one length, and the stages' constants follow the table."""
    width = max(map(len, records))
    tasks_at = launcher.TABLE_HEADER + len(phase_starts)
    steps_at = tasks_at + len(task_starts)
    records_at = steps_at + launcher.STEP_SIZE * len(steps)
    table_bytes = round_up(8 * (records_at + width * len(records)), CACHE_LINE)
    table = [workers, len(phase_starts) - 1, launcher.TABLE_HEADER, tasks_at, steps_at, scratch_offset, scratch_bytes]
    table += [*phase_starts, *task_starts]
    for record, first, stop in steps:
        table += [records_at + record * width, first, stop]
    for number, constants, *places in records:
        table += [number, CONSTANTS | (table_bytes + constants) << SLOT_BITS, *places] + [0] * (width - 2 - len(places))
    return np.array(table, np.int64)


def _allocate(phases: Sequence[Phase], outer: set[Tensor]) -> tuple[dict[Tensor, int], int]:
    """An offset for each inner tensor, first fit, and the size of them all. Reuse keeps the memory in cache."""
    last_use = {x: i for i, phase in enumerate(phases) for stage in phase.stages for x in stage.tensors}
    offsets: dict[Tensor, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last phase
    total = 0
    for number, phase in enumerate(phases):
        live = [block for block in live if block[2] >= number]
        for tensor in (x for stage in phase.stages for x in stage.outputs):
            if tensor in offsets or tensor in outer or tensor in phase.rings:
                continue
            size, start = round_up(tensor.size * tensor.dtype.itemsize, CACHE_LINE), 0
            for taken, end, _ in sorted(live):
                if taken >= start + size:
                    break
                start = end
            live.append((start, start + size, last_use[tensor]))
            offsets[tensor], total = start, max(total, start + size)
    return offsets, total
