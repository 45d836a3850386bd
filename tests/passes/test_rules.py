"""The API for writing passes, and what happens when one is wrong."""

import inspect
import sys

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import fires, floats, ops_of, optimize
from tosakit.passes import Op, decline, group, module_pass, rewrite, rule, tosa
from tosakit.runtime.base.errors import PassError, UsageError

X = floats(2, 3)


@pytest.fixture
def module():
    def body(x):
        with tosa.Origin("first", "SIGMOID", 0).location():
            y = tosa.sigmoid(x)
        with tosa.Origin("second", "ADD", 1).location():
            return tosa.exp(y + x)

    module = build(body, X)
    text = str(module)
    yield module
    assert str(module) == text, "the module that was passed in must not change"


@rule("tosa.sigmoid")
def by_tanh(op, *, half=0.5):
    return tosa.tanh(op.operands[0] * half) * half + half


@rule("tosa.add")
def to_sub(op):
    return op.operands[0] - -op.operands[1]


@rule("tosa.sub")
def to_add(op):
    match op.operands[1].producer:
        case Op("tosa.negate", [x, *_]):
            return op.operands[0] + x


def test_a_rule_replaces_its_op_and_hands_on_the_origin(module):
    result, (report,) = optimize(module, [by_tanh])
    assert (report.name, report.hits) == ("by-tanh", 1)
    assert report.op_changes == {"tosa.add": 1, "tosa.const": 5, "tosa.mul": 2, "tosa.sigmoid": -1, "tosa.tanh": 1}
    assert {op.origin.layer for op in result.walk() if op.name in ("tosa.tanh", "tosa.mul")} == {"first"}
    fires([by_tanh], tosa.sigmoid, X)


def test_options(module):
    result, (report,) = optimize(module, by_tanh.with_options(half=0.25))
    assert report.name == "by-tanh{half=0.25}"
    assert "2.5" in str(result)
    with pytest.raises(UsageError, match="no option 'third'; its options are half"):
        by_tanh.with_options(third=1)
    with pytest.raises(UsageError, match="needs a value for size"):
        optimize(module, rule("tosa.add")(lambda op, size: None))


def test_a_rule_sees_what_it_built_however_many_times_over():
    @rule("tosa.abs")
    def hoist(op):
        if (before := op.operands[0].producer) and before.name == "tosa.identity":
            return tosa.identity(abs(before.operands[0]))
        return None

    def chain(x):
        for _ in range(100):
            x = tosa.identity(x)
        return abs(x)

    result, (report,) = optimize(build(chain, X), hoist)
    assert (report.hits, next(result.walk()).name) == (100, "tosa.abs")


def test_a_rule_that_declines_leaves_nothing_behind_and_says_where(module):
    @rule("tosa.sigmoid", "tosa.add", "tosa.exp")
    def hesitant(op):
        doubled = op.operands[0] * 2
        if op.name == "tosa.exp":
            return doubled.numpy()
        return decline("not today") if op.name == "tosa.add" else None

    result, (report,) = optimize(module, hesitant)
    assert str(result) == str(module)
    silent, spoken, unknown = report.declines
    assert (spoken.op, spoken.origin.layer, spoken.reason) == ("tosa.add", "second", "not today")
    assert f"returned None at {__file__}:" in silent.reason
    assert "known at compile time" in unknown.reason


def test_rules_reach_into_loops_and_replace_ops_with_several_results():
    @rule("tosa.while_loop")
    def skip(op):
        return op.operands

    looping = build(lambda x: tosa.while_loop(lambda y, _: y < 1, lambda y, z: [tosa.sigmoid(z), y], [x, x]), X[0, 0])
    assert ops_of(optimize(looping, by_tanh)[0])["tanh"] == 1
    assert ops_of(optimize(looping, skip)[0]) == {}


def test_a_constant_made_once_serves_modules_of_different_contexts():
    two = tosa.const([[2.0]])
    twice = rule("tosa.add")(lambda op: op.operands[0] * two)
    for _ in range(2):
        assert fires(twice, lambda x: x + x, X) == {"mul": 1}


def test_a_module_pass_mixes_with_rules_and_mlirs_passes(module):
    @module_pass
    def last_only(module, *, name="tosa.exp"):
        rewrite([op for op in module.walk() if op.name == name][-1], to_sub)

    result, reports = optimize(module, [by_tanh, "cse", last_only.with_options(name="tosa.add")])
    assert [report.hits for report in reports] == [1, None, 1]
    assert reports[1].op_changes == {"tosa.const": -3}
    assert (ops_of(result)["add"], ops_of(result)["sub"]) == (1, 1)


MISTAKES = {
    "ZeroDivisionError: division by zero": lambda op: 1 / 0,
    "SystemExit": lambda op: sys.exit(),
    "KeyError: 'axis'": lambda op: op.attrs["axis"],
    r"cannot reshape f32\[2, 3\]": lambda op: op.operands[0].reshape(5),
    "no truth value": lambda op: op.operands[0] or None,
    "of type str; return a tensor, or None": lambda op: "tosa.sub",
    "of type bool": lambda op: False,
    "of type Op; return its `.result`": lambda op: op.operands[0].producer,
    "2 values for 1 result": lambda op: op.operands,
    r"f32\[6\] in place of f32\[2, 3\]": lambda op: op.operands[0].reshape(6),
    r"f64\[2, 3\] in place of f32": lambda op: np.zeros((2, 3)),
    "own result; return None": lambda op: op.result,
    "own result or a later one; build": lambda op: tosa.abs(op.result),
    "a later one": lambda op: op.result.users[0].result,
    "a dict must hold": lambda op: {},
    "but not tosa.sigmoid": lambda op: {op.operands[0].producer: op.operands[1]},
    "invalid IR.*same element type": lambda op: tosa.rebuild(op, [op.operands[0], tosa.const(X, np.int32)]),
    "is for a @module_pass": lambda op: rewrite(op, to_sub),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_the_rule_the_op_and_the_line(module, message):
    function = MISTAKES[message]
    with pytest.raises(PassError, match=message) as caught:
        tosakit.optimize(module, ["default", rule("tosa.add")(function)])
    assert "the rule <lambda> failed on tosa.add of ADD in layer 'second'" in str(caught.value)
    assert f"{__file__}:{inspect.getsourcelines(function)[1]}" in str(caught.value)


def test_a_tensor_of_another_module_is_refused(module):
    for other in (build(tosa.exp, X), module):
        (foreign,) = other.functions[0].arguments
        for answer in (lambda op, x=foreign: x, lambda op, x=foreign: x * op.operands[0]):
            with pytest.raises(PassError, match="another module"):
                tosakit.optimize(module, rule("tosa.add")(answer))


def test_a_handle_kept_beyond_its_rule_raises_instead_of_crashing(module):
    kept = []

    @rule("tosa.sigmoid")
    def hoarder(op):
        kept.extend([op, op.result])
        return by_tanh(op)

    tosakit.optimize(module, hoarder)
    assert kept[0].name == "tosa.sigmoid"
    for use in (lambda: kept[0].operands, lambda: kept[1].users, lambda: kept[1].mlir):
        with pytest.raises(tosakit.Error, match="kept after its rule returned"):
            use()


def test_rules_that_undo_each_other(module):
    with pytest.raises(PassError, match=r"(?s)rules to-\w+ and to-\w+ undo each other.*layer 'second'.*test_rules.py"):
        tosakit.optimize(module, group("both", to_sub, to_add))
    with pytest.raises(PassError, match=r"to-sub \(.*test_rules.py:\d+\) and to-add .* undo each other.*'second'"):
        tosakit.optimize(module, [to_sub, to_add])


def test_a_rule_that_never_stops(module):
    @rule("tosa.add")
    def swap(op):
        return op.operands[1] + op.operands[0]

    @rule("tosa.exp")
    def breed(op):
        return tosa.exp(op.operands[0] * 0.5) * tosa.exp(op.operands[0] * 0.5)

    for endless in (swap, breed):
        with pytest.raises(PassError, match=f"the rule {endless.name} matches what it builds"):
            tosakit.optimize(module, endless)


def test_a_rule_that_never_stops_cannot_fill_memory_with_weights():
    @rule("tosa.add")
    def grow(op):
        return op.operands[0] + (op.operands[1] + 1)

    with pytest.raises(PassError, match=r"after \d\d hits"):
        tosakit.optimize(build(lambda x: x + floats(1 << 21), X[0, :1]), grow)


def test_ctrl_c_in_a_rule_is_not_swallowed(module):
    @rule("tosa.add")
    def interrupted(op):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tosakit.optimize(module, interrupted)


@pytest.mark.parametrize(
    ("message", "passes"),
    [
        ("needs the names of the ops", lambda: rule(lambda op: None)),
        ("did you mean 'tosa.add'", lambda: rule("add")(lambda op: None)),
        ("did you mean 'tosa.conv2d'", lambda: rule("tosa.conv_2d")(lambda op: None)),
        ("must take the op first", lambda: rule("tosa.add")(lambda: None)),
        ("can hold only rules", lambda: group("mixed", to_sub, "cse")),
        ("floats is not a pass; put @rule", lambda: [floats]),
        ("failed: AttributeError", lambda: module_pass(lambda module: module.ops)),
        ("returned a value of type int", lambda: module_pass(lambda module: 3)),
    ],
)
def test_mistakes_in_defining_a_pass(module, message, passes):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.optimize(module, passes())
