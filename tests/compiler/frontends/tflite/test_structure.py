"""Loops, conditionals, composites, state, signatures and input shapes, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import (
    Case,
    Graph,
    Input,
    Output,
    Suite,
    assert_agree,
    compiled,
    graph_of,
    load,
    rand,
    refusal,
)
from tosakit.compiler.backend import compile_module
from tosakit.compiler.frameworks.litert.reference import LiteRTReference
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.tflite import import_layers
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.executable import Executable

INT, ZERO, ONE = Output("int32"), np.int32(0), np.int32(1)
X = rand((2, 3))


def subgraph(graph, examples, body):
    """The index of a subgraph that returns `body(subgraph, *inputs)`. An example may be an `Output`, for its type."""
    inner = Graph(graph)
    inputs = [inner.tensor(x if isinstance(x, Output) else Input(x)) for x in examples]
    inner.table.inputs = inputs
    return inner.returns(*body(inner, *inputs)).index


def counted_loop(graph, turns, carried, body):
    """`carried` maps tensors to examples of them; `body(subgraph, i, *carried)` gives their next values."""
    examples = [0, 0, *carried.values()]
    cond = subgraph(graph, examples, lambda g, i, n, *_: [g.op("LESS", [i, n], Output("bool"))])
    step = subgraph(graph, examples, lambda g, i, n, *rest: [g.op("ADD", [i, ONE], INT), n, *body(g, i, *rest)])
    outputs = [INT, INT, *(x if isinstance(x, Output) else Output(x.dtype) for x in carried.values())]
    return graph.op("WHILE", [ZERO, turns, *carried], outputs, schema.WhileOptionsT(cond, step))[2:]


def loop_of(turns):
    def case(graph):
        carried = {graph.tensor(Input(X)): X, graph.tensor(X[::-1]): X}
        return counted_loop(graph, turns, carried, lambda g, i, x, weight: [g.op("MUL", [x, weight]), weight])

    return case


def nested_loops(graph):
    def outer(g, i, x):
        return counted_loop(g, i, {x: X}, lambda inner, j, y: [inner.op("ADD", [y, y])])

    return counted_loop(graph, Input(3), {graph.tensor(Input(X)): X}, outer)


def until_a_flag_is_set(graph):
    """Nothing but the condition reads the flag."""
    examples, flag = [X, True], Output("bool")

    def body(g, x, _):
        return [g.op("ADD", [x, x]), g.op("LESS", [g.op("REDUCE_MAX", [x, [0, 1]]), np.float32(9)], flag)]

    options = schema.WhileOptionsT(
        subgraph(graph, examples, lambda g, x, more: [more]), subgraph(graph, examples, body)
    )
    return graph.op("WHILE", [Input(X), Input(True)], [Output(), flag], options)[:1]


def tensor_list(graph):
    """What a Keras RNN's loop does: read step i, and write item i of a list as slices around it."""
    steps = rand((4, 2, 3))

    def body(g, i, items, steps):
        at, after = (g.op("RESHAPE", [n, [1]], INT) for n in (i, g.op("ADD", [i, ONE], INT)))
        head = g.op("SLICE", [items, [0, 0, 0], g.op("CONCATENATION", [at, [-1, -1]], INT)])
        tail = g.op("SLICE", [items, g.op("CONCATENATION", [after, [0, 0]], INT), [-1, -1, -1]])
        item = g.op("EXPAND_DIMS", [g.op("TANH", [g.op("GATHER", [steps, i])]), ZERO])
        return [g.op("CONCATENATION", [head, item, tail]), steps]

    carried = {graph.tensor(np.ones_like(steps)): steps, graph.tensor(Input(steps)): steps}
    return counted_loop(graph, Input(3), carried, body)[:1]


def growing(turns):
    def case(graph):
        return counted_loop(graph, turns, {graph.tensor(Input(X)): X}, lambda g, i, x: [g.op("CONCATENATION", [x, X])])

    return case


def branch(graph, op):
    return subgraph(graph, [X, X], lambda g, a, b: [g.op(op, [a, b])])


def conditional(condition):
    def case(graph):
        options = schema.IfOptionsT(branch(graph, "ADD"), branch(graph, "MUL"))
        return graph.op("IF", [condition, Input(X), X[::-1]], [Output()], options)

    return case


def switch(choice, op):
    def case(graph):
        options = schema.StablehloCaseOptionsT([branch(graph, op) for op in ("ADD", "SUB", "MUL")])
        return graph.op("STABLEHLO_CASE", [Input(choice), Input(X), X[::-1]], [Output()], options)

    case.expected = [op(X, X[::-1])]
    return case


def composite(graph):
    options = schema.StableHLOCompositeOptionsT("some.fused_op", branch(graph, "SUB"), [0], version=1)
    return graph.op("STABLEHLO_COMPOSITE", [Input(X), X[::-1]], [Output(shape=X.shape)], options)


def handle(graph, name):
    return graph.op("VAR_HANDLE", [], Output("resource"), schema.VarHandleOptionsT("", name))


def initialize(graph, name, index=None):
    index = index or subgraph(graph, [], lambda g: g.op("ASSIGN_VARIABLE", [handle(g, name), X], []))
    graph.op("CALL_ONCE", [], [], schema.CallOnceOptionsT(index))
    return index


def accumulate(graph, variable, x):
    total = graph.op("ADD", [graph.op("READ_VARIABLE", [variable], Output(shape=X.shape)), x])
    graph.op("ASSIGN_VARIABLE", [variable, total], [])
    return total


def running_sum(graph):
    initialize(graph, "sum")
    return [accumulate(graph, handle(graph, "sum"), Input(X))]


def variable_in_a_loop(graph):
    initialize(graph, "in loop")
    carried = {graph.tensor(Input(X)): X, handle(graph, "in loop"): Output("resource")}
    return counted_loop(graph, Input(3), carried, lambda g, i, x, variable: [accumulate(g, variable, x), variable])[:1]


def variable_in_nested_conditionals(graph):
    initialize(graph, "in branch")

    def either(g, condition, then, x):
        branches = [subgraph(g, [True, X], body) for body in (then, lambda inner, _, y: [inner.op("NEG", [y])])]
        condition = g.tensor(condition)
        return g.op("IF", [condition, condition, x], [Output()], schema.IfOptionsT(*branches))

    def add(g, _, x):
        return [accumulate(g, handle(g, "in branch"), x)]

    return either(graph, Input(True), lambda g, condition, x: either(g, condition, add, x), Input(X))


def variable_written_then_read_in(kind):
    def read(g, x):
        return [g.op("MUL", [x, g.op("READ_VARIABLE", [handle(g, kind)], Output(shape=X.shape))])]

    def case(graph):
        initialize(graph, kind)
        x = graph.tensor(Input(X))
        accumulate(graph, handle(graph, kind), x)
        if kind == "a loop":
            return counted_loop(graph, Input(2), {x: X}, lambda g, i, y: read(g, y))
        branches = [subgraph(graph, [X], body) for body in (read, lambda g, y: [g.op("NEG", [y])])]
        return graph.op("IF", [Input(True), x], [Output()], schema.IfOptionsT(*branches))

    return case


def stablehlo_while(graph):
    examples = [0, X]
    cond = subgraph(graph, examples, lambda g, i, x: [g.op("LESS", [i, np.int32(3)], Output("bool"))])
    body = subgraph(graph, examples, lambda g, i, x: [g.op("ADD", [i, ONE], INT), g.op("ADD", [x, x])])
    return graph.op("STABLEHLO_WHILE", [Input(1), Input(X)], [INT, Output()], schema.StablehloWhileOptionsT(cond, body))


stablehlo_while.expected = [3, 4 * X]


def input_as_output(graph):
    x = graph.tensor(Input(X))
    return [x, x, graph.tensor(X)]


test_structure = Suite(
    {
        "while": loop_of(Input(3)),
        "while-of-no-turns": loop_of(Input(0)),
        "while-until-a-flag-is-set": until_a_flag_is_set,
        "while-nested": nested_loops,
        "while-with-a-tensor-list": tensor_list,
        "while-that-grows": growing(np.int32(3)),
        "if-true": conditional(Input([True])),
        "if-false": conditional(Input(False)),
        "if-constant": conditional(np.bool_(False)),
        "case": switch(1, np.subtract),
        "case-out-of-range": switch(-1, np.multiply),
        "composite": composite,
        "resource-variable": running_sum,
        "resource-variable-in-a-loop": variable_in_a_loop,
        "resource-variable-in-nested-conditionals": variable_in_nested_conditionals,
        "resource-variable-read-in-a-loop": variable_written_then_read_in("a loop"),
        "resource-variable-read-in-a-branch": variable_written_then_read_in("a branch"),
        "stablehlo-while": stablehlo_while,
        "input-and-constant-as-outputs": input_as_output,
    }
).test


def test_a_loop_stays_a_loop():
    module = load(graph_of(tensor_list)[0])
    assert [op.name for op in module.walk()].count("tosa.while_loop") == 1


def test_a_loop_that_grows_for_an_unknown_time_is_refused():
    assert "must keep its shapes" in refusal(growing(Input(3)))


def test_a_loop_that_grows_for_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNROLLED_TURNS", 4)
    load(graph_of(growing(np.int32(4)))[0])
    assert "over the limit of 4 turns" in refusal(growing(np.int32(5)))


def test_a_variable_without_a_value_is_refused():
    assert "read before" in refusal(lambda graph: [accumulate(graph, handle(graph, "v"), Input(X))])


@pytest.fixture
def two_signatures():
    """Both share a variable. The first lists its inputs in another order than its subgraph does."""
    first = Graph()
    a, b = first.tensor(Input(X), "a:0"), first.tensor(Input(X), "b:0")
    initializer = initialize(first, "v")
    total = accumulate(first, handle(first, "v"), first.op("SUB", [a, b]))
    second = Graph(first)
    x = second.tensor(Input(X))
    initialize(second, "v", initializer)
    scaled = second.op("MUL", [x, second.op("READ_VARIABLE", [handle(second, "v")], Output(shape=X.shape))])
    second.returns(scaled).signature("scale it", {"x": x}, {"scaled": scaled})
    first.returns(total).signature("add", {"right": b, "left": a}, {"total": total})
    return first.to_bytes()


def test_each_signature_is_a_function_in_the_subgraphs_order(two_signatures):
    names = [(s.function, s.name, [x.name for x in s.inputs]) for s in load(two_signatures).signatures]
    assert names == [("main", "add", ["left", "right"]), ("scale_it", "scale it", ["x"])]


def test_state_persists_until_reset(two_signatures):
    run, ones = compiled(two_signatures), np.ones_like(X)
    totals = [run(3 * ones, ones)[0] for _ in range(2)]
    run.executable.reset()
    assert_agree(np.stack([*totals, run(ones, ones)[0]]), np.stack([X + 2, X + 4, X]))


def test_a_chosen_signature_runs_as_in_litert(two_signatures):
    (expected,) = LiteRTReference(two_signatures, signature="scale it")(X + 1)
    assert_agree(compiled(two_signatures, signature="scale it")(X + 1)[0], expected)
    assert_agree(expected, (X + 1) * X)


def test_dynamic_batch_is_one_until_a_shape_is_given():
    graph = Graph()
    x = graph.tensor(Input(rand((1, 4, 6))), "x")
    graph.table.tensors[x].shapeSignature = [-1, 4, 6]
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    model = graph.returns(
        graph.op("FULLY_CONNECTED", [x, rand((5, 6)), None], Output(shape=(1, 1)), options)
    ).to_bytes()
    assert load(model).signatures[0].outputs[0].shape == (1, 4, 5)
    shapes, batch = {"x": (3, 4, 6)}, rand((3, 4, 6))
    assert_agree(compiled(model, input_shapes=shapes)(batch)[0], LiteRTReference(model, input_shapes=shapes)(batch)[0])


def test_another_input_size_for_a_model_that_has_its_own_built_in():
    graph, _ = graph_of(Case("RESHAPE", [Input(X), [1, 6]]))
    with pytest.raises(UnsupportedError, match=r"RESHAPE.*convert it again at the new size"):
        load(graph, input_shapes={"t0": (4, 3)})


@pytest.mark.parametrize("declared", [[1, -1, -1, 2], None])
def test_an_open_image_that_fails_as_one_pixel_is_told_about_input_shape(declared):
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
    graph, _ = graph_of(Case("CONV_2D", [Input(rand((1, 1, 1, 2))), rand((4, 3, 3, 2)), rand(4)], options=options))
    graph.table.tensors[0].shapeSignature = declared
    assert "'t0' was taken as [1, 1, 1, 2]; give the real sizes with --input-shape t0=" in refusal(graph)
    assert load(graph, input_shapes={"t0": (1, 5, 5, 2)}).signatures[0].outputs[0].shape == (1, 3, 3, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": "nope"}, "no signature 'nope'; it has 'add', 'scale it'"),
        ({"input_shapes": {"c": (2, 3)}}, "no input 'c'; it has 'left', 'right', 'x'"),
        ({"input_shapes": {"left": (6,)}}, r"has the shape \[2, 3\]"),
        ({"input_shapes": {"a:0": (0, 3)}}, "cannot be"),
        ({"gradients": True}, "PyTorch"),
    ],
)
def test_options_that_do_not_fit_the_model(two_signatures, options, message):
    with pytest.raises(UsageError, match=message):
        load(two_signatures, **options)


def test_every_op_names_its_layer_and_source_op():
    graph = Graph()
    padded = graph.op("PAD", [Input(X), [[1, 1], [0, 0]]], layer="block/pad")
    module = load(graph.returns(graph.op("TRANSPOSE", [padded, [1, 0]], layer="block/flip")))
    origins = {op.name: (op.origin.layer, op.origin.op) for op in module.walk()}
    assert origins["tosa.pad"] == ("block/pad", "PAD")
    assert origins["tosa.transpose"] == ("block/flip", "TRANSPOSE")


def test_taps_return_the_tensors_that_litert_keeps():
    graph, _ = graph_of(nested_loops, Case("PAD", [Input(rand((3,), "uint8"), 0.5, 200), [[1, 1]]]), running_sum)
    module, taps = import_layers(graph.to_bytes(), ImportOptions())
    outputs = Executable(compile_module(module), threads=1)(*graph.feeds)[len(graph.table.outputs) :]
    expected = LiteRTReference(graph.to_bytes()).layers(graph.feeds, [tap.key for tap in taps])
    assert {tap.origin.op for tap in taps} == {"WHILE", "PAD", "READ_VARIABLE", "ADD"}
    assert len(expected) >= 4  # LiteRT drops a loop's unused results
    for tap, got in zip(taps, outputs, strict=True):
        if tap.key in expected:
            assert_agree(got, expected[tap.key])
