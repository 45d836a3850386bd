"""Random numbers. Each op counts its draws in the model's state, so `reset` repeats them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, number, shape_in
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings import random
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import DType


def _bits(node: Node, shape: Sequence[int], seed: float | None) -> tuple[Tensor, Tensor]:
    name = node.scope.prefix + node.operator.outputs[0]
    draws = node.scope.context.counter(name)
    count = draws.read()
    draws.write(count + 1)
    key = (int(np.float32(seed or 0).view(np.uint32)), zlib.crc32(name.encode()) if seed is None else 0)
    room = sizes.bounds(shape)
    numbered = tosa.slice(arange(math.prod(room)).reshape(room), [0] * len(room), shape)
    return random.threefry(key, numbered, count.reshape(()))


def _wanted(like: Value | None, shape: Sequence[int], dtype: int | None) -> tuple[Sequence[int], DType]:
    return like.shape if like else shape_in(shape), like.dtype if like and dtype is None else dtype_of(dtype or 1)


@lowers("RandomNormal", "RandomNormalLike", takes="values", draws=True)
def normal(
    node: Node,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    counts, kind = _wanted(like, shape, dtype)
    return Value.of(random.normal(*_bits(node, counts, seed)) * scale + mean, kind)


@lowers("RandomUniform", "RandomUniformLike", takes="values", draws=True)
def uniform(
    node: Node,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    counts, kind = _wanted(like, shape, dtype)
    return Value.of(random.uniform(_bits(node, counts, seed)[0]) * (high - low) + low, kind)


@lowers("Bernoulli", takes="values", draws=True)
def bernoulli(node: Node, chances: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    counts, kind = _wanted(chances, (), dtype)
    return Value.of(random.uniform(_bits(node, counts, seed)[0]) < tosa.cast(chances.numbers, np.float32), kind)


@lowers("Multinomial", draws=True)
def multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    """The largest logit after Gumbel noise is a sample."""
    batch, classes = logits.shape
    noise = -tosa.log(-tosa.log(random.uniform(_bits(node, shape_in([batch, sample_size, classes]), seed)[0])))
    return Value.of(tosa.argmax(tosa.cast(logits, np.float32)[:, None] + noise, 2), dtype_of(dtype))


@lowers("Dropout", draws=True)
def dropout(
    node: Node, x: Tensor, ratio: Any = None, training: Tensor | None = None, *, seed: int | None = None
) -> list[Tensor]:
    """Before opset 10 the mask has the input's type."""
    if training is None or not number(training, "training mode"):
        return [x, tosa.full(x.shape, 1, bool if node.opset >= 10 else x.dtype)]
    share = tosa.cast(0.5 if ratio is None else ratio, x.dtype)
    kept = tosa.cast(random.uniform(_bits(node, x.shape, seed)[0]), x.dtype) >= share
    return [tosa.select(kept, x / (1 - share), 0), kept]
