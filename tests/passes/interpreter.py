"""Runs a module in NumPy, in milliseconds, so that the tests of passes can afford hundreds of graphs.

The windows are written here from TOSA's definitions. The other ops are the builder's evaluators,
which tests/compiler/tosa/test_values.py holds to IREE and NumPy.
"""

import itertools

import numpy as np

from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.ops import checks


def interpret(module, *arrays):
    function = module.functions[0]
    values = dict(zip(function.arguments, arrays, strict=True))
    *ops, end = function.ops
    with np.errstate(all="ignore"):
        for op in ops:
            name, y = op.name.removeprefix("tosa."), op.result
            if y.constant is not None:
                values[y] = y.constant
                continue
            operands = [values[x] for x in op.operands]
            if checks.is_check(op):
                assert operands[0], checks.message_of(op)
                value = operands[1]
            elif name in WINDOWS:
                value = WINDOWS[name](*operands, **op.attrs)
            else:
                value = EVALUATORS[name](*operands, dtype=y.dtype, **op.attrs)
            value = np.asarray(value).astype(y.dtype)
            assert value.shape == y.shape or name == "reshape" or name.startswith("reduce_"), op
            values[y] = value.reshape(y.shape)
    return [values[x] for x in end.operands]


def _centred(x, zero_point):
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64) - zero_point.item()


def _taps(x, kernel, *, pad, stride, dilation=None, fill=0, **_):
    """Each position of the window, and what it sees there."""
    x = np.pad(x, [(0, 0), *np.reshape(pad, (-1, 2)), (0, 0)], constant_values=fill)
    axes = list(zip(x.shape[1:-1], kernel, stride, dilation or [1] * len(kernel), strict=True))
    for tap in itertools.product(*map(range, kernel)):
        window = [slice(t * d, n - (k - 1 - t) * d, s) for t, (n, k, s, d) in zip(tap, axes, strict=True)]
        yield tap, x[:, *window]


def _conv(x, weight, bias, x_zp, weight_zp, **attrs):
    weight = _centred(weight, weight_zp)
    return bias + sum(seen @ weight[:, *tap].T for tap, seen in _taps(_centred(x, x_zp), weight.shape[1:-1], **attrs))


def _depthwise(x, weight, bias, x_zp, weight_zp, **attrs):
    weight = _centred(weight, weight_zp)
    y = sum(seen[..., None] * weight[tap] for tap, seen in _taps(_centred(x, x_zp), weight.shape[:2], **attrs))
    return y.reshape(*y.shape[:3], -1) + bias


def _transposed(x, weight, bias, x_zp, weight_zp, *, stride, out_pad, **_):
    x, weight = _centred(x, x_zp), _centred(weight, weight_zp)
    (batch, height, width, _), (channels, kernel_y, kernel_x, _) = x.shape, weight.shape
    top, bottom, left, right = out_pad
    rows, columns = (
        (height - 1) * stride[0] + kernel_y + top + bottom,
        (width - 1) * stride[1] + kernel_x + left + right,
    )
    y = np.zeros((batch, rows, columns, channels), x.dtype)
    for i, j, ky, kx in itertools.product(range(height), range(width), range(kernel_y), range(kernel_x)):
        row, column = i * stride[0] + top + ky, j * stride[1] + left + kx
        if 0 <= row < rows and 0 <= column < columns:
            y[:, row, column] += x[:, i, j] @ weight[:, ky, kx].T
    return y + bias


def _max_pool(x, **attrs):
    return np.max([seen for _, seen in _taps(x.astype(np.float64), fill=-np.inf, **attrs)], axis=0)


def _avg_pool(x, *_, **attrs):
    assert x.dtype.kind == "f"
    total, count = (sum(seen for _, seen in _taps(values, **attrs)) for values in (x, np.ones_like(x)))
    return total / count


WINDOWS = {
    "avg_pool2d": _avg_pool,
    "conv2d": _conv,
    "conv3d": _conv,
    "depthwise_conv2d": _depthwise,
    "max_pool2d": _max_pool,
    "transpose_conv2d": _transposed,
}
