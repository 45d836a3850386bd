"""What TOSA 1.0 allows on int8 but not on int16."""

from __future__ import annotations

import functools

import numpy as np

from tosakit.passes import Module, Op, Tensor, decline, module_pass, rewrite, rule, tosa
from tosakit.passes.accelerators.rescales import shifted


@module_pass
def split_int16_state(module: Module) -> None:
    """Keep each int16 variable as two int8 variables, of its high and its low bytes."""
    for name, initial in module.variables.items():
        if initial.dtype != np.int16:
            continue
        stem = name.removeprefix("state_")
        high = module.variable(f"{stem}_high", (initial >> 8).astype(np.int8))
        low = module.variable(f"{stem}_low", ((initial & 255) - 128).astype(np.int8))
        for op in [op for op in module.walk() if op.name.startswith("tosa.variable_") and op.attrs["name"] == name]:
            rewrite(op, functools.partial(_read if op.results else _write, high=high, low=low))


def _read(op: Op, high: tosa.Variable, low: tosa.Variable) -> Tensor:
    whole = shifted(high.read(), 8, np.int32) + shifted(low.read(), 0, np.int32, input_zp=-128)
    return shifted(whole, 0, np.int16)


def _write(op: Op, high: tosa.Variable, low: tosa.Variable) -> list[Tensor]:
    whole = shifted(op.operands[0], 0, np.int32)
    upper = whole >> 8
    high.write(shifted(upper, 0, np.int8))
    low.write(shifted(whole - (upper << 8), 0, np.int8, output_zp=-128))
    return []


@rule("tosa.concat")
def widen_int16_concat(op: Op) -> Tensor:
    """Join int16 tensors as int32, since Arm's validator takes an int16 concat only from TOSA 1.1 on."""
    if op.result.dtype != np.int16:
        return decline("it does not join int16 tensors")
    return shifted(tosa.concat([shifted(x, 0, np.int32) for x in op.operands], op.attrs["axis"]), 0, np.int16)
