"""Weights with a scale for each block or each channel, in every op and type that LiteRT's kernels take."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, Suite, graph_of, rand, refusal

RANGES = {
    "int2": (-2, 1),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-127, 127),
    "uint8": (0, 255),
    "int16": (-99, 99),
}
LEVELS = Output("int8", 0.2, -5)


def in_blocks(op, first, kind, shape, block, output=None, options=None, *, bias=(), counts=None, zero_points=True):
    """An op whose second input is in blocks. `counts` is the shape of the scales, where blocks share them."""
    low, high = RANGES[kind]
    whole = tuple(-(-size // length) for size, length in zip(shape, block, strict=True))

    def add(graph):
        weights = graph.tensor(Const(rand(shape, "int8" if kind[-1] in "24" else kind, low, high), type=kind))
        scales = graph.tensor(rand(counts or whole, low=0.4, high=4) / np.float32(high - low))
        zeros = graph.tensor(rand(whole, low=low / 2, high=high / 2)) if zero_points else -1
        details = schema.BlockwiseQuantizationT(scales, zeros, blockShape=list(block))
        graph.table.tensors[weights].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
        return graph.op(op, [*first, weights, *bias], [output or Output()], options)

    add.op, add.tolerance = op, 2e-3 if output == Output("float16") else 1e-5
    return add


def dense(x, kind, block=(2, 32), output=None, *, asymmetric=False, bias=None, **more):
    options = schema.FullyConnectedOptionsT(int(bias is not None), asymmetricQuantizeInputs=asymmetric)
    return in_blocks("FULLY_CONNECTED", [x], kind, (6, 48), block, output, options, bias=[bias], **more)


def product(kind, shape, block, *, adj_y=False):
    x, options = Input(rand((2, 3, 48), "int8"), 0.02, 3), schema.BatchMatMulOptionsT(adjY=adj_y)
    return in_blocks("BATCH_MATMUL", [x], kind, shape, block, LEVELS, options)


def lookup(kind, shape=(6, 48), block=(4, 32), output=None, **more):
    return in_blocks("EMBEDDING_LOOKUP", [Input([0, 5, 3])], kind, shape, block, output, **more)


FLOATS, INTEGERS = Input(rand((3, 48), low=-0.3)), Input(rand((3, 48), "int8"), 0.02, 3)
test_blocks = Suite(
    {
        **{f"dense-{kind}": dense(FLOATS, kind, asymmetric=bool(at % 2)) for at, kind in enumerate(RANGES)},
        "dense-shared-scales": dense(FLOATS, "int4", (1, 16), counts=(1, 3), zero_points=False, bias=rand((6,))),
        "dense-whole-rows": dense(FLOATS, "int4", (1, 2**31 - 1), zero_points=False),
        "dense-float16": dense(Input(rand((3, 48), "float16")), "int4", output=Output("float16")),
        **{f"static-{kind}": dense(INTEGERS, kind, output=LEVELS) for kind in ("int2", "uint8", "int16")},
        "static-bias": dense(
            INTEGERS, "int4", output=LEVELS, bias=Const(rand((6,), "int32"), rand((6,), low=0.01, high=0.1))
        ),
        "product": product("int4", (48, 5), (32, 1)),
        "product-batched": product("int8", (2, 5, 48), (1, 3, 16), adj_y=True),
        **{f"lookup-{kind}": lookup(kind) for kind in RANGES},
        "lookup-short-block": lookup("int4", block=(1, 32), zero_points=False),
        "lookup-3d-float16": lookup("int4", (6, 5, 7), (2, 2, 3), Output("float16"), counts=(1, 3, 3)),
        "dequantize": in_blocks("DEQUANTIZE", [], "uint4", (7, 3, 10), (2, 3, 4)),
        "dequantize-few": in_blocks("DEQUANTIZE", [], "uint8", (3, 5), (2, 2), zero_points=False),
    }
).test


def test_scales_that_do_not_fit_their_blocks_are_refused():
    assert "block scales of tensor" in refusal(lookup("int4", counts=(2, 3)))


def per_channel(dtype, shape, axis, adj_y=False):
    x, scales = rand((2, 3, 8), dtype), rand((shape[axis],), low=0.002, high=0.02)
    weights, step = rand(shape, "int8", -127, 127), 0.02 if dtype == "int8" else 1e-4
    real = weights * np.expand_dims(scales, [other for other in range(len(shape)) if other != axis]).astype(float)
    steps = x * np.float32(step) @ (real.swapaxes(-1, -2) if adj_y else real) / np.float32(4 * step)
    expected = np.clip(np.rint(steps), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    inputs = [Input(x, step), Const(weights, scales, axis=axis)]
    return Case(
        "BATCH_MATMUL", inputs, [Output(dtype, 4 * step)], schema.BatchMatMulOptionsT(adjY=adj_y), expected=[expected]
    )


PER_CHANNEL = {
    "int8": per_channel("int8", (8, 5), 1),
    "int16-transposed": per_channel("int16", (1, 5, 8), 1, adj_y=True),
    "batched": per_channel("int8", (2, 8, 5), 2),
    "along-the-sum": per_channel("int8", (8, 5), 0),
}
test_a_product_with_scales_per_channel_gives_what_it_means = Suite(PER_CHANNEL).test


def test_litert_judges_such_a_product_as_a_dense_layer_or_not_at_all():
    result = tosakit.verify(graph_of(PER_CHANNEL["int8"], PER_CHANNEL["int16-transposed"])[0].to_bytes())
    assert result.verdict == "match" and not result.warnings
    with pytest.raises(tosakit.Error, match=r"nothing to compare it with.*scales per channel"):
        tosakit.verify(graph_of(PER_CHANNEL["batched"])[0].to_bytes())
