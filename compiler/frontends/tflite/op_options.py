"""The options of builtin ops."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler.frontends.tflite.model import Operator
from tosakit.runtime.base.errors import UnsupportedError

# The options tables whose names do not follow from their op's.
_OPTIONS_TABLES = {
    "Pool2D": ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    "Reducer": ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"),
    "L2Norm": ("L2_NORMALIZATION",),
    "SequenceRNN": ("UNIDIRECTIONAL_SEQUENCE_RNN",),
    "Conv3D": ("CONV_3D_TRANSPOSE",),
    "Random": ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}


@cache
def default_options(op_name: str) -> Any:
    """The schema's options table for a builtin op, with its defaults; None if it has none."""
    stem = next((table for table, names in _OPTIONS_TABLES.items() if op_name in names), op_name.replace("_", ""))
    wanted = f"{stem}OptionsT".lower()
    return next((table() for name, table in vars(schema).items() if name.lower() == wanted), None)


def absent_options(op_name: str) -> Any:
    """What LiteRT takes for a table that the file leaves out: zeros in its own struct, not the schema's defaults."""
    table = copy.copy(default_options(op_name))
    if table is not None:
        vars(table).update({field: type(value)() for field, value in vars(table).items() if value})
    return table


@cache
def snake_case(name: str) -> str:
    return re.sub(r"(?=[A-Z])", "_", name).lower()


class Options:
    """An op's options by their snake_case names. It notes which are read, so that none is ignored by accident."""

    def __init__(self, operator: Operator) -> None:
        fields = {} if operator.options is None else vars(operator.options)
        self._values = {snake_case(key): _plain(value) for key, value in fields.items()}
        defaults = vars(type(operator.options)()) if fields else {}
        self._unread = {snake_case(key) for key, value in fields.items() if _plain(value) != defaults[key]}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        self._unread.discard(name)
        return self._values[name]

    def refuse_unread(self, harmless: Collection[str]) -> None:
        for name in sorted(self._unread.difference(harmless)):
            if self._values[name] != []:
                raise UnsupportedError(f"the option {name}={self._values[name]!r} is not supported")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
