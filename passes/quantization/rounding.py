"""Choosing the integers and the scales of a matrix of weights, whose rows are output channels."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.tosa.patterns import short_sums
from tosakit.compiler.tosa.patterns.compact import Weights
from tosakit.passes.quantization.grids import INT8, Array

_CHUNK = 60_000  # elements at a time, which stay in the cache. A power of two would collide in it
_INT8_BLOCK = 64
_GAIN_OF_BLOCKS = 2.5  # in the error's power. Normally distributed weights gain less
_INT4_BLOCKS = (32, *range(33, 65), *range(31, 15, -1))
# The steps from zero at which a block's largest weight is tried. It gets the negative side, which has eight.
_PEAK_STEPS = (8.0, 7.0, 7.35, 7.7, 8.3, 8.6, 9.0)
_LOOSER = np.linspace(1, 1.03, 6, dtype=np.float32)[:, None, None]  # one of these scales fits a block by luck
_FEWEST_ROWS, _MANY_ROWS, _MOST_SPREAD = 4, 64, 8
_DAMPING = 0.03


def column_factors(matrix: Array) -> Array | None:
    """What to divide the columns by so that none is far smaller than most, or None if none is.

    In a language model the smallest columns meet the largest activations, so their errors count the most.
    """
    powers, peaks = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1])
    for rows in _chunks(matrix):
        squares = np.square(matrix[rows] / np.maximum(np.abs(matrix[rows]).max(1, keepdims=True), 1e-30))
        squares /= np.maximum(squares.mean(1, keepdims=True), 1e-30)
        powers, peaks = powers + squares.sum(0), np.maximum(peaks, squares.max(0))
    if len(matrix) < _FEWEST_ROWS or not np.median(powers):
        return None
    # A column that is small but for a few weights grows only until those are six times the usual peak.
    factors = np.sqrt(np.maximum(powers / np.median(powers), peaks / np.median(peaks) / 36))
    # Where most are small, the median is one of those, and the large ones are brought near it.
    factors = factors.clip(1e-6, 1) * np.maximum(np.sqrt(powers / np.median(powers)) / _MOST_SPREAD, 1)
    chance = 2 if len(matrix) >= _MANY_ROWS else _MOST_SPREAD  # how far apart a few rows may put them by accident
    return np.asarray(factors, np.float32) if factors.min() < 1 / chance or factors.max() > 2 else None


def to_float16(matrix: Array) -> Weights:
    """Rows get a power of two as a scale if any row or column lies where float16 has lost digits."""
    sizes = np.abs(matrix)
    peaks, column_peaks = sizes.max(1, keepdims=True), sizes.max(0)
    if all(((each == 0) | (each >= 2**-10)).all() for each in (peaks, column_peaks)):
        return Weights(matrix.astype(np.float16), bits=16)
    scales = np.ldexp(np.float32(1), np.maximum(np.frexp(peaks)[1] - 14, -100))
    return Weights((matrix / scales).astype(np.float16), scales, bits=16)


def to_int8(matrix: Array, *, prefers_blocks: bool = False) -> Weights:
    """A scale for each row, or for each block where a few large weights would coarsen whole rows."""
    block = _INT8_BLOCK if matrix.shape[1] % _INT8_BLOCK == 0 else matrix.shape[1]
    blocks = (np.abs(matrix[rows]).reshape(-1, block).max(1) for rows in _chunks(matrix))
    peaks = np.concatenate(list(blocks)).reshape(len(matrix), -1).astype(np.float64)
    row_peaks = peaks.max(1, keepdims=True)
    least_gain = 1 if prefers_blocks else _GAIN_OF_BLOCKS
    if np.square(row_peaks).mean() > least_gain * np.square(peaks).mean() and 0.1 < peaks.max() < 1e5:
        scales = np.nextafter((peaks / 127).astype(np.float16), np.float16(np.inf))
    else:
        scales = np.maximum(row_peaks / 127, 1e-30).astype(np.float32)
    values = np.empty(matrix.shape, INT8)
    for rows in _chunks(matrix):
        steps = matrix[rows].reshape(*scales[rows].shape, -1) / scales[rows, :, None].astype(np.float32)
        values[rows] = np.rint(steps).reshape(-1, matrix.shape[1])
    return Weights(values, scales)


def to_int8_with_short_sums(matrix: Array, block: int) -> Weights:
    """Each block is made small enough for `short_sums`. Its errors are then about those of one scale for each row."""
    row_peaks = np.maximum(matrix.max(1), -matrix.min(1))
    fit_float16 = ((row_peaks == 0) | ((row_peaks > 1e-4) & (row_peaks < 1e5))).all()
    scale_type = np.float16 if fit_float16 else np.float32
    values, scales = np.empty(matrix.shape, INT8), np.empty((len(matrix), matrix.shape[1] // block), scale_type)
    for rows in _chunks(matrix):
        blocks = matrix[rows].reshape(*scales[rows].shape, block)
        peaks = np.maximum(np.abs(blocks).max(2), 1e-28)
        excess = short_sums.excess(blocks / peaks[..., None], rounding=0.5).max(2)
        least = peaks * np.maximum(excess, 1 / 127)
        tried = np.nextafter((_LOOSER * least).astype(scale_type), scale_type(np.inf))
        errors = [_squared_errors(blocks / each[..., None].astype(np.float32)) for each in tried]
        scales[rows] = np.choose(np.argmin(errors * np.square(tried / tried[0].astype(np.float32)), 0), tried)
        values[rows] = np.rint(blocks / scales[rows, :, None].astype(np.float32)).reshape(-1, matrix.shape[1])
    return Weights(values, scales)


def _squared_errors(steps: Array) -> Array:
    steps -= np.rint(steps)
    return np.asarray(np.einsum("...i,...i->...", steps, steps))


def to_balanced_int8(matrix: Array) -> Weights:
    """For a convolution, whose inputs are alike from tap to tap and mostly positive: a row's errors add up to zero."""
    scales = np.maximum(np.abs(matrix).max(1, keepdims=True) / 127, 1e-30).astype(np.float32)
    return Weights(balanced(matrix / scales), scales)


def balanced(steps: Array) -> Array:
    """Rounded to int8, with those nearest to a tie rounded the other way until each row keeps its sum."""
    values = np.rint(steps)
    errors = steps - values
    owed = np.rint(errors.sum(1, keepdims=True))
    errors *= np.sign(owed)
    cut = np.take_along_axis(np.sort(errors, 1), (-np.abs(owed)).astype(int).clip(max=-1), 1)
    ties = errors == cut
    spare = np.abs(owed) - (errors > cut).sum(1, keepdims=True)
    turned = (errors > cut) | (ties & (ties.cumsum(1) <= spare))
    return np.asarray((values + turned * np.sign(owed)).clip(-127, 127), INT8)


def int4_block(depth: int) -> int | None:
    """None for rows so short that the scales would cost what the bits save."""
    return next((size for size in _INT4_BLOCKS if depth % size == 0), depth) if depth >= 32 else None


def to_int4(matrix: Array, block: int, moments: Array | None = None) -> Weights:
    """`moments` is the sum of `x xᵀ` over the layer's inputs. With it, later weights make up for earlier ones."""
    peak = max(matrix.max(), -matrix.min())
    scale_type = np.float16 if 1e-2 < peak < 1e5 else np.float32  # float16 has no digits left beyond these
    values, scales = np.empty(matrix.shape, INT8), np.empty((len(matrix), matrix.shape[1] // block), scale_type)
    if moments is not None and np.trace(moments) > 0:
        _round_with_feedback(matrix, moments, values, scales)
        return Weights(values, scales, bits=4)
    for rows in _chunks(matrix):
        blocks = np.ascontiguousarray(matrix[rows].reshape(-1, block).T)
        best = _best_scales(blocks).astype(scale_type)
        scales[rows] = best.reshape(-1, scales.shape[1])
        values[rows] = _steps(blocks, best).astype(INT8).T.reshape(-1, matrix.shape[1])
    return Weights(values, scales, bits=4)


def _chunks(matrix: Array) -> list[slice]:
    count = max(_CHUNK // matrix.shape[1], 1)
    return [slice(start, start + count) for start in range(0, len(matrix), count)]


def _steps(weights: Array, scales: Array) -> Array:
    steps = weights * np.divide(1, scales, out=np.zeros(scales.shape, np.float32), where=scales != 0, dtype=np.float32)
    return np.clip(np.rint(steps, out=steps), -8, 7, out=steps)


def _best_scales(blocks: Array, importance: Array | None = None) -> Array:
    """For each column: the least-squares scale of whichever rounding leaves the least error."""
    low, high = blocks.min(0), blocks.max(0)
    peak = np.where(-low > high, low, high)
    unit = np.where(np.abs(peak) > 1e-30, peak, 1)
    blocks = blocks / unit  # so that no square leaves the range of a float
    importance = np.abs(blocks) + 0.25 if importance is None else importance
    best, most = np.zeros_like(peak), np.zeros_like(peak)
    for count in _PEAK_STEPS:
        steps = np.rint(blocks * np.float32(-count)).clip(-8, 7)
        weighted = steps * importance
        overlap, energy = np.einsum("ij,ij->j", weighted, blocks), np.einsum("ij,ij->j", weighted, steps)
        scale = overlap / np.maximum(energy, 1e-30)
        best, most = np.where(scale * overlap > most, scale, best), np.maximum(scale * overlap, most)
    return np.asarray(best * unit)


def _round_with_feedback(matrix: Array, moments: Array, values: Array, scales: Array) -> None:
    """GPTQ (Frantar et al., 2022). A convolution has the moments of its channels, and each tap is treated apart."""
    channels, block = len(moments), matrix.shape[1] // scales.shape[1]
    damped = moments.astype(np.float64) * (channels / np.trace(moments)) + _DAMPING * np.eye(channels)
    # With damped = R Rᵀ for an upper R, the errors so far move weight j by their sum over R[:j, j] / R[j, j].
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)
    importance = np.square(np.diag(factor)).astype(np.float32)[:, None]
    weights = np.ascontiguousarray(matrix.reshape(-1, channels).T, np.float32)
    errors, steps = np.empty_like(weights), np.empty(weights.shape, INT8)
    chosen = np.empty((channels // block, weights.shape[1]), scales.dtype)
    for index, start in enumerate(range(0, channels, block)):
        part = slice(start, start + block)
        moved = weights[part] + feedback[part, :start] @ errors[:start]
        chosen[index] = _best_scales(moved, importance[part])
        scale = chosen[index].astype(np.float32)
        for j in range(start, start + block):
            steps[j] = _steps(moved[j - start] + feedback[j, start:j] @ errors[start:j], scale)
            errors[j] = weights[j] - steps[j] * scale
    values[:], scales[:] = steps.T.reshape(values.shape), chosen.T.reshape(scales.shape)
