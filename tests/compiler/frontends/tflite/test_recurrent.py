"""Recurrent layers against LiteRT, over two calls so that their state counts."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, State, Suite, rand, refusal
from tests.compiler.frontends.tflite.quantizing import DELICATE_SCALES, RELU, RELU6, TANH, asymmetric, tensor

BATCH, FEATURES, CELLS = 2, 5, 6


def matrix(shape, seed, kind="float"):
    if kind == "float":
        return Const(rand(shape, low=-0.6, high=0.6, seed=seed))
    return Const(rand(shape, "int8", -127, 127, seed), 0.004 + seed % 7 * 3e-4)


def vector(seed, kind, dtype, scale, size=CELLS):
    if kind != "integer":
        return Const(rand(size, low=-1, high=1, seed=seed))
    return Const(rand(size, dtype, -9000, 9000, seed), scale)


def state(size, dtype="float32", *quantization):
    return State(np.zeros((BATCH, size), dtype), *quantization)


def direction(kind="float", seed=0, cifg=False, peephole=False, projection=0, diagonal=False):
    """The 17 weights of one LSTM."""

    def per_gate(make):
        return [None if cifg and gate == 0 else make(seed + gate) for gate in range(4)]

    recurrent = (CELLS,) if diagonal else (CELLS, projection or CELLS)
    peepholes = per_gate(lambda n: matrix(CELLS, n, kind) if kind == "hybrid" else vector(n, kind, "int16", 1e-4))
    return [
        *per_gate(lambda n: matrix((CELLS, FEATURES), n, kind)),
        *per_gate(lambda n: matrix(recurrent, n + 4, kind)),
        *(peepholes[:3] if peephole else [None] * 3),
        *per_gate(lambda n: vector(n + 8, kind, "int32", 1e-4)),
        matrix((projection, CELLS), seed, kind) if projection else None,
        vector(seed, kind, "int32", 1e-4, projection) if projection else None,
    ]


def lstm(kind="float", steps=3, time_major=False, norm=False, clips=(0, 0), activation=TANH, **variant):
    """With no `steps`, the op that takes a single one."""
    shape = (BATCH, FEATURES) if not steps else (steps, BATCH, FEATURES) if time_major else (BATCH, steps, FEATURES)
    size = variant.get("projection") or CELLS
    norms = [vector(20 + n, kind, "int16", 1e-4) if norm and (n or not variant.get("cifg")) else None for n in range(4)]
    if kind == "integer":
        x, states = tensor(shape, "int8", 0.02), [state(size, "int8", 0.007, 9), state(CELLS, "int16", 2**-11)]
        sums = [Output("int16", 3e-4 + n * 1e-5) for n in range(4)]
        extras = {"outputs": [Output("int8", 0.007, 9)], "intermediates": [*sums, Output("int8", 0.007, 9)]}
    else:
        x, states = Input(rand(shape)), [state(size), state(CELLS)]
        extras = {}
    inputs = [x, *direction(kind, **variant), *states, *norms]
    if not steps:
        return Case("LSTM", inputs, options=schema.LSTMOptionsT(activation, *clips), **extras)
    options = schema.UnidirectionalSequenceLSTMOptionsT(activation, *clips, time_major, False, "diagonal" in variant)
    return Case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, options=options, **extras)


def auxiliary(shape, aux, count):
    """The second input and its weights: `aux` is None, "weighted" or "backward"."""
    weights = [matrix((CELLS, FEATURES), 40 + n) if aux == "weighted" else None for n in range(count)]
    return [aux and Input(rand(shape, seed=1)), *weights]


def bidirectional_lstm(time_major=True, merge=False, aux=None, projection=0):
    shape = (2, BATCH, FEATURES) if time_major else (BATCH, 2, FEATURES)
    weights = [*direction(peephole=True, projection=projection), *direction(seed=20, projection=projection)]
    inputs = [Input(rand(shape)), *weights, *(state(CELLS) for _ in range(4)), *auxiliary(shape, aux, 8)]
    options = schema.BidirectionalSequenceLSTMOptionsT(TANH, 0.5, 0.4, merge, time_major)
    return Case("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, [Output()] * (2 - merge), options)


def rnn_weights(seed=0, kind="float"):
    return [matrix((CELLS, FEATURES), seed, kind), matrix((CELLS, CELLS), seed, kind), rand(CELLS), state(CELLS)]


def bidirectional_rnn(steps, time_major=True, merge=False, aux=None):
    shape = (steps, BATCH, FEATURES) if time_major else (BATCH, steps, FEATURES)
    inputs = [Input(rand(shape)), *rnn_weights(), *rnn_weights(1), *auxiliary(shape, aux, 2)]
    options = schema.BidirectionalSequenceRNNOptionsT(time_major, TANH, merge)
    return Case("BIDIRECTIONAL_SEQUENCE_RNN", inputs, [Output()] * (2 - merge), options)


def svdf(kind, rank=2, memory=3):
    options, filters = schema.SVDFOptionsT(rank, RELU), rank * CELLS
    weights = matrix((filters, FEATURES), 0, kind)
    if kind != "integer":
        inputs = [Input(rand((BATCH, FEATURES))), weights, matrix((filters, memory), 1, kind), rand(CELLS)]
        return Case("SVDF", [*inputs, state(filters * memory)], options=options)
    by_age, bias = vector(1, kind, "int16", 1e-4, (filters, memory)), vector(2, kind, "int32", 1e-7)
    inputs = [tensor((BATCH, FEATURES), "int8"), weights, by_age, bias, state(filters * memory, "int16", 1e-3)]
    return Case("SVDF", inputs, options=options)


def delicate_svdf(first_product):
    a, b, c = DELICATE_SCALES
    (feature, age), scales = ((101, 1), (a, b, 1.0, c)) if first_product else ((1, 101), (a, 1.0, b, a))
    values = np.int8([[60]]), np.int8([[feature]]), np.int16([[age]]), np.int16([[0]])
    x, weights, by_age, memory = (
        kind(value, scale) for kind, value, scale in zip((Input, Const, Const, State), values, scales, strict=True)
    )
    return Case("SVDF", [x, weights, by_age, [0], memory], [Output("int8", c)], schema.SVDFOptionsT(1, RELU))


def with_weights_as_inputs(case):
    case.inputs = [Input(x.value) if type(x) is Const else x for x in case.inputs]
    return case


CASES = {
    "lstm-loop": lstm(steps=9),
    "lstm-time-major-cifg-peephole": lstm(steps=2, time_major=True, cifg=True, peephole=True, activation=RELU6),
    "lstm-norm-projection-clips": lstm(steps=6, norm=True, peephole=True, projection=4, clips=(0.6, 0.3)),
    "lstm-diagonal": lstm(steps=2, diagonal=True),
    "lstm-one-step": lstm(steps=0, projection=4, clips=(0.4, 0.3)),
    "lstm-hybrid-asymmetric-in-a-loop": asymmetric(lstm("hybrid", steps=6, projection=4)),
    "lstm-hybrid": lstm("hybrid", steps=2, peephole=True),
    "lstm-integer-loop": lstm("integer", steps=20, clips=(0.6, 0)),
    "lstm-integer-cifg-peephole": lstm("integer", steps=9, time_major=True, cifg=True, peephole=True),
    "lstm-integer-norm-projection": lstm("integer", steps=9, norm=True, projection=4, clips=(0, 0.5)),
    "lstm-integer-one-step": lstm("integer", steps=0, projection=4),
    "bidirectional-lstm-aux": bidirectional_lstm(time_major=False, aux="weighted"),
    "bidirectional-lstm-merged": bidirectional_lstm(merge=True, aux="backward", projection=CELLS),
    "rnn": Case("RNN", [Input(rand((BATCH, FEATURES))), *rnn_weights()], options=schema.RNNOptionsT(RELU)),
    "rnn-hybrid": Case(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        [Input(rand((BATCH, 2, FEATURES))), *rnn_weights(kind="hybrid")],
        options=schema.SequenceRNNOptionsT(False, TANH),
    ),
    "rnn-time-major": Case(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        [Input(rand((3, BATCH, FEATURES))), *rnn_weights()],
        options=schema.SequenceRNNOptionsT(True, TANH),
    ),
    "bidirectional-rnn-loop": bidirectional_rnn(7, time_major=False, merge=True),
    "bidirectional-rnn-aux": bidirectional_rnn(2, aux="weighted"),
    "bidirectional-rnn-weights-as-inputs": with_weights_as_inputs(bidirectional_rnn(5, aux="backward")),
    "svdf": svdf("float"),
    "svdf-no-memory": svdf("float", rank=1, memory=1),
    "svdf-hybrid": svdf("hybrid"),
    "svdf-integer": svdf("integer"),
    "svdf-delicate-features": delicate_svdf(True),
    "svdf-delicate-output": delicate_svdf(False),
}

test_op = Suite(CASES).test


def test_what_is_not_implemented_is_refused():
    basic = lstm(steps=0)
    basic.options.kernelType = schema.LSTMKernelType.BASIC
    assert "BASIC kernel" in refusal(basic)
    narrow_gates = lstm("integer", steps=0)
    narrow_gates.intermediates = [Output("int8", 0.1)] * 12
    assert "int16 gates" in refusal(narrow_gates)
