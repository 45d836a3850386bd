"""Masks as bools. Added to the scores, a mask is a float that no grid can hold beside them."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler.tosa.ops.formulas import softmax_ending_in
from tosakit.passes import Module, Op, Tensor, decline, module_pass, rewrite, tosa
from tosakit.passes.matching import made_by, uniform_value
from tosakit.passes.quantization.layer import is_float
from tosakit.passes.quantization.softmax import MASKS_FROM

_MOVES = ("tosa.reshape", "tosa.slice", "tosa.tile", "tosa.transpose")
_NEARLY_ZERO = 1e-3


@module_pass
def masks_as_bools(module: Module) -> None:
    """Give each masked softmax one `select`.

    softmax(x + select(a, 0, -inf) + (1 - b) * -1e9)  ->  softmax(select(a & (b > 0), x, -inf))
    """
    ops = list(module.walk())
    for op in ops:
        if op.name == "tosa.equal" and is_float(op.operands[0]):
            rewrite(op, _test_for_hidden)
    for softmax in filter(None, map(softmax_ending_in, ops)):
        if (last := softmax[0].operands[0].producer) and set(last.results[0].users) <= set(softmax):
            rewrite(last, _one_select)


def _test_for_hidden(op: Op) -> Tensor:
    """PyTorch asks whether a whole row is hidden."""
    mask, value = op.operands
    if uniform_value(value) != -math.inf or not _is_mask(mask):
        return decline("it does not compare a mask with minus infinity")
    return tosa.broadcast_to(~_above(mask, -math.inf), op.result.shape)


def _one_select(op: Op) -> Tensor:
    scores, visible = _parted(op.result) if len(op.results) == 1 else (None, None)
    if scores is None or visible is None or scores.constant is not None:
        return decline("it masks no scores")
    return tosa.broadcast_to(tosa.select(visible, scores, -math.inf), op.result.shape)


def _parted(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The values without their masks, and where they are visible."""
    op = made_by(x, "tosa.add", "tosa.reshape", "tosa.select")
    if op is None:
        return x, None
    if op.name == "tosa.reshape":
        values, visible = _parted(source := op.operands[0])
        if visible is None:
            return x, None
        values, visible = (tosa.broadcast_to(y, source.shape).reshape(x.shape) for y in (values, visible))
        return values, visible
    for position in (-1, -2):
        mask, rest = op.operands[position], op.operands[-3 - position]
        if op.name == "tosa.select" and (value := uniform_value(mask)) is not None and value <= MASKS_FROM:
            values, visible = _parted(rest)
            return values, _both(op.operands[0] if position == -1 else ~op.operands[0], visible)
        if op.name == "tosa.add" and _is_mask(mask):
            values, visible = _parted(rest)
            return values, _both(_above(mask, MASKS_FROM), visible)
    if op.name == "tosa.add":  # such as a bias for each distance, with a mask added to it
        (left, visible), (right, also) = map(_parted, op.operands)
        if visible is not None or also is not None:
            return left + right, also if visible is None else _both(visible, also)
    return x, None


def _both(visible: Tensor, also: Tensor | None) -> Tensor:
    return visible if also is None else visible & also


def _is_mask(x: Tensor) -> bool:
    """Whether each element is zero or hides a score."""
    if x.constant is not None:
        return bool(((x.constant == 0) | (x.constant <= MASKS_FROM)).all())
    op = x.producer
    if op and op.name == "tosa.mul":
        factor = uniform_value(op.operands[1])
        return factor is not None and -math.inf < factor <= MASKS_FROM and _is_flag(op.operands[0])
    if op and op.name in ("tosa.add", "tosa.select"):
        return all(map(_is_mask, op.operands[-2:]))
    return op is not None and op.name in (*_MOVES, "tosa.reduce_max") and _is_mask(op.operands[0])


def _is_flag(x: Tensor) -> bool:
    """An input or a whole number, or one minus that. Times a factor as low as a mask's, it can have no other use."""
    op = x.producer
    if op and op.name == "tosa.sub":
        return uniform_value(op.operands[0]) == 1 and _is_flag(op.operands[1])
    if op and op.name == "tosa.cast":
        return op.operands[0].dtype.kind != "f"
    return op is None or (op.name in _MOVES and _is_flag(op.operands[0]))


def _above(mask: Tensor, level: float) -> Tensor:
    if mask.constant is not None:
        return tosa.const(mask.constant > level)
    op = mask.producer
    assert op
    first, *others = op.operands
    if op.name == "tosa.mul":
        return _is_set(first, False) if level > -math.inf else tosa.full(mask.shape, True, np.bool_)
    if op.name == "tosa.select":
        chosen, otherwise = (_above(each, level) for each in others)
        plain = {(True, False): first, (False, True): ~first}.get((uniform_value(chosen), uniform_value(otherwise)))
        return tosa.broadcast_to(tosa.select(first, chosen, otherwise) if plain is None else plain, mask.shape)
    if op.name == "tosa.add":
        return _above(first, level) & _above(others[0], level)
    if op.name == "tosa.reduce_max":
        return tosa.reduce_any(_above(first, level), op.attrs["axis"], keepdims=True)
    return tosa.rebuild(op, [_above(first, level), *others])


def _is_set(flag: Tensor, wanted: bool) -> Tensor:
    op = flag.producer
    if op is None:
        return flag > 1 - _NEARLY_ZERO if wanted else flag < _NEARLY_ZERO
    if op.name == "tosa.sub":
        return tosa.broadcast_to(_is_set(op.operands[1], not wanted), flag.shape)
    source, *others = op.operands
    if op.name != "tosa.cast":
        return tosa.rebuild(op, [_is_set(source, wanted), *others])
    return source > 0 if wanted else source <= 0
