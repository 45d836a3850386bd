"""TFLite's float ops in NumPy, for a run in float64. They share nothing with the frontend, which they judge."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_ACTIVATION = schema.ActivationFunctionType
RANGES = {
    _ACTIVATION.NONE: (-np.inf, np.inf),
    _ACTIVATION.RELU: (0, np.inf),
    _ACTIVATION.RELU_N1_TO_1: (-1, 1),
    _ACTIVATION.RELU6: (0, 6),
}


def _plain(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda options, *inputs: function(*inputs)


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    def reduce(options: Any, x: Array, axes: Array) -> Any:
        return function(x, tuple({axis % x.ndim for axis in axes.flat}), keepdims=bool(options and options.keepDims))

    return reduce


def _dense(options: Any, x: Array, weight_oi: Array, bias: Array | None = None) -> Array:
    y = x.reshape(-1, weight_oi.shape[1]) @ weight_oi.T + (0 if bias is None else bias)
    return y.reshape(*x.shape[:-1], -1) if options and options.keepNumDims else y


def _product(options: Any, a: Array, b: Array) -> Any:
    a = a.swapaxes(-1, -2) if options and options.adjX else a
    return a @ (b.swapaxes(-1, -2) if options and options.adjY else b)


def _taps(options: Any, x_nhwc: Array, kernel: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each position in the window, and what lies there for every output."""
    amounts, cuts = [], []
    for axis, size, taps in zip("HW", x_nhwc.shape[1:3], kernel, strict=True):
        stride, dilation = getattr(options, f"stride{axis}"), getattr(options, f"dilation{axis}Factor", 1)
        span = (taps - 1) * dilation + 1
        count = -(-(size if options.padding == schema.Padding.SAME else size - span + 1) // stride)
        missing = max((count - 1) * stride + span - size, 0)
        amounts.append((missing // 2, missing - missing // 2))
        cuts.append([slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(taps)])
    padded = np.pad(x_nhwc, [(0, 0), *amounts, (0, 0)])
    for row, column in itertools.product(*map(range, kernel)):
        yield (row, column), padded[:, cuts[0][row], cuts[1][column]]


def _convolution(options: Any, x: Array, weight_ohwi: Array, bias: Array | None = None) -> Any:
    groups = x.shape[3] // weight_ohwi.shape[3]

    def product(pixels: Array, weight_oi: Array) -> Array:
        pairs = zip(np.split(pixels, groups, 3), np.split(weight_oi, groups), strict=True)
        return np.concatenate([part @ weight.T for part, weight in pairs], 3)

    terms = (product(pixels, weight_ohwi[:, h, w]) for (h, w), pixels in _taps(options, x, weight_ohwi.shape[1:3]))
    return sum(terms, 0 if bias is None else bias)


def _depthwise(options: Any, x: Array, weight_1hwo: Array, bias: Array | None = None) -> Any:
    taps = _taps(options, x.repeat(weight_1hwo.shape[3] // x.shape[3], 3), weight_1hwo.shape[1:3])
    return sum((pixels * weight_1hwo[0, h, w] for (h, w), pixels in taps), 0 if bias is None else bias)


def _average_pool(options: Any, x: Array) -> Any:
    kernel = options.filterHeight, options.filterWidth
    total, count = (sum(pixels for _, pixels in _taps(options, each, kernel)) for each in (x, np.ones_like(x)))
    return total / count


def _log_softmax(x: Array) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _running_sum(options: Any, x: Array, axis: Array) -> Array:
    order = (lambda y: np.flip(y, axis.item())) if options and options.reverse else np.asarray
    return np.asarray(order(np.cumsum(order(x), axis.item())) - (x if options and options.exclusive else 0))


_WITHOUT_OPTIONS: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "ADD_N": lambda *terms: sum(terms),
    "COS": np.cos,
    "DIV": np.divide,
    "EXP": np.exp,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "LOG_SOFTMAX": _log_softmax,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "POW": np.power,
    "PRELU": lambda x, slope: np.where(x < 0, x * slope, x),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RSQRT": lambda x: x**-0.5,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "SUB": np.subtract,
    "TANH": np.tanh,
}
# Each takes the op's options and its inputs. A fused activation is applied afterwards.
FORMULAS: dict[str, Callable[..., Array]] = {
    **{name: _plain(function) for name, function in _WITHOUT_OPTIONS.items()},
    "AVERAGE_POOL_2D": _average_pool,
    "BATCH_MATMUL": _product,
    "CONV_2D": _convolution,
    "CUMSUM": _running_sum,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _dense,
    "MEAN": _reduction(np.mean),
    "REDUCE_MAX": _reduction(np.max),
    "REDUCE_MIN": _reduction(np.min),
    "REDUCE_PROD": _reduction(np.prod),
    "SOFTMAX": lambda options, x: np.exp(_log_softmax(x * options.beta)),
    "SUM": _reduction(np.sum),
}
