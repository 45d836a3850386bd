"""Recurrent layers. Their state lives in variable tensors, and lasts from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.lstm import FloatLstm, Gate, IntegerLstm, Weights
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Multiplier, centred, multiply
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.quantized import activation_range, affine, quantization_of
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import is_fixed
from tosakit.compiler.frontends.tflite.weights import dense, float_weights
from tosakit.compiler.lowerings.scan import scan
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import UnsupportedError

Step = Callable[..., Sequence[Tensor]]

_IGNORED = ["asymmetric_quantize_inputs"]
_GATES = ("input", "forget", "cell", "output")
_PEEPHOLES = {"input": 8, "forget": 9, "output": 10}  # counted from a direction's first weights, as are:
_RECURRENT, _BIASES, _PROJECTION = 4, 11, 15


def _activation(node: Node) -> Callable[[Tensor], Tensor]:
    if node.options.fused_activation_function == Activation.TANH:
        return tosa.tanh
    low, high = activation_range(node)
    return lambda x: tosa.clamp(x, low, high)


def _run(node: Node, step: Step, sums: Tensor, state_inputs: Sequence[int], *, backward: bool = False) -> Tensor:
    """The outputs of all steps. `sums` is laid out like the op's input: with a time axis, or as a single step."""
    axis = 1 if sums.rank == 3 and not getattr(node.options, "time_major", True) else 0
    by_time = tosa.move_axis(sums, axis, 0) if sums.rank == 3 else tosa.expand_dims(sums, 0)
    states = [node.input(position).reshape(by_time.shape[1], -1) for position in state_inputs]
    # A loop's body may read only constants, and weights that are inputs of the model are not.
    unroll = any(not is_fixed(x) and x.rank < 3 and not x.info.is_variable for x in node.inputs)
    outputs, states = scan(step, by_time[::-1] if backward else by_time, states, unroll=unroll)
    for position, state in zip(state_inputs, states, strict=True):
        node.update(position, state)
    return tosa.move_axis(outputs[::-1] if backward else outputs, 0, axis).reshape(*sums.shape[:-1], -1)


def _lstm_weights(node: Node, first: int, *, norms: int | None = None, aux: int | None = None) -> Weights:
    """`first`, `norms` and `aux` are where one direction's groups of inputs start."""
    gates = {
        name: Gate(
            node.input(first + i, 2),
            node.input(first + _RECURRENT + i, 1, 2),
            node.input(first + _BIASES + i, 1),
            node.optional(first + _PEEPHOLES[name]) if name in _PEEPHOLES else None,
            None if norms is None else node.optional(norms + i),
            None if aux is None else node.optional(aux + i, 2),
        )
        for i, name in enumerate(_GATES)
        if name != "input" or node.optional(first) is not None
    }
    projection, bias = node.optional(first + _PROJECTION, 2), node.optional(first + _PROJECTION + 1)
    return Weights(gates, projection, bias, node.options.cell_clip, node.options.proj_clip)


@lowering("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", ignores=[*_IGNORED, "diagonal_recurrent_tensors"])
def lstm(node: Node) -> Tensor:
    if getattr(node.options, "kernel_type", 0):
        raise UnsupportedError("the BASIC kernel_type is not supported; convert the model again")
    x, weights, states = node.input(0, 2, 3), _lstm_weights(node, 1, norms=20), (18, 19)
    layer = (
        FloatLstm(weights, _activation(node), node.options.asymmetric_quantize_inputs)
        if x.dtype.kind == "f"
        else _integer_lstm(node, weights)
    )
    return _run(node, layer.step, layer.from_inputs(x), states)


def _integer_lstm(node: Node, weights: Weights) -> IntegerLstm:
    if node.input(0).info.type != "int8" or len(node.intermediates) != 5:
        raise UnsupportedError("the only integer form that is supported has int8 inputs and int16 gates")
    if node.options.fused_activation_function != Activation.TANH:
        raise UnsupportedError("an integer LSTM's activation must be TANH")
    gates = {
        name: gate if gate.norm_weights is None else replace(gate, scale=quantization_of(info).scale)
        for name, info in zip(_GATES, node.intermediates, strict=False)
        if (gate := weights.gates.get(name)) is not None
    }
    infos = node.input(0).info, node.intermediates[4], node.input(18).info, node.input(19).info
    return IntegerLstm(replace(weights, gates=gates), *map(affine, infos))


def _bidirectional(
    node: Node, aux_input: int, aux_weights: int, direction: Callable[[Tensor, Tensor | None, bool], Tensor]
) -> list[Tensor]:
    """An auxiliary input that has no weights of its own is what the backward direction reads."""
    x, aux = node.input(0, 3), node.optional(aux_input, 3)
    if aux is not None and node.optional(aux_weights) is None:
        outputs = [direction(x, None, False), direction(aux, None, True)]
    else:
        outputs = [direction(x, aux, False), direction(x, aux, True)]
    return [tosa.concat(outputs, -1)] if node.options.merge_outputs else outputs


@lowering("BIDIRECTIONAL_SEQUENCE_LSTM", ignores=_IGNORED)
def bidirectional_sequence_lstm(node: Node) -> list[Tensor]:
    def direction(x: Tensor, aux: Tensor | None, backward: bool) -> Tensor:
        first, aux_weights, states = (18, 44, (37, 38)) if backward else (1, 40, (35, 36))
        layer = FloatLstm(
            _lstm_weights(node, first, aux=aux_weights), _activation(node), node.options.asymmetric_quantize_inputs
        )
        return _run(node, layer.step, layer.from_inputs(x, aux), states, backward=backward)

    return _bidirectional(node, 39, 41, direction)


def _weighted(node: Node, x: Tensor, position: int) -> Tensor:
    if x.dtype.kind != "f":
        raise UnsupportedError("only float inputs are supported, as in LiteRT")
    return dense(x, [node.input(position, 2)], asymmetric=node.options.asymmetric_quantize_inputs)


def _simple_rnn(node: Node, sums: Tensor, first: int, *, backward: bool = False) -> Tensor:
    """From `first` on, the inputs are the weights, the recurrent weights, the bias and the state."""

    def step(from_inputs: Tensor, state: Tensor) -> list[Tensor]:
        return [_activation(node)(from_inputs + _weighted(node, state, first + 1))]

    return _run(node, step, sums + node.input(first + 2), [first + 3], backward=backward)


@lowering("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", ignores=_IGNORED)
def rnn(node: Node) -> Tensor:
    return _simple_rnn(node, _weighted(node, node.input(0, 2, 3), 1), 1)


@lowering("BIDIRECTIONAL_SEQUENCE_RNN", ignores=_IGNORED)
def bidirectional_sequence_rnn(node: Node) -> list[Tensor]:
    def direction(x: Tensor, aux: Tensor | None, backward: bool) -> Tensor:
        first, aux_weights = (5, 11) if backward else (1, 10)
        sums = _weighted(node, x, first)
        sums = sums if aux is None else sums + _weighted(node, aux, aux_weights)
        return _simple_rnn(node, sums, first, backward=backward)

    return _bidirectional(node, 9, 10, direction)


@lowering("SVDF", ignores=[*_IGNORED, "fused_activation_function"])  # LiteRT's integer kernel applies none
def svdf(node: Node) -> Tensor:
    """Each filter remembers its last few features, and weighs them by age. `rank` filters make one output."""
    x, feature_weights, time_weights, bias = node.input(0, 2), node.input(1, 2), node.input(2, 2), node.optional(3)

    def remembered(features: Tensor, weights: Tensor) -> Tensor:
        memory = node.input(4).reshape(*features.shape, -1)
        memory = tosa.concat([memory[..., 1:], features[..., None]], -1)
        node.update(4, memory)
        products = (tosa.cast(memory, weights.dtype) * weights).reshape(x.shape[0], -1, node.options.rank * age)
        total = tosa.reduce_sum(products, -1)
        return total if bias is None else total + bias

    age = time_weights.shape[1]
    if x.dtype.kind == "f":
        return _activation(node)(remembered(_weighted(node, x, 1), float_weights(time_weights, x)))
    source, memory, target = affine(x.info), affine(node.input(4).info), affine(node.output)
    if memory.dtype != np.int16:
        raise UnsupportedError("an integer SVDF needs an int16 state, as in LiteRT")
    sums = tosa.matmul(x, feature_weights.transpose(1, 0), a_zp=source.zero_point)
    to_memory = Multiplier.of(np.float64(source.scale) * affine(feature_weights.info).scale / memory.scale)
    features = multiply(sums, to_memory, np.int16)
    to_output = Multiplier.of(np.float64(memory.scale) * affine(time_weights.info).scale / target.scale)
    return multiply(remembered(features, centred(time_weights, 0)), to_output, np.int8, output_zp=target.zero_point)
