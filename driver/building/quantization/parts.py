"""The parts of an output that each need digits of their own, such as the scores that lie beside boxes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import evaluate
from tosakit.compiler.tosa.core.graph import made_by
from tosakit.compiler.tosa.core.traits import VIEWS
from tosakit.compiler.tosa.core.types import Array

_MOST_JOINED = 8  # more are the steps of a sequence
_BAND = 16  # between the sizes of one part and the next
_LEAST_SHARE = 1 / 16  # of an axis: a few faint features among hundreds are no part
_FAINT = 0.05  # a score that never got further says nothing


def parts_of(y: Tensor, values: Array) -> Iterator[Array]:
    """Masks in the shape of `y`. `values` is a stack of it, with NaN where there is none."""
    sizes = np.abs(values)
    for mask in _joined(y):
        if not _is_faint(values[:, mask]):
            yield mask
    top = np.nanmax(sizes, initial=0)
    for axis in (axis for axis, count in enumerate(y.shape) if count > 1):
        along = np.moveaxis(values, axis + 1, 0).reshape(y.shape[axis], -1)
        for chosen in (rows for rows in _uneven(along, top) if rows.mean() >= _LEAST_SHARE):
            yield np.broadcast_to(np.expand_dims(chosen, [at for at in range(y.rank) if at != axis]), y.shape)


def is_shares(values: Array) -> bool:
    """Whether the last axis adds up to one, as after a softmax."""
    totals = np.atleast_1d(values).sum(-1)
    return bool(np.nanmin(values, initial=0) >= 0 and np.allclose(totals[~np.isnan(totals)], 1, atol=1e-2))


def _is_faint(values: Array) -> bool:
    return bool(np.nanmin(values, initial=0) >= 0 and np.nanmax(values, initial=0) < _FAINT)


def _joined(y: Tensor) -> list[Array]:
    """The operands of a last concat."""
    if op := made_by(y, *VIEWS):
        name, others = op.name.removeprefix("tosa."), [x.numpy() for x in op.operands[1:]]
        return [evaluate(name, [mask, *others], y.shape, mask.dtype, **op.attrs) for mask in _joined(op.operands[0])]
    if not (op := made_by(y, "tosa.concat")) or len(op.operands) > _MOST_JOINED:
        return []
    labels = np.concatenate([np.full(x.shape, at, np.int8) for at, x in enumerate(op.operands)], op.attrs["axis"])
    return [labels == at for at in range(len(op.operands))]


def _uneven(rows: Array, top: float) -> Iterator[Array]:
    """Sets of rows that are far smaller than the largest.

    A row that is small only because it seldom fires, as a rare class is, makes no part: it has to be steadily small,
    or to lie between 0 and 1 beside larger things.
    """
    sizes, counts = np.nan_to_num(np.abs(rows)), np.isfinite(rows).sum(1)
    peaks, least = sizes.max(1), np.fmin.reduce(rows, 1)
    is_score = (least > 0) & (peaks <= 1)
    if top > 1 and is_score.any() and not _is_faint(rows[is_score]):
        yield is_score
    is_steady = (peaks > top * 1e-12) & (4 * (sizes > peaks[:, None] / _BAND).sum(1) > 3 * counts)
    # Not by their peaks: beside the few logits that won, most others would pass for small.
    levels = np.sqrt(np.square(sizes / (top or 1), dtype=np.float64).sum(1) / np.maximum(counts, 1))
    bands = np.floor(np.log(levels.max() / np.where(is_steady, levels, levels.max() or 1) + 1e-30) / np.log(_BAND))
    for band in () if is_shares(rows.T) else np.unique(bands[bands > 0]):
        yield bands == band
