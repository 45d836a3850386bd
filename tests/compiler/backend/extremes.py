"""Extreme values, and an oracle for every elementwise op and reduction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.emit import emit
from tosakit.compiler.tosa.ops import real

WIDE = np.longdouble
INT32 = np.dtype(np.int32)


def edges(dtype):
    """The ends of the type and their neighbours, and numbers at which some function changes its ways."""
    limits = np.iinfo(dtype) if np.dtype(dtype).kind == "i" else np.finfo(dtype)
    if np.dtype(dtype).kind == "i":
        return np.array([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, limits.max - 1, limits.max], dtype)
    tiny, most = limits.smallest_normal, limits.max
    sizes = [0, limits.smallest_subnormal, tiny / 2, tiny, tiny * 3, np.sqrt(tiny) / 7, 1e-3, 0.5, 1 - limits.epsneg, 1]
    sizes += [1.5, 2, 2.5, 3, math.pi, 7, 41, 1 / limits.eps + 1, np.sqrt(most) * 7, most / 3, most, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def scattered(dtype, count, seed):
    """Every exponent is as likely as any other."""
    bits = np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize)
    x = np.frombuffer(bits, dtype)
    return np.where(x == x, x, x.dtype.type(1))


def singles(dtype):
    if np.dtype(dtype).kind == "i":
        return np.concatenate([edges(dtype), scattered(dtype, 100, 0)])
    limits, steps = np.finfo(dtype), np.linspace(-1, 1, 101)
    near = [math.log(limits.smallest_normal) + steps, math.log(limits.max) + steps, steps * 10, 1 + steps / 64]
    near += [np.arange(-50, 50) * math.pi / 2, np.outer([127, -128, 32767, -32768], 1 + steps / 100).ravel()]
    whole = [] if limits.bits == 16 else [2.0**31, -(2.0**31), 2.0**31 - 128, 2.0**63, -(2.0**63), 3e7, 1e8, 1.7e9]
    return np.concatenate([edges(dtype), scattered(dtype, 2000, 0), *near, whole], dtype=dtype, casting="unsafe")


def pairs(dtype):
    grid = np.meshgrid(edges(dtype), edges(dtype))
    moderate = (np.random.default_rng(3).standard_normal((2, 500)) * [[30], [3]]).astype(dtype)
    return [np.concatenate([grid[i].ravel(), scattered(dtype, 1000, 1 + i), moderate[i]]) for i in range(2)]


def rows(dtype, rest=None):
    """Each pair of edges at two places in a row of 37. The other places hold `rest`, or the first of the pair."""
    a, b = (side.ravel() for side in np.meshgrid(edges(dtype), edges(dtype)))
    x = np.repeat(a[:, None] if rest is None else np.full((a.size, 1), rest, dtype), 37, 1)
    places = np.random.default_rng(4).random(x.shape).argsort(1)
    x[np.arange(a.size), places[:, 0]], x[np.arange(a.size), places[:, 1]] = a, b
    return x


@dataclass(frozen=True)
class Case:
    """`units` is the error allowed, in the result's last place. `where` says on which operands TOSA defines the op."""

    build: Any
    oracle: Any
    units: float = 0
    where: Any = None


def ignoring(name, **attrs):
    def build(x, *others):
        shape = x.shape if "axis" not in attrs else x.shape[:1] + (1,) * (name != "argmax") + x.shape[2:]
        return emit(name, [x, *others], shape, INT32 if name == "argmax" else x.dtype, nan_mode="IGNORE", **attrs)

    return build


def to_integer(dtype):
    def oracle(x):
        return np.clip(np.rint(np.nan_to_num(x)), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    return Case(lambda x: tosa.cast(x, dtype), oracle, where=lambda x: x == x)


def erf(x):
    return np.vectorize(math.erf)(x.astype(float))


def floor_remainder(a, b):
    """As torch and LiteRT do, and unlike NumPy, it leaves a zero the sign of `a`."""
    return np.where(np.fmod(a, b) == 0, np.fmod(a, b), np.remainder(a, b))


UNARY = {
    "abs": Case(tosa.abs, np.abs),
    "negate": Case(tosa.negate, np.negative),
    "identity": Case(tosa.identity, np.positive),
    "ceil": Case(tosa.ceil, np.ceil),
    "floor": Case(tosa.floor, np.floor),
    "trunc": Case(tosa.trunc, np.trunc),
    "round": Case(real.round_half_even, np.rint),
    "clamp": Case(lambda x: tosa.clamp(x, -2, 3), lambda x: np.clip(x, -2, 3)),
    "clamp below": Case(lambda x: tosa.clamp(x, 1), lambda x: np.maximum(x, 1)),
    "clamp IGNORE": Case(ignoring("clamp", min_val=-2, max_val=3), lambda x: np.fmin(np.fmax(x, -2), 3)),
    "reciprocal": Case(tosa.reciprocal, np.reciprocal, 1),
    "sqrt": Case(tosa.sqrt, np.sqrt, 1),
    "rsqrt": Case(tosa.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "exp": Case(tosa.exp, np.exp, 6),
    "expm1": Case(real.expm1, np.expm1, 6),
    "log": Case(tosa.log, np.log, 4),
    "log1p": Case(real.log1p, np.log1p, 6),
    "sin": Case(tosa.sin, np.sin, 4),
    "cos": Case(tosa.cos, np.cos, 4),
    "tanh": Case(tosa.tanh, np.tanh, 8),
    "erf": Case(tosa.erf, erf, 8),
    "sigmoid": Case(tosa.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 4),
    "x % 2": Case(lambda x: real.remainder(x, tosa.const(2, x.dtype)), lambda x: np.fmod(x, 2)),
    "x / 7": Case(lambda x: x / 7, lambda x: x / 7, 2),
    # A compiler that took floats for real numbers would simplify these.
    "x * 0": Case(lambda x: x * 0, lambda x: x * 0),
    "sum with 0": Case(lambda x: x + 0, lambda x: x + 0),
    "x - x": Case(lambda x: x - x, lambda x: x - x),
    "x / x": Case(lambda x: x / x, lambda x: x / x),
    "x >= x": Case(lambda x: x >= x, lambda x: x >= x),
    "exp of log": Case(lambda x: tosa.exp(tosa.log(x)) < 0, lambda x: np.zeros(x.shape, bool)),
    "log of exp": Case(lambda x: tosa.log(tosa.exp(tosa.clamp(x, 800, 900))), lambda x: np.where(x == x, np.inf, x)),
    "there and back": Case(lambda x: tosa.cast(tosa.cast(x, "f2"), x.dtype), lambda x: x.astype("f2").astype(WIDE)),
    "cast to bool": Case(lambda x: tosa.cast(x, bool), lambda x: x != 0),
    **{f"cast to {name}": to_integer(name) for name in ("int8", "int16", "int32", "int64")},
    **{f"cast to {name}": Case(lambda x, to=name: tosa.cast(x, to), np.positive) for name in ("f2", "f4", "f8")},
}
COMPARISONS = {name: Case(getattr(tosa, name), getattr(np, name)) for name in ("equal", "greater", "greater_equal")}
ARITHMETIC = {
    "add": Case(tosa.add, np.add, 1),
    "sub": Case(tosa.sub, np.subtract, 1),
    "mul": Case(tosa.mul, np.multiply, 1),
    "maximum": Case(tosa.maximum, np.maximum),
    "minimum": Case(tosa.minimum, np.minimum),
    "select": Case(lambda a, b: tosa.select(a > 1, a, b), lambda a, b: np.where(a > 1, a, b)),
    **COMPARISONS,
}
BINARY = ARITHMETIC | {
    "maximum IGNORE": Case(ignoring("maximum"), np.fmax),
    "minimum IGNORE": Case(ignoring("minimum"), np.fmin),
    "divide": Case(tosa.divide, np.divide, 1),
    "pow": Case(tosa.power, np.power, 2),
    "remainder": Case(real.remainder, np.fmod),
    "floor_remainder": Case(real.floor_remainder, floor_remainder, 1),
    "floor_quotient": Case(real.floor_quotient, np.floor_divide, 1),
    "hypot": Case(real.hypot, np.hypot, 2),
    "atan2": Case(real.atan2, np.arctan2, 6),
}


def first_largest_number(x):
    return np.argmax(x == np.fmax.reduce(x, 1, keepdims=True), 1)


ORDERINGS = {
    "reduce_max": Case(lambda x: tosa.reduce_max(x, 1), lambda x: x.max(1)),
    "reduce_min": Case(lambda x: tosa.reduce_min(x, 1), lambda x: x.min(1)),
    "argmax": Case(lambda x: tosa.argmax(x, 1), lambda x: x.argmax(1)),
}
FLOAT_ORDERINGS = ORDERINGS | {
    "reduce_max IGNORE": Case(ignoring("reduce_max", axis=1), lambda x: np.fmax.reduce(x, 1)),
    "reduce_min IGNORE": Case(ignoring("reduce_min", axis=1), lambda x: np.fmin.reduce(x, 1)),
    "argmax IGNORE": Case(ignoring("argmax", axis=1), first_largest_number),
}
SUM = {"reduce_sum": Case(lambda x: tosa.reduce_sum(x, 1), lambda x: x.sum(1, x.dtype), 1)}
PRODUCT = {"reduce_product": Case(lambda x: tosa.reduce_product(x, 1), lambda x: x.prod(1, x.dtype), 1)}
ON_TRUTHS = {
    "reduce_all": Case(lambda x: tosa.reduce_all(x > 1, 1), lambda x: (x > 1).all(1)),
    "reduce_any": Case(lambda x: tosa.reduce_any(x > 1, 1), lambda x: (x > 1).any(1)),
}


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def shift(build, oracle):
    """Only the low bits of the second operand count, since TOSA defines no longer shift."""
    return Case(lambda a, b: build(a, b & (8 * a.dtype.itemsize - 1)), lambda a, b: oracle(a, b & (8 * a.itemsize - 1)))


def logical(name):
    return Case(lambda a, b: getattr(tosa, name)(a > 1, b > 1), lambda a, b: getattr(np, name)(a > 1, b > 1))


def is_divisible(a, b):
    return (b != 0) & ((b != -1) | (a != np.iinfo(a.dtype).min))


INTEGER_UNARY = {
    "abs": Case(tosa.abs, np.abs, where=lambda x: x != np.iinfo(x.dtype).min),
    "negate": Case(tosa.negate, np.negative, where=lambda x: x != np.iinfo(x.dtype).min),
    "bitwise_not": Case(tosa.bitwise_not, np.invert),
    "clz": Case(tosa.clz, lambda x: np.array([8 * x.itemsize - n.bit_length() for n in unsigned(x).tolist()])),
    "logical_not": Case(lambda x: tosa.logical_not(x > 1), lambda x: x <= 1),
    "clamp": UNARY["clamp"],
    **{
        f"cast to {name}": Case(lambda x, to=name: tosa.cast(x, to), lambda x, to=name: x.astype(to))
        for name in ("bool", "int8", "int16", "int32", "int64", "f2", "f4", "f8")
    },
}
INTEGER_BINARY = ARITHMETIC | {
    **{name: Case(getattr(tosa, name), getattr(np, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: logical(name) for name in ("logical_and", "logical_or", "logical_xor")},
    "intdiv": Case(tosa.intdiv, lambda a, b: (a - np.fmod(a, b)) // b, where=is_divisible),
    "logical_left_shift": shift(tosa.logical_left_shift, np.left_shift),
    "logical_right_shift": shift(tosa.logical_right_shift, lambda a, b: (unsigned(a) >> unsigned(b)).view(a.dtype)),
    "arithmetic_right_shift": shift(tosa.arithmetic_right_shift, np.right_shift),
}


def sweep(dtype):
    """Groups of operands, each with its cases. A reduction is taken along the last axis and along an inner one."""
    is_float = np.dtype(dtype).kind == "f"
    unary, binary, orderings = (
        (UNARY, BINARY, FLOAT_ORDERINGS) if is_float else (INTEGER_UNARY, INTEGER_BINARY, ORDERINGS)
    )
    groups = [([singles(dtype)], unary), (pairs(dtype), binary)]
    for rest, cases in ((None, orderings | ON_TRUTHS), (0, SUM), (1, PRODUCT)):
        x = rows(dtype, rest)
        inner = np.ascontiguousarray(x.reshape(len(edges(dtype)), -1, x.shape[1]).transpose(0, 2, 1))
        groups += [([x], cases), ([inner], {f"{name} inside": case for name, case in cases.items()})]
    return groups
