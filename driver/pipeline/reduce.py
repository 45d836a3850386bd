"""Shrinking a model on which something fails to the few ops that it takes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array, is_int48
from tosakit.inputs.models.examples import Arrays
from tosakit.pipeline.extract import Part, computing_ops, values_of
from tosakit.pipeline.failures import Failure
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error
from tosakit.runtime.samples import random_inputs


@dataclass(frozen=True)
class Reduced:
    module: Module
    inputs: Arrays
    message: str
    ops_before: int
    trials: int


def reduce(failure: Failure) -> Reduced:
    """Take out runs of ops, ever shorter, for as long as the rest fails in the same way.

    What a removed op computed becomes an input, with the values that it had in the whole model.
    """
    whole = failure.module
    ops = computing_ops(whole)
    values = _values(whole, ops, failure.inputs)
    best, count, trials = (whole, failure.inputs, failure.message), len(ops), 0
    tried: set[tuple[Op, ...]] = set()
    with progress.step("Shrinking") as shown:
        length = len(ops)
        while length > 1 or (length == 1 and len(ops) < count and tuple(ops) not in tried):
            tried.add(tuple(ops))
            length = -(-min(length, len(ops)) // 2)
            end = len(ops)
            while end > 0 and len(ops) > 1:  # from the end, since what is left then has inputs that matter
                rest = ops[: max(end - length, 0)] + ops[end:]
                end -= length
                if (part := _part(whole, rest)) is None:
                    continue
                module = part.as_module()
                drawn = zip(part.inputs, random_inputs(module.signatures[0]), strict=True)
                inputs = [values[x].view(fill.dtype) if x in values else fill for x, fill in drawn]
                shown.count = trials = trials + 1
                if message := failure.recurs(module, inputs):
                    ops, best = rest, (module, inputs, message)
    return Reduced(*best, count, trials)


def _part(whole: Module, ops: list[Op]) -> Part | None:
    """None unless it returns something, and nothing that cannot cross a function's border."""
    inside = set(ops)
    outputs = [y for op in ops for y in op.results if not inside.issuperset(y.users)]
    part = Part(whole, ops, outputs)
    return part if outputs and not any(is_int48(x.dtype) for x in (*part.inputs, *outputs)) else None


def _values(whole: Module, ops: list[Op], inputs: Arrays) -> dict[Tensor, Array]:
    """Of every tensor, if either back end can run the model."""
    known = dict(zip(whole.functions[0].arguments, inputs, strict=True))
    tensors = [y for op in ops for y in op.results if not is_int48(y.dtype)]
    with progress.step("Recording every tensor"):
        for backend in ("tuned", "iree"):
            with contextlib.suppress(Error):
                return known | dict(zip(tensors, values_of(whole, tensors, inputs, backend=backend), strict=True))
    return known
