"""RNN, GRU and LSTM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.activations import ACTIVATIONS
from tosakit.compiler.frontends.onnx.ops.layout import reversed_within
from tosakit.compiler.frontends.onnx.registry import lowers, padded, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange
from tosakit.compiler.lowerings import recurrent
from tosakit.compiler.lowerings.linear import dense
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.patterns import compact

# Where the gates that `lowerings.recurrent` takes lie in ONNX's weights, and the usual activations.
GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_TAKE_ALPHA = ("Affine", "Elu", "HardSigmoid", "LeakyRelu", "ScaledTanh", "ThresholdedRelu")
_TAKE_BETA = ("Affine", "HardSigmoid", "ScaledTanh")

# `x @ weights.T + bias`, also given the direction and whether the weights are the recurrent ones.
Multiply = Callable[[Tensor, Tensor, Tensor | None, int, bool], Tensor]


def by_gate(x: Tensor, order: Sequence[int]) -> Tensor:
    """With the gates, which share the second axis, in another order."""
    if (weights := compact.match(x)) and x.constant is None and weights.scale is None:
        return tosa.cast(by_gate(tosa.const(weights.values), order), x.dtype)
    parts = tosa.split(x, len(order), 1)
    return tosa.concat([parts[place] for place in order], 1)


@dataclass(frozen=True)
class Layer:
    """The op's kind, then its attributes."""

    kind: str
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0
    input_forget: int = 0
    layout: int = 0
    linear_before_reset: int = 0

    def run(
        self, multiply: Multiply, x: Tensor, input_weights: Tensor, hidden_weights: Tensor, *rest: Any
    ) -> list[Tensor]:
        bias, lengths, hidden, cell, peepholes = padded(rest, 5)
        x, gates = tosa.move_axis(x, self.layout, 0), GATES[self.kind]
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[self.direction]
        blank = tosa.full((len(backwards), x.shape[1], hidden_weights.shape[2]), 0, x.dtype)
        starts = [blank if y is None else tosa.move_axis(y, self.layout, 0) for y in (hidden, cell)]
        require(starts[0].shape == starts[1].shape == blank.shape, f"its initial state must be {blank}")
        if lengths is not None and lengths.constant is not None and all(n == x.shape[0] for n in lengths.constant.flat):
            lengths = None
        input_weights, hidden_weights = by_gate(input_weights, gates), by_gate(hidden_weights, gates)
        bias = tosa.full((len(backwards), 2 * hidden_weights.shape[1]), 0, x.dtype) if bias is None else bias
        input_bias, hidden_bias = (by_gate(half, gates) for half in tosa.split(bias, 2, 1))
        extra = None if peepholes is None else by_gate(peepholes, [0, 2, 1])  # what a step needs beside its matrix
        if self.linear_before_reset:
            extra = hidden_bias
        else:  # no gate comes between the two
            input_bias += hidden_bias

        results = []
        for side, is_backward in enumerate(backwards):
            steps = _turned(x, lengths) if is_backward else x
            items = multiply(steps, input_weights[side], input_bias[side], side, False)
            weights = [hidden_weights[side], *([] if extra is None else [extra[side]])]
            states = [start[side] for start in starts[: 1 + (self.kind == "LSTM")]]
            y, final = _recur(partial(self._step, multiply, side), items, states, weights, lengths)
            results.append([_turned(y, lengths) if is_backward else y, *final])
        sequences, *finals = zip(*results, strict=True)
        y = tosa.stack(sequences, 1)
        return [y.transpose(2, 0, 1, 3) if self.layout else y, *(tosa.stack(each, self.layout) for each in finals)]

    def _step(
        self, multiply: Multiply, side: int, item: Tensor, states: Sequence[Tensor], weights: Any
    ) -> list[Tensor]:
        hidden, (matrix, extra), functions = states[0], padded(weights, 2), self._functions(side)
        if self.kind == "RNN":
            return [functions[0](item + multiply(hidden, matrix, None, side, True))]
        if self.kind == "LSTM":
            peepholes = None if extra is None else extra.reshape(3, -1)
            from_hidden = multiply(hidden, matrix, None, side, True)
            return recurrent.lstm(
                item, from_hidden, hidden, states[1], functions, peepholes, coupled=bool(self.input_forget)
            )
        if self.linear_before_reset:
            return recurrent.gru(item, multiply(hidden, matrix, extra, side, True), hidden, functions)
        size = hidden.shape[1]
        reset, keep = tosa.split(functions[0](item[:, : 2 * size] + dense(hidden, matrix[: 2 * size])), 2, 1)
        candidate = functions[1](item[:, 2 * size :] + dense(reset * hidden, matrix[2 * size :]))
        return [(hidden - candidate) * keep + candidate]

    def _functions(self, side: int) -> list[Callable[[Tensor], Tensor]]:
        """Each activation that has parameters takes the next of those that are listed."""
        names, count = {name.lower(): name for name in ACTIVATIONS}, len(_USUAL[self.kind])
        alphas, betas, functions = list(self.activation_alpha), list(self.activation_beta), []
        for place, given in enumerate(self.activations or _USUAL[self.kind] * 2):
            name = names[given.lower()]
            options = {"alpha": alphas.pop(0)} if alphas and name in _TAKE_ALPHA else {}
            options |= {"beta": betas.pop(0)} if betas and name in _TAKE_BETA else {}
            limit = math.inf if self.clip is None or place % count == 2 else self.clip  # the cell is not clipped
            functions.append(partial(_clipped, partial(ACTIVATIONS[name], **options), limit))
        return list(functions[side * count : (side + 1) * count])


def _clipped(function: Callable[[Tensor], Tensor], limit: float, x: Tensor) -> Tensor:
    return function(tosa.clamp(x, -limit, limit))


def _turned(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return tosa.reverse(x, 0)
    return tosa.move_axis(reversed_within(tosa.move_axis(x, 1, 0), lengths), 0, 1)


def _recur(
    step: Callable[..., list[Tensor]],
    items: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Past a sequence's length its state stands still and its outputs are zero. So is the state of an empty one."""
    if lengths is None:
        return recurrent.recur(step, items, states, weights)

    def masked(item: Tensor, current: Sequence[Tensor], inner: Sequence[Tensor]) -> list[Tensor]:
        following = step(item[:, 1:], current, inner)
        return [tosa.select(item[:, :1] > 0, new, old) for new, old in zip(following, current, strict=True)]

    ends = tosa.cast(checks.within(lengths, 0, items.shape[0], "a length"), np.int32)[:, None]
    is_live = arange(items.shape[0])[:, None, None] < ends
    y, final = recurrent.recur(masked, tosa.concat([tosa.cast(is_live, items.dtype), items], 2), states, weights)
    return tosa.select(is_live, y, 0), [tosa.select(ends > 0, state, 0) for state in final]


@lowers(*GATES)
def recurrent_layer(node: Node, *inputs: Tensor, **attributes: Any) -> list[Tensor]:
    return Layer(node.operator.kind, **attributes).run(lambda x, weights, bias, *_: dense(x, weights, bias), *inputs)
