"""Looking around a graph, rebuilding its ops, and the builder's errors."""

import gc

import numpy as np
import pytest

from tests.building import build
from tests.passes.harness import floats, ops_of
from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Origin
from tosakit.runtime.base.errors import BuildError, Error

IMAGE = floats(1, 6, 6, 2)


def test_an_op_shows_its_operands_attributes_users_and_origin():
    origin = Origin("block/conv", "CONV_2D", 3, "model.py", 12)

    def body(x):
        with origin.location():
            y = tosa.conv2d(x, np.ones((4, 3, 3, 2)), stride=(1, 3))
        return y * y

    (y,) = build(body, IMAGE).functions[0].results
    gc.collect()  # nothing but the handle keeps the module alive
    match y.producer:
        case Op("tosa.mul", [left, right, _]):
            conv = left.producer
    assert left == right
    assert (repr(left), left.users, left.constant) == ("f32[1, 4, 2, 4]", [y.producer], None)
    assert (conv.origin, conv.attrs["stride"], conv.attrs["acc_type"]) == (origin, (1, 3), np.float32)
    assert (conv.operands[0].producer, conv.operands[1].constant.sum()) == (None, 72)
    assert not conv.operands[1].constant.flags.writeable


def test_constants_and_ops_that_change_nothing_leave_nothing_behind():
    def body(x):
        scale = tosa.exp(tosa.const([1.0, 2.0]) * 0).reshape(1, 1, 1, 2) * 3
        return tosa.clamp(tosa.cast(x.reshape(x.shape).transpose(0, 1, 2, 3)[:], np.float32)) + scale

    assert [op.name for op in build(body, IMAGE).walk()] == ["tosa.const", "tosa.add", "func.return"]


def test_folding_does_not_blow_a_constant_up():
    assert ops_of(build(lambda _: tosa.tile(tosa.const(floats(4096)), [4096]), IMAGE)) == {"tile": 1}


def test_rebuild_infers_the_shape_and_the_type_again():
    def body(x):
        conv, relu = tosa.conv2d(x, floats(4, 2, 2, 2)).producer, tosa.clamp(x, 0).producer
        narrower = tosa.rebuild(conv, [x, floats(3, 4, 4, 2), np.zeros(3), *conv.operands[3:]])
        return [tosa.rebuild(conv, stride=(2, 2)), narrower, tosa.rebuild(relu, [tosa.cast(x[0], np.float16)])]

    results = build(body, IMAGE).functions[0].results
    assert list(map(repr, results)) == ["f32[1, 3, 3, 4]", "f32[1, 3, 3, 3]", "f16[6, 6, 2]"]


MISTAKES = {
    r"cannot broadcast f32\[1, 6, 6, 2\] with f32\[3\]": lambda x: x + floats(3),
    "needs operands of one type.*cast one": lambda x: x + tosa.cast(x, np.int32),
    "fractions do not fit": lambda x: tosa.cast(x, np.int8) * 0.5,
    "cast the tensor to a wider type": lambda x: tosa.cast(x, np.int8) + 300,
    "takes float tensors": lambda x: tosa.exp(x > 0),
    "expected a tensor, an array or a number, not NoneType": lambda x: x + None,
    "no complex64 tensors": lambda x: tosa.const(np.complex64(1)),
    "cannot reshape": lambda x: x.reshape(5, -1),
    "not a permutation": lambda x: x.transpose(0, 1),
    "axis 4 is out of range": lambda x: tosa.reduce_sum(x, 4),
    "cannot index axis 1": lambda x: x[0, 6],
    "cannot iterate": list,
    "cannot multiply": lambda x: x @ floats(3, 3),
    "cannot apply the weights": lambda x: tosa.conv2d(x, floats(4, 1, 1, 3)),
    "needs a bias of 4": lambda x: tosa.conv2d(x, floats(4, 1, 1, 2), floats(3)),
    "not 'valid'": lambda x: tosa.max_pool2d(x, 2, pad="valid"),
    "larger than the padded input": lambda x: tosa.max_pool2d(x, 7),
    "a loop must keep its shapes": lambda x: tosa.while_loop(lambda y: tosa.const(True), lambda y: [y[0]], [x]),
    "must agree": lambda x: tosa.cond_if(x[0, 0, 0, 0] > 0, lambda y: [y], lambda y: [y > 0], [x]),
    "has no attribute 'strides'": lambda x: tosa.rebuild(tosa.max_pool2d(x, 2).producer, strides=(2, 2)),
    "needs a list of 2 operands": lambda x: tosa.rebuild((x + x).producer, [x]),
    "nan_mode is one of PROPAGATE, IGNORE": lambda x: tosa.rebuild(tosa.clamp(x, 0).producer, nan_mode="ignore"),
    "known at compile time": lambda x: x.numpy(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_operands_that_do_not_fit(message):
    with pytest.raises(Error, match=message):
        build(MISTAKES[message], IMAGE)


def test_ops_cannot_be_built_outside_a_function():
    (x,) = build(tosa.exp, IMAGE).functions[0].arguments
    with pytest.raises(BuildError, match="only in a rule"):
        tosa.exp(x)
