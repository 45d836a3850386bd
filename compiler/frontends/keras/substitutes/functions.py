"""Functions of one float32, as precise for tiny and huge arguments as for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()

# erfc(x) = t * exp(P(t) - x * x) for t = 2 / (2 + x), to 1.2e-7 of itself. The fit is that of Numerical Recipes.
_ERFC_TERMS = [0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807]
_ERFC_TERMS += [-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223]
_SMALL = 0.1  # below this, a difference of nearly equal terms is less precise than a short series


def _near_zero(x: Any, terms: list[float], elsewhere: Any, *, odd: bool = True) -> Any:
    """`terms` are those of a series that starts with `x`, highest first."""
    return tf.where(abs(x) < _SMALL, x * tf.math.polyval(terms, x * x if odd else x), elsewhere)


def _tail(x: Any) -> Any:
    t = 2 / (2 + abs(x))
    return t * tf.exp(tf.math.polyval(_ERFC_TERMS, t) - x * x)


def _log1p(x: Any) -> Any:
    return _near_zero(x, [(-1) ** n / (n + 1) for n in reversed(range(7))], tf.math.log(1 + x), odd=False)


def _asinh(x: Any) -> Any:
    size = tf.maximum(abs(x), _SMALL)
    magnitude = tf.math.log(size) + tf.math.log(1 + tf.sqrt(1 + tf.square(1 / size)))
    return _near_zero(x, [3 / 40, -1 / 6, 1.0], tf.sign(x) * magnitude)


def _cosh(x: Any) -> Any:
    """The exponential of `x` itself overflows before half of it does."""
    root = tf.exp(abs(x) / 2) * math.sqrt(0.5)
    return tf.square(root) + tf.exp(-abs(x)) / 2


OPS: dict[str, Callable[[Any], Any]] = {
    "Erf": lambda x: _near_zero(x, [0.1128379167, -0.3761263890, 1.1283791671], tf.sign(x) * (1 - _tail(x))),
    "Erfc": lambda x: tf.where(x < 0, 2 - (tail := _tail(x)), tail),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
    "Sinh": lambda x: tf.tanh(x) * _cosh(x),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda x: 2 * tf.math.log(tf.sqrt((x + 1) / 2) + tf.sqrt((x - 1) / 2)),
    "Atanh": lambda x: _near_zero(x, [1 / 5, 1 / 3, 1.0], tf.math.log((1 + x) / (1 - x)) / 2),
    # The converter writes these as the textbook does, which overflows or cancels.
    "Expm1": lambda x: _near_zero(x, [1 / math.factorial(n) for n in range(5, 0, -1)], tf.exp(x) - 1, odd=False),
    "Log1p": _log1p,
    "Softplus": lambda x: tf.nn.relu(x) + _log1p(tf.exp(-abs(x))),
}
