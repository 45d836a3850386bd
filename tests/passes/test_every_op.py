"""What a pass for a real device needs: a rule for every op, tags, scales, retyping, and operands handed on."""

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.passes.harness import declines, fires, floats, ints, ops_of, optimize
from tests.passes.interpreter import interpret
from tosakit.passes import module_pass, retype, rule, tosa

X = floats(1, 6, 6, 3)


def computed(module):
    return [op for op in module.walk() if op.operands and op.results]


def changed(y, **attrs):
    old = y.producer
    result = tosa.rebuild(old, **attrs)
    old.mlir.erase()
    return result


def test_a_rule_for_every_op_sees_all_but_the_constants():
    seen = []
    tosakit.optimize(build(lambda x: tosa.exp(x * 2).reshape(-1), X), rule("*")(lambda op: seen.append(op.name)))
    assert seen == ["tosa.mul", "tosa.exp", "tosa.reshape"]


def test_the_builder_takes_an_ops_own_operands():
    @rule("*", once=True)
    def again(op):
        match op.name, op.operands:
            case "tosa.conv2d", [x, weight, bias, input_zp, weight_zp]:
                return tosa.conv2d(x, weight, bias, input_zp=input_zp, weight_zp=weight_zp)
            case "tosa.rescale", [x, multiplier, shift, input_zp, output_zp]:
                return tosa.rescale(x, multiplier, shift, np.int8, input_zp=input_zp, output_zp=output_zp)
        return getattr(tosa, op.name.removeprefix("tosa."))(*op.operands)

    def body(x):
        y = tosa.conv2d(tosa.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], 3), ints(2, 1, 1, 3), input_zp=3)
        y = tosa.rescale(y, [1 << 30, 1 << 29], [38, 37], np.int8, output_zp=-5)
        return tosa.tile(y[:, 1:].reshape(-1, 2), (1, 2))

    module = build(body, ints(1, 4, 4, 3))
    result, (report,) = optimize(module, again)
    assert report.hits == 6
    for old, new in zip(computed(module), computed(result), strict=True):
        np.testing.assert_equal([x.constant for x in new.operands], [x.constant for x in old.operands])


def test_tags_pass_to_what_is_built_in_an_ops_place_and_are_saved(tmp_path):
    tags = {"part": 'n"pü', "order": -3, "share": 0.1, "hot": True}

    @module_pass
    def mark(module):
        sigmoid, _ = ops = computed(module)
        before = set(ops)
        sigmoid.tag(**tags, gone=1)
        sigmoid.tag(gone=None)
        assert sigmoid in before

    def body(x):
        with tosa.Origin("gate", "LOGISTIC", 0).location():
            return tosa.exp(tosa.sigmoid(x))

    by_tanh = rule("tosa.sigmoid")(lambda op: tosa.tanh(op.operands[0] * 0.5) * 0.5 + 0.5)
    module = tosakit.optimize(build(body, X), [mark, by_tanh])
    for name in ("m.mlir", "m.mlirbc"):
        module.save(tmp_path / name)
        ops = computed(tosakit.load(tmp_path / name))
        assert [op.tags for op in ops] == [tags] * 4 + [{}]
        assert {op.origin.layer for op in ops} == {"gate"}
    with pytest.raises(tosakit.Error, match="the tag size must be text"):
        computed(module)[0].tag(size=[1])


def test_a_scale_is_found_across_layout_ops_and_survives_rewrites():
    def body(x):
        y = tosa.rescale(x.reshape(6, 4), 1 << 30, 32, np.int8, output_zp=-7)
        y = tosa.clamp(y, -7, 100).quantized_as(0.25, -7)
        return ~y.transpose(1, 0)

    module = build(body, ints(2, 3, 4))
    again = rule("tosa.clamp", once=True)(tosa.rebuild)
    for state in (module, tosakit.optimize(module, ["default", again])):
        scales = {op.name: (op.result.scale, op.result.zero_point) for op in computed(state)}
        assert {scales[f"tosa.{name}"] for name in ("rescale", "clamp", "transpose")} == {(0.25, -7)}
        assert scales["tosa.bitwise_not"] == (None, 0)
        assert state.functions[0].arguments[0].scale is None


def test_a_region_changes_type_with_casts_at_its_border_alone():
    def body(x):
        x = tosa.exp(x * 0.1)
        y = tosa.clamp(tosa.conv2d(x, floats(3, 3, 3, 3), floats(3), pad=1), 0, 1e6)
        return tosa.sigmoid(tosa.select(y > x, y, x) * 1e-6 * 1e6)

    @module_pass
    def halve(module):
        retype(computed(module)[2:-1], np.float16)

    module = build(body, X)
    halved = tosakit.optimize(module, halve)
    kinds = [f"{op.name[5:]}:{op.result.dtype.itemsize}" for op in computed(halved)]
    assert " ".join(kinds) == "mul:4 exp:4 cast:2 conv2d:2 clamp:2 greater:1 select:2 mul:2 cast:4 mul:4 sigmoid:4"
    assert computed(halved)[3].attrs["acc_type"] == np.float32


def test_a_retyped_network_gives_nearly_the_same_numbers():
    module = build(lambda x: tosa.conv2d(tosa.clamp(x, 0), floats(4, 3, 3, 3), stride=3) * 0.1, X)
    halved = tosakit.optimize(module, module_pass(lambda module: retype(module.walk(), np.float16)))
    assert ops_of(halved)["cast"] == 2
    error = abs(run(halved, X)[0] - interpret(module, X)[0]).max()
    assert 0 < error < 5e-3


def test_an_attribute_that_a_built_in_rule_does_not_read_stops_it():
    def body(x):
        return changed(tosa.depthwise_conv2d(x, floats(3, 3, 3, 1)), local_bound=True)

    declines("decompose-grouped-conv", "it does not read the local_bound", body, X)


def test_so_does_one_on_an_op_that_the_rule_looks_through():
    def one_clamp(op):
        inner = op.operands[0].producer
        return tosa.clamp(inner.operands[0], inner.attrs["min_val"], op.attrs["max_val"]) if inner else None

    def body(x):
        return tosa.clamp(changed(tosa.clamp(x, 0), nan_mode="IGNORE"), None, 1)

    assert optimize(build(body, X), rule("tosa.clamp")(one_clamp))[1][0].hits == 1, "a user's rule is trusted"
    one_clamp.__module__ = "tosakit.passes.activations"
    declines(rule("tosa.clamp")(one_clamp), "does not read the nan_mode of tosa.clamp, which is IGNORE", body, X)


def test_a_rule_that_hands_an_attribute_on_still_fires():
    def body(x):
        return changed(tosa.transpose_conv2d(x, floats(2, 4, 4, 3), stride=2), local_bound=True) + floats(2)

    assert fires("fold-batch-norm,decompose-transposed-conv", body, X)["conv2d"] == 1
    result = tosakit.optimize(build(body, X), "fold-batch-norm,decompose-transposed-conv")
    assert [op.attrs["local_bound"] for op in result.walk() if op.name == "tosa.conv2d"] == [True]
