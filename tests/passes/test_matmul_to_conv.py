import numpy as np
import pytest

from tests.building import build
from tests.passes.harness import declines, fires, floats, ints, ops_of, optimize
from tosakit.compiler.tosa.core.emit import create, shape_operand
from tosakit.passes import tosa

PASS = "matmul-to-conv2d"


def test_a_dense_layer_is_exactly_reshape_conv_reshape():
    weight, bias = floats(4, 2), floats(2)
    module, _ = optimize(build(lambda x: x @ weight + bias, floats(1, 4)), "matmul-to-conv2d,fold-reshapes")
    first, conv, last = (op for op in module.walk() if op.results and op.result.constant is None)
    assert [(op.name, op.result.shape) for op in (first, conv, last)] == [
        ("tosa.reshape", (1, 1, 1, 4)),
        ("tosa.conv2d", (1, 1, 1, 2)),
        ("tosa.reshape", (1, 2)),
    ]
    np.testing.assert_array_equal(conv.operands[1].constant, weight.T.reshape(2, 1, 1, 4))
    np.testing.assert_array_equal(conv.operands[2].constant, bias)
    assert [conv.attrs[key] for key in ("stride", "dilation", "pad")] == [(1, 1), (1, 1), (0, 0, 0, 0)]


@pytest.mark.parametrize(
    "activation", [lambda x: tosa.clamp(x, 0), tosa.tanh, tosa.gelu, tosa.softmax, tosa.layer_norm]
)
@pytest.mark.parametrize("shape", [(1, 4), (3, 4), (2, 3, 4)])
def test_a_stack_keeps_only_its_first_and_last_reshape(activation, shape):
    def stack(x):
        for size in (5, 6, 2):
            x = activation(x @ floats(x.shape[-1], size) + floats(size))
        return x

    ops = fires("matmul-to-conv2d,fold-reshapes", stack, floats(*shape))
    assert (ops["conv2d"], ops["reshape"], ops["matmul"]) == (3, 2, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_floats(dtype):
    ops = fires(PASS, lambda x: floats(5, dtype=dtype) + x @ floats(4, 5, dtype=dtype), floats(2, 3, 4, dtype=dtype))
    assert (ops["conv2d"], ops["add"]) == (1, 0)


def test_int8_with_zero_points():
    ops = fires(PASS, lambda x: tosa.matmul(x, ints(7, 5), a_zp=-3, b_zp=11) + ints(5, dtype=np.int32), ints(3, 7))
    assert (ops["conv2d"], ops["add"]) == (1, 0)


def test_int16_only_if_the_weights_fit_int8():
    x = ints(3, 7, dtype=np.int16, limit=32767)
    assert fires(PASS, lambda x: x @ ints(7, 5, dtype=np.int16), x)["conv2d"] == 1
    declines(PASS, "do not fit", lambda x: x @ ints(7, 5, dtype=np.int16, limit=999), x)


def test_batches():
    x, weights = floats(3, 2, 4), floats(3, 4, 5)
    assert fires(PASS, lambda x: x @ weights + floats(5), x)["conv2d"] == 3
    assert fires(PASS, lambda x: x @ np.tile(weights[0], (3, 1, 1)), x)["conv2d"] == 1
    declines(PASS + "{max_batch=2}", "3 different matrices", lambda x: x @ weights, x)


def test_weights_behind_a_transpose_and_a_reshape():
    def body(x):
        kn = create("transpose", [tosa.const(floats(5, 4))], [((4, 5), x.dtype)], perms=[1, 0]).result
        return x @ create("reshape", [kn, shape_operand([1, 4, 5])], [((1, 4, 5), x.dtype)]).result

    assert fires(PASS, body, floats(1, 3, 4)) == {"conv2d": 1, "reshape": 2}


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y + floats(4, 1),
        lambda y: y + floats(4, 4),
        lambda y: y + floats(2, 1, 4),
        lambda y: y.reshape(8, 2) + floats(2),
        lambda y: y.reshape(16, 1) + floats(4),
        lambda y: y + y,
        lambda y: [y + floats(4), y],
    ],
)
def test_an_add_that_is_not_a_bias_stays(tail):
    assert fires(PASS, lambda x: tail(x @ floats(3, 4)), floats(4, 3))["add"] == 1


def test_near_misses():
    declines(PASS, "not a constant", lambda x, w: x @ w, floats(3, 4), floats(4, 2))
    declines(PASS, "not a constant", lambda x: tosa.matmul(floats(2, 3), x), floats(3, 4))
    declines(PASS, "no convolution from float64", lambda x: x @ floats(4, 2), floats(3, 4, dtype=np.float64))


def test_a_tied_embedding_is_stored_once():
    table = floats(1025, 1024)

    def body(ids):
        rows = tosa.take(table, ids)
        weight = create("transpose", [tosa.const(table[None])], [((1, 1024, 1025), table.dtype)], perms=[0, 2, 1])
        return rows @ weight.result

    module, _ = optimize(build(body, np.zeros(3, np.int32)), "default")
    assert sum(op.name == "tosa.const" and op.result.size == table.size for op in module.walk()) == 1
    assert ops_of(module)["matmul"] == 1
