"""Loops of a fixed length as straight code, for devices that have no control flow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import made_by, only_user


@rule("tosa.while_loop")
def unroll_loops(op: Op, *, max_ops: int = 10_000, floats: bool = True) -> list[Tensor]:
    """Write out a loop whose condition follows from constants, if that takes at most `max_ops` ops.

    A device that has no `floats` gains nothing from unrolling a loop that carries them.
    """
    if not floats and any(x.dtype.kind == "f" for x in op.operands):
        return decline("it carries floats")
    condition, body = op.regions
    inner = [each for block in op.regions for each in block.ops[:-1] if not each.name.startswith("tosa.const")]
    if odd := next((each for each in inner if len(each.results) != 1 or each.regions or not each.operands), None):
        return decline(f"it holds a {odd.name}")
    if any(each.name == "tosa.custom" for each in inner):
        return decline("it holds a custom op")
    carried = op.operands
    for _ in range(max_ops // max(len(inner), 1)):
        (goes_on,) = _inlined(condition, carried)
        if goes_on.constant is None:
            return decline("its length depends on the data")
        if not goes_on.constant.item():
            return carried
        carried = _inlined(body, carried)
    return decline(f"it would take more than {max_ops} ops")


def _inlined(block: tosa.Block, arguments: Sequence[Tensor]) -> list[Tensor]:
    known = dict(zip(block.arguments, arguments, strict=True))
    *ops, terminator = block.ops
    for op in ops:
        if op.result.constant is not None:
            known[op.result] = tosa.const(op.result.constant, op.result.dtype)
            continue
        with op.origin.location():
            known[op.result] = tosa.rebuild(op, [known.get(x, x) for x in op.operands])
    return [known.get(x, x) for x in terminator.operands]


@rule("tosa.gather", "tosa.scatter")
def static_indexing(op: Op, *, max_runs: int = 256) -> Tensor:
    """Turn gathers and scatters at constant positions, as an unrolled loop leaves them, into slices and concats."""
    if not _is_static(op):
        return decline("its positions are computed, or differ within the batch")
    if op.name == "tosa.gather":
        rows = [(op.operands[0], int(row)) for row in op.operands[1].numpy()[0]]
    else:
        later = only_user(op.result)
        if later and later.name == op.name and later.operands[0] == op.result and _is_static(later):
            return decline("the scatter after it takes it in")
        rows = _rows_after(op)
    # Rows that follow one another in one tensor keep the same distance from their place in the result.
    runs = [list(run) for _, run in itertools.groupby(enumerate(rows), lambda at: (at[1][0], at[1][1] - at[0]))]
    if len(runs) > max_runs:
        return decline(f"it would take {len(runs)} slices, and max_runs is {max_runs}")
    starts = [run[0][1] for run in runs]
    return tosa.concat([tosa.narrow(x, 1, row, len(run)) for (x, row), run in zip(starts, runs, strict=True)], 1)


def _is_static(op: Op) -> bool:
    rows = op.operands[1].constant
    return rows is not None and bool(((rows == rows[0]) & (rows >= 0) & (rows < op.operands[0].shape[1])).all())


def _rows_after(last: Op) -> list[tuple[Tensor, int]]:
    """Where each row comes from after a chain of scatters."""
    written: dict[int, tuple[Tensor, int]] = {}
    values = last.result
    while (op := made_by(values, "tosa.scatter")) and _is_static(op):
        values, positions, updates = op.operands
        written = {int(row): (updates, at) for at, row in enumerate(np.ravel(positions.numpy()[0]))} | written
    return [written.get(row, (values, row)) for row in range(values.shape[1])]
