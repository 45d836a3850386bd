"""How long a device would take over some ops, from its description alone. docs/accelerators.md states the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler.cost import arithmetic
from tosakit.compiler.cost.device import Device
from tosakit.compiler.cost.rows import grouped
from tosakit.compiler.cost.schedule import behind_views
from tosakit.compiler.cost.traffic import Precision, traffic_of
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.traits import ACCESSES, ALIASES, ELEMENTWISE, PRODUCTS

_FUSED = ("tosa.rescale", "tosa.clamp")
_FREE = (*ALIASES, *ACCESSES, "tosa.slice", "tosa.cond_if", "tosa.while_loop")  # they only address memory


@dataclass(frozen=True)
class Timing:
    """Seconds for one run of a kernel. Arithmetic and transfers overlap, so the slowest of them counts."""

    arithmetic: float
    weights: float
    activations: float
    overhead: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.weights, self.activations) + self.overhead

    @property
    def bound(self) -> str:
        return max(vars(self), key=vars(self).__getitem__)


def kernels_of(ops: Collection[Op]) -> list[list[Op]]:
    """A rescale or a clamp joins the op that it alone reads, or else the elementwise op that alone reads it."""
    leaders: dict[Op, Op] = {}
    for op in ops:
        leaders[op] = op
        source = behind_views(op.operands[0]) if op.name in _FUSED else None
        if source is not None and len(source.users) == 1 and (before := source.producer) and before.name not in _FREE:
            leaders[op] = leaders.get(before, op) if before.origin == op.origin else op
    for op in ops:
        if op.name == "tosa.rescale" and leaders[op] == op and len(users := op.result.users) == 1:
            leaders[op] = leaders.get(users[0], op) if users[0].name in ELEMENTWISE else op
    return grouped((op for op in ops if op.name not in _FREE), leaders.__getitem__)


def timing_of(kernel: Sequence[Op], device: Device) -> Timing:
    speed, traffic = device.speed, traffic_of(kernel, Precision())
    weights = float(traffic.weights_read)
    if speed.get("compresses_weights"):
        weights -= sum(_saved_bytes(op) for op in kernel if op.name in PRODUCTS)
    moved = float(traffic.activations_read + traffic.written)
    spilled = max(moved - (device.on_chip_bytes or math.inf), 0)
    fetches = any(op.name in (*PRODUCTS, "tosa.table") for op in kernel)
    on_chip, off_chip = speed["on_chip_bytes_per_second"], speed["off_chip_bytes_per_second"]
    return Timing(
        max(_arithmetic_seconds(op, speed) for op in kernel),
        weights / off_chip,
        (moved - spilled) / on_chip + spilled / off_chip,
        speed.get("seconds_per_op", 0.0) + fetches * speed.get("seconds_per_fetch", 0.0),
    )


def _saved_bytes(product: Op) -> float:
    """What a coder that reaches the entropy of 8-bit weights leaves out."""
    weights = product.operands[1].constant
    if weights is None or weights.dtype != np.int8:
        return 0
    counts = np.bincount(weights.view(np.uint8).ravel())
    counts = counts[counts > 0]
    return float(weights.size + (counts * np.log2(counts / weights.size)).sum() / 8)


def _arithmetic_seconds(op: Op, speed: Mapping[str, Any]) -> float:
    def padding(channels: int, side: str) -> float:
        block = speed.get(f"{side}_channel_block", 1)
        return float(math.ceil(channels / block) * block / channels)

    dense = speed["multiply_adds_per_second"]
    by_channel = speed.get("depthwise_multiply_adds_per_second", dense)
    x, y = op.operands[op.name == "tosa.gather"], op.results[0]  # a gather passes over its indices, not its values
    if op.name not in PRODUCTS and "kernel" not in op.attrs:
        return 0 if op.name in _FUSED else float(max(x.size, y.size) / speed.get("elements_per_second", by_channel))
    passes = x.dtype.itemsize if x.dtype.kind == "i" else 1  # an integer device takes int16 a byte at a time
    work = passes * padding(y.shape[-1], "output")
    if op.name not in PRODUCTS:
        return float(work * y.size * math.prod(op.attrs["kernel"]) / by_channel)
    if op.name == "tosa.depthwise_conv2d":
        return float(work * arithmetic.multiply_adds(op) / by_channel)
    return float(work * arithmetic.multiply_adds(op) * padding(x.shape[-1], "input") / dense)
