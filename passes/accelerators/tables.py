"""Functions of one quantized number, as TOSA's `table`."""

from __future__ import annotations

import functools

import numpy as np

from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns.formula import Formula, is_lookup, variables_of
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.passes import Module, Op, Tensor, approximate, decline, module_pass, rewrite, rule, tosa
from tosakit.passes.accelerators.rescales import shifted, with_number
from tosakit.passes.matching import before_reshapes

_NARROW = (np.int8, np.int16)
_SHORT = 4  # ops, which cost no more than an interpolated table does
_EVERY_INT16 = np.arange(-(1 << 15), 1 << 15)
_KNOTS = np.arange(-(1 << 15), (1 << 15) + 1, 128)


@module_pass
def plain_tables(module: Module, *, max_steps: int = 32) -> None:
    """Turn a long formula of one int8 or int16 tensor, such as a sigmoid, into one table.

    The formula is evaluated on every value, so the error is known: none for int8, and at most `max_steps` for int16.
    """
    taken: set[Op] = set()
    with_lookups = {op.origin for op in module.walk() if is_lookup(op)}
    for op in reversed(list(module.walk())):  # a formula's end comes before the shorter ones inside it
        if op in taken or len(op.results) != 1 or op.name == "tosa.reshape" or not variables_of(op):
            continue
        is_gate = op.result.dtype == np.int32 and op.origin in with_lookups  # an LSTM keeps its int16 gates widened
        if not (is_gate or op.result.dtype in _NARROW) or not (formula := _of_one_input(op)):
            continue
        if any(map(is_lookup, formula.ops)) or (not is_gate and len(formula.work) > _SHORT):
            taken.update(formula.ops)
            rewrite(op, functools.partial(_as_table, formula=formula, max_steps=max_steps))


def _of_one_input(last: Op) -> Formula | None:
    """The longest formula that ends there, has no other reader, and has one input of its type, or else of int16."""
    whole, found = Formula.ending_at(last), None
    dtype = last.result.dtype if last.result.dtype in _NARROW else np.int16
    inputs, ops = {last.result}, list[Op]()
    for op in reversed(whole.ops):
        only_widens = op.name == "tosa.cast" and op.operands[0].dtype == dtype  # so others may go on reading it
        if ops and not only_widens and not set(op.result.users) <= set(ops):
            break
        ops.append(op)
        inputs = inputs - {op.result} | set(variables_of(op))
        if [x.dtype for x in inputs] == [dtype]:
            found = Formula(last.result, ops[::-1], list(inputs))
    if found is None or found.channel_shapes or any(op.result.dtype.kind == "f" for op in found.ops):
        return None
    return found


def _as_table(op: Op, formula: Formula, max_steps: int) -> Tensor:
    (x,) = formula.inputs
    limits, wanted = np.iinfo(x.dtype), formula.table()
    if x.dtype == np.int8:
        return tosa.table(x, wanted).reshape(op.result.shape)
    if not limits.min <= wanted.min() <= wanted.max() <= limits.max:
        return decline("its results do not fit an int16")
    fits = [(*_fit(wanted.astype(np.int64), zoom), zoom) for zoom in {0, _spare_bits(wanted)}]
    knots, steps, zoom = min(fits, key=lambda fit: fit[1] * (2 if fit[2] else 1))  # zooming costs an op
    if steps > max_steps or np.abs(np.diff(knots)).max() > limits.max:
        return decline(f"513 knots follow it only within {steps} steps, and max_steps is {max_steps}")
    approximate(op, "an int16 table", steps)
    position = shifted(x, zoom, np.int16) if zoom else x
    y = shifted(tosa.table(position, knots.astype(np.int16)), -7, np.int16)
    return tosa.cast(y, op.result.dtype).reshape(op.result.shape)


def _spare_bits(wanted: Array) -> int:
    """How far the input can be shifted left, with saturation, because the function is flat further out."""
    changing = _EVERY_INT16[np.flatnonzero(np.diff(wanted))]
    return min(max(15 - (int(np.abs(changing).max(initial=0)) + 1).bit_length(), 0), 7)


def _fit(wanted: Array, zoom: int) -> tuple[Array, int]:
    """Knots start on the curve, and move so that each segment errs as much above it as below."""
    positions = np.clip(_EVERY_INT16 << zoom, _EVERY_INT16[0], _EVERY_INT16[-1])
    starts = np.searchsorted(positions, _KNOTS[:-1])
    exact, fits = np.interp(_KNOTS / 2**zoom, _EVERY_INT16, wanted), []
    for _ in range(4):
        knots = np.clip(np.rint(exact), _EVERY_INT16[0], _EVERY_INT16[-1])
        errors = np.floor(np.interp(positions, _KNOTS, knots) + 0.5) - wanted
        fits.append((knots, int(np.abs(errors).max())))
        middles = (np.maximum.reduceat(errors, starts) + np.minimum.reduceat(errors, starts)) / 2
        exact = knots - np.convolve(np.pad(middles, 1, "edge"), [0.5, 0.5], "valid")
    return min(fits, key=lambda fit: fit[1])


@rule("tosa.gather")
def gather_to_tables(op: Op) -> Tensor:
    """Look each byte of up to 256 constant integers up in a table of its own, as for softmax's exponentials.

    gather(entries, i)  ->  table(i, byte 3) * 2**24 + ... + table(i, byte 0)
    """
    if not is_lookup(op) or op.result.dtype.kind != "i" or op.result.dtype.itemsize > 4:
        return decline("it does not read single integers from a constant list")
    entries, rows = op.operands[0].numpy().ravel().astype(np.int32), op.operands[1]
    if entries.size > 256:
        return decline(f"the list has {entries.size} entries, and a table 256")
    # TOSA's rows are in range, so a clamp to the whole table is what the rescale does anyway.
    for name, limit in (("tosa.minimum", 255), ("tosa.maximum", 0)):
        if (bounded := with_number(before_reshapes(rows), name)) and bounded[1] == limit:
            rows = bounded[0] if max(map(abs, value_range(bounded[0]))) < 1 << 29 else rows
    entries, position = np.pad(entries, (0, 256 - entries.size)), shifted(rows, 0, np.int8, output_zp=-128)

    def byte(values: Array) -> Tensor:
        return tosa.table(position, values.astype(np.int8))

    def half(values: Array) -> Tensor:
        high = shifted(byte(values >> 8), 8, np.int32)
        return shifted(high + shifted(byte((values & 255) - 128), 0, np.int32, input_zp=-128), 0, np.int16)

    if op.result.dtype == np.int32:
        high, low = (tosa.cast(half(values), np.int32) for values in (entries >> 16, (entries & 65535) - 32768))
        return ((high << 16) + (low + 32768)).reshape(op.result.shape)
    return (byte if op.result.dtype == np.int8 else half)(entries).reshape(op.result.shape)
