"""Assertions, which the converter drops. Each becomes a lookup that is out of range where it does not hold."""

from __future__ import annotations

import math
import re
from typing import Any

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frameworks.keras.replay import keep
from tosakit.compiler.frontends.keras.assertions import LOOKUP

tf, _ = framework.load()


def as_lookup(op: Any) -> list[Any] | None:
    """What takes the place of the op's results, if it is an assertion."""
    if op.type == "Assert":
        _assert(op.inputs[0])
        return []
    if op.type == "If" and re.search(r"AssertGuard(_\d+)?$", op.name):  # how tf.debugging wraps one
        _assert(op.inputs[0])
        return [op.inputs[0]]
    if op.type in ("CheckNumerics", "CheckNumericsV2"):
        _assert(tf.reduce_all(abs(op.inputs[0]) < math.inf))
        return [op.inputs[0]]
    return None


def _assert(holds: Any) -> None:
    if not tf.get_static_value(holds):
        keep(tf.raw_ops.GatherV2(params=[0], indices=tf.cast(~holds, tf.int32), axis=0, name=LOOKUP))
