"""Why a device cannot run an op."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tosakit.compiler.cost.device import CHOICES, Device
from tosakit.compiler.formats import conformance
from tosakit.compiler.formats.conformance import Violation
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import shapes
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import ALIASES, CONSTANTS, CONVOLUTIONS, PRODUCTS, TERMINATORS
from tosakit.compiler.tosa.core.types import is_int48
from tosakit.compiler.tosa.ops.checks import is_check


def violations(module: Module, device: Device) -> list[Violation]:
    """The ops outside the device, counted by source op and reason. A call's checks are never the device's."""
    checking = only_for_checks(module.walk())
    ops = (op for op in module.walk() if op not in checking)
    found = Counter((op.origin, op.name, reason) for op in ops if (reason := objection(op, device)))
    return [Violation(*key, count) for key, count in found.items()]


def only_for_checks(ops: Iterable[Op]) -> set[Op]:
    """The checks among `ops`, which are in order, and the ops that compute nothing but their conditions."""
    found: set[Op] = set()
    for op in reversed(list(ops)):
        users = [user for y in op.results for user in y.users]
        if (users or is_check(op)) and found.issuperset(users) and not op.regions:
            found.add(op)
    return found


def objection(op: Op, device: Device) -> str | None:
    """The first reason. The ops inside a loop have their own."""
    return None if op.name in (*CONSTANTS, *TERMINATORS) else next(_objections(op, device), None)


def _objections(op: Op, device: Device) -> Iterator[str]:
    name = op.name.removeprefix("tosa.")
    data = [x for x in op.operands if x.constant is None] + op.results
    for x in data:
        # A float that the device lacks is the root cause. A bool only follows from the op that made it.
        if _type_of(x) not in device.types and (x.dtype.kind != "b" or name in device.ops or op.name in ALIASES):
            yield f"the device has no {_type_of(x)}"
    if name not in device.ops and op.name not in ALIASES:
        yield f"the device has no {name}"
    if name != "custom":
        yield from (f"it is outside TOSA 1.0: {fault}" for fault in conformance.faults(op))
    limits = device.limits_of(name)
    first = [*op.operands[name == "select" :], *op.results][0]
    if _type_of(first) not in (types := limits.get("types", device.types)):
        yield f"the device takes it on {', '.join(types)}, not on {_type_of(first)}"
    for quantity, value in (_measures(op, first, data) | _weight_measures(op, limits)).items():
        if value > limits.get(key := f"max_{quantity}", value):
            yield f"its {quantity.replace('_', ' ')} is {value}, and {key} is {limits[key]}"
    if limits.get("constant_weights") and op.name in PRODUCTS and any(x.constant is None for x in op.operands[1:]):
        yield "its weights are computed, and the device needs constants"
    for key in (key for key in CHOICES if key in limits):
        spellings, allowed = _spellings(op, key, first.rank), [np.ravel(choice).tolist() for choice in limits[key]]
        if spellings and not any(np.ravel(value).tolist() in allowed for value in spellings):
            yield f"its {key} is {spellings[0]}, and the device takes {' or '.join(map(str, limits[key]))}"


def _spellings(op: Op, key: str, rank: int) -> list[Any]:
    if op.name == "tosa.resize" and key in ("scale", "offset"):
        return [op.operands[1 if key == "scale" else 2].numpy().tolist()]
    if key not in op.attrs:
        return []
    value = op.attrs[key]
    return [value, value - rank] if key == "axis" else [list(value) if isinstance(value, tuple) else value]


def _type_of(x: Tensor) -> str:
    return "int48" if is_int48(x.dtype) else x.dtype.name


def _measures(op: Op, first: Tensor, data: list[Tensor]) -> dict[str, int]:
    attrs = {} if op.regions else op.attrs
    kernel = attrs.get("kernel", ())
    if op.name in CONVOLUTIONS:
        kernel = shapes.kernel_of(op.operands[1], op.name == "tosa.depthwise_conv2d")
    # A window that fits only once along an axis never takes its stride there.
    taken = zip(attrs.get("stride", ()), op.results[0].shape[1:] if op.results else (), strict=False)
    stride, is_padded = max((step for step, size in taken if size > 1), default=0), any(attrs.get("pad", ()))
    dilation = max(attrs.get("dilation", ()), default=0)
    return {
        "rank": max((x.rank for x in data), default=0),
        "kernel": max(kernel, default=0),
        "padded_kernel": max(kernel, default=0) * is_padded,
        "stride": stride,
        "padded_stride": stride * is_padded,
        "dilation": dilation,
        "dilated_stride": stride * (dilation > 1),
        "kernel_height": kernel[-2] if kernel else 0,
        "kernel_area": math.prod(kernel[-2:]) if kernel else 0,
        "size": max((size for x in data for size in x.shape), default=0),
        "batch": math.prod(first.shape[:-3]),
        "pixel_count": math.prod(first.shape[:-1]),
        "channels": 0 if op.name in ALIASES else max(first.shape[-1:], default=0),
    }


def _weight_measures(op: Op, limits: Mapping[str, Any]) -> dict[str, int]:
    """The largest of any output channel. Only those that are limited, since they read all the weights."""
    found = {}
    weights, bias, _, zero_point = (x.constant for x in op.operands[1:]) if op.name in CONVOLUTIONS else [None] * 4
    if "max_weight_sum" in limits and weights is not None and zero_point is not None and weights.dtype.kind == "i":
        taps = (0, 1) if op.name == "tosa.depthwise_conv2d" else tuple(range(1, weights.ndim))
        found["weight_sum"] = int(np.abs(weights.astype(np.int16) - zero_point).sum(taps).max())
    if "max_bias" in limits and bias is not None and bias.dtype.kind == "i":
        found["bias"] = int(np.abs(bias.astype(np.int64)).max())
    return found
