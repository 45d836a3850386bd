"""Copying ops into a module of their own."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import floats, ints, ops_of
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.cut import cut


def named(module, name):
    return next(op for op in module.walk() if op.name == f"tosa.{name}")


def test_two_parts_in_a_row_give_the_whole():
    def body(x):
        with tosa.Origin("stem", "CONV", 0).location():
            y = tosa.conv2d(x, floats(3, 1, 1, 3))
        return tosa.exp(y) + x

    x = floats(1, 4, 4, 3)
    module = build(body, x)
    (argument,), (conv, exp, add) = module.functions[0].arguments, (named(module, n) for n in ("conv2d", "exp", "add"))
    first = cut(module, [conv], [argument], [conv.result])
    second = cut(module, [exp, add], [conv.result, argument], [add.result])
    assert [spec.name for spec in second.signatures[0].inputs] == ["stem", "x0"]
    assert (ops_of(first), named(first, "conv2d").origin.layer) == ({"conv2d": 1}, "stem")
    np.testing.assert_array_equal(interpret(second, *interpret(first, x), x), interpret(module, x))
    with pytest.raises(tosakit.Error, match=r"needs f32\[1, 4, 4, 3\] from tosa.conv2d of CONV in layer 'stem'"):
        cut(module, [exp], [argument], [exp.result])


def test_a_part_has_the_scales_of_its_border():
    module = build(lambda x: ~tosa.negate(x).quantized_as(0.5, 3).reshape(-1), ints(2, 3))
    last = named(module, "bitwise_not")
    (spec,) = cut(module, [last], last.operands, [last.result], input_names=["q"]).signatures[0].inputs
    assert (spec.name, spec.dtype, spec.scale, spec.zero_point) == ("q", np.int8, 0.5, 3)
