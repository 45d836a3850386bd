"""Conditionals, loops, functions and sequences."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import Graph, assert_agrees, body, floats, onnx

F, TURN = np.float32, (np.int64, bool)


def loops_in(model):
    return [op for op in tosakit.load(model).walk() if op.name == "tosa.while_loop"]


def test_a_branch_that_does_not_fit_fails_only_the_calls_that_take_it():
    g = Graph()
    x, first, second = g.input(floats(2, 3)), g.input(True), g.input(True)
    weights = g.Identity(floats(3, 3))
    inner = {"then_branch": body(lambda b: [b.MatMul(x, weights)]), "else_branch": body(lambda b: [b.Neg(x)])}
    shape = g.Add(g.Shape(x), 1)
    y = g.If(
        first, then_branch=body(lambda b: [b.If(second, **inner)]), else_branch=body(lambda b: [b.Reshape(x, shape)])
    )
    executable = assert_agrees(g.model(y), g.arrays, [floats(2, 3), True, False])
    with pytest.raises(tosakit.Error, match=r"takes a branch that its shapes do not fit: Reshape"):
        executable(floats(2, 3), False, True)


def test_branches_may_give_two_sizes_but_not_two_ranks():
    g = Graph()
    x, flag = g.input(floats(2, 3)), g.input(True)
    turned = g.If(flag, then_branch=body(lambda b: [x]), else_branch=body(lambda b: [b.Transpose(x)]))
    found = g.NonZero(g.Greater(x, 0.0))
    is_empty = g.Equal(g.Size(found), 0)  # as in torchvision's batched_nms
    some = body(lambda b: [b.Unique(b.Gather(found, 1))])
    columns = g.If(is_empty, then_branch=body(lambda b: [np.zeros(0, np.int64)]), else_branch=some)
    calls = [np.abs(floats(2, 3)) * F([1, -1, 1]), True], [-np.abs(floats(2, 3)), False]
    assert_agrees(g.model(g.Softmax(turned), g.Neg(columns)), *calls)
    y = g.If(flag, then_branch=body(lambda b: [x]), else_branch=body(lambda b: [b.Reshape(x, [6])]))
    with pytest.raises(tosakit.Error, match=r"give \[2, 3\] and \[6\]"):
        tosakit.load(g.model(y))


def test_a_missing_op_matters_only_in_a_branch_that_can_be_taken():
    g = Graph()
    x = g.input(floats(2, 2))
    branches = {"then_branch": body(lambda b: [x]), "else_branch": body(lambda b: [b.ms_Inverse(x)])}
    assert tosakit.load(g.model(g.If(g.Equal(g.Size(x), 4), **branches))).signatures[0].outputs[0].shape == (2, 2)
    with pytest.raises(tosakit.Error, match=r"1 unsupported op:\n  com.microsoft::Inverse"):
        tosakit.load(g.model(g.If(g.input(True), **branches)))


def test_loops():
    g = Graph()
    x, limit, count = g.input(floats(8, 3)), g.input(F(20)), g.input(5)

    def indexed(b, turn, holds, total, weights):
        at = b.Unsqueeze(turn, [0])
        total = b.Tanh(b.Add(b.MatMul(total, weights), b.Slice(b.Exp(x), at, b.Add(at, 1))))
        return [holds, total, weights, total]

    def doubling(b, turn, holds, value):
        value = b.Add(value, value)
        return [b.Less(value, limit), value, value]

    outputs = [
        g.Loop(8, None, floats(1, 3), floats(3, 3), body=body(indexed, *TURN, F, F), outputs=3),
        g.Loop(50, g.Less(1.0, limit), 1.0, body=body(doubling, *TURN, F), outputs=2),
        g.Loop(count, True, x, body=body(lambda b, turn, holds, y: [holds, b.Sin(y)], *TURN, F)),
        g.Loop(6, True, x, body=body(lambda b, turn, holds, y: [holds, b.Concat(y, x, axis=0)], *TURN, F)),
        g.Loop(9, True, 0.0, body=body(lambda b, turn, holds, y: [holds, b.Add(y, x)], *TURN, F)),
    ]
    model = g.model(*outputs)
    assert_agrees(model, g.arrays, [floats(8, 3), F(1000), 0])
    loops = loops_in(model)
    assert len(loops) == 4  # all but the one that grows
    assert "tosa.exp" not in [op.name for op in loops[0].regions[1].walk()]  # which is the same on every turn


def test_a_loop_without_a_count_asks_for_a_bound():
    g = Graph()
    step = body(lambda b, turn, holds, value: [b.Greater(value, 2.0), b.Div(value, 2.0), turn], *TURN, F)
    _, turns = g.Loop(None, True, g.input(F(40)), body=step, outputs=2)
    with pytest.raises(tosakit.Error, match=f"--input-shape {turns}=1000"):
        tosakit.load(g.model(turns))
    executable = assert_agrees(g.model(turns), g.arrays, [F(1)], input_shapes={turns: [8]})
    with pytest.raises(tosakit.Error, match="outside 0 to 8"):
        executable(F(1e6))


def test_scans_and_sequences():
    g = Graph()
    x = g.input(floats(2, 7))
    summing = body(lambda b, total, item: [b.Add(total, item), b.Mul(total, item)], F, F)
    axes = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    parts = g.SequenceErase(g.SequenceInsert(g.SplitToSequence(x, 3, axis=1), x, 1), 0)
    mapped = body(lambda b, part: [b.Relu(part)], F)
    mapped.output[0].type.CopyFrom(mapped.input[0].type)
    parts = g.SequenceMap(parts, body=mapped)
    outputs = [
        g.Scan(floats(2), x, body=summing, num_scan_inputs=1, outputs=2, **axes),
        g.ConcatFromSequence(parts, axis=1),
    ]
    columns = g.SplitToSequence(x, axis=1, keepdims=0)
    assert_agrees(g.model(*outputs, g.SequenceLength(parts), g.SequenceAt(columns, g.input(-2))), g.arrays)


FUNCTIONS = """
<domain: "mine", opset_import: ["": 21, "mine": 1]>
Inner <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
<domain: "mine", opset_import: ["": 21, "mine": 1]>
Outer <by> (x) => (y) { a = mine.Inner <slope: float = @by> (x)  y = mine.Inner (a) }
<domain: "mine", opset_import: ["mine": 1]>
Endless (x) => (y) { y = mine.Endless (x) }
"""


def test_functions_take_attributes_and_cannot_recurse():
    functions = [onnx.parser.parse_function("<domain" + text) for text in FUNCTIONS.split("<domain")[1:]]
    g = Graph()
    x = g.input(floats(6))
    assert_agrees(g.model(g.Outer(x, domain="mine", by=0.1), functions=functions[:2]), g.arrays)
    with pytest.raises(tosakit.Error, match="nest deeper than the limit of 32"):
        tosakit.load(g.model(g.Endless(x, domain="mine"), functions=functions))
