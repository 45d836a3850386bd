"""Operators of our own, for what must stay in one piece through a trace. Each has torch code for the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten

_CELLS = {getattr(aten, cell).input: cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_DECOMPOSING_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)


@torch.library.custom_op("tosakit::recurrent", mutates_args=())
def recurrent(
    x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], cell: str, biased: bool, directions: int
) -> list[Tensor]:
    """`x` is `[steps, batch, features]`. Returns the output, then the final states."""
    layers, hidden = len(states[0]) // directions, states if cell == "lstm" else states[0]
    results = getattr(torch, cell)(x, hidden, weights, biased, layers, 0.0, False, directions == 2, False)
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


@recurrent.register_fake
def _(x: Tensor, states: Sequence[Tensor], weights: Any, cell: str, biased: bool, directions: int) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], directions * states[0].shape[2]), *(x.new_empty(state.shape) for state in states)]


def is_recurrent(op: Any) -> bool:
    return op in _CELLS


def as_one_op(op: Any, x: Tensor, hidden: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """A recurrent ATen op, which torch would take apart step by step even to learn its shapes."""
    biased, layers, dropout, training, bidirectional, batch_first = options
    if dropout and training and layers > 1:
        raise RuntimeError("a recurrent layer's dropout draws random numbers; call model.eval()")
    states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
    steps = x.transpose(0, 1) if batch_first else x
    y, *final = recurrent(steps, states, list(weights), _CELLS[op], biased, 1 + bidirectional)
    return y.transpose(0, 1) if batch_first else y, *final


@contextmanager
def recurrent_layers_whole() -> Iterator[None]:
    saved = {op: (dict(op.py_kernels), decomposition_table[op]) for op in _CELLS}
    try:
        for op in _CELLS:
            decomposition_table[op] = partial(as_one_op, op)
            op.py_kernels.update(dict.fromkeys(_DECOMPOSING_KEYS, decomposition_table[op]))
            op._dispatch_cache.clear()
        yield
    finally:
        for op, (kernels, decomposition) in saved.items():
            decomposition_table[op] = decomposition
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def past_the_context(context: int) -> str:
    return f"the text would grow beyond the context of {context} tokens; call reset(), or load with a larger context"


@torch.library.custom_op("tosakit::first_rows", mutates_args=())
def first_rows(x: Tensor, axis: int, count: Tensor) -> Tensor:
    """With zeros from `count` on, in the form that lets the back end skip the work for those rows."""
    is_real = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis)) < count
    return torch.where(is_real, x, 0).contiguous()


@torch.library.custom_op("tosakit::with_rows", mutates_args=())
def with_rows(cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """`cache` `[heads, slots, size]` with `rows` at `slots`, which differ and are in range."""
    return cache.index_copy(1, slots.long(), rows).contiguous()


@first_rows.register_fake
@with_rows.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)
