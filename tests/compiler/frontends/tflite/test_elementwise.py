"""Unary and binary ops, activations and conversions against LiteRT."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, Suite, rand, refusal
from tests.compiler.frontends.tflite.quantizing import (
    EIGHT_BIT,
    QUANTIZED,
    RELU,
    RELU6,
    every_value,
    quantization,
    result,
    tensor,
)

ARITHMETIC = {"ADD": schema.AddOptionsT, "SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT}
COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
HALVES = np.arange(-12, 12, dtype=np.float32) / 2
SIGNED = np.float32([-7, -2.5, -1, -0.1, 0.3, 1, 3, 49])


def pair(dtype, scales=(0.05, 0.031), kind=Input):
    """Every pair of 8-bit values, or a sample of wider ones, by broadcasting."""
    if dtype in EIGHT_BIT:
        a, b = every_value(dtype, scales[0], kind=kind), every_value(dtype, scales[1], 72, kind)
    else:
        a, b = tensor(64, dtype, scales[0], kind=kind), tensor(48, dtype, scales[1], kind=kind)
    a.value = a.value.reshape(-1, 1)
    return [a, b]


def without_zero(b):
    b.value = b.value[b.value != b.zero_point]
    return b


def quotient(op, dtype, **extras):
    a, b = pair(dtype)
    return Case(op, [a, without_zero(b)], **extras)


def plain_pair(dtype):
    return [Input(rand((40, 1), dtype, -100, 100)), without_zero(Input(rand(30, dtype, -9, 9)))]


def around_ties(scale, reach):
    """Each tie, and the floats on both sides of it."""
    ties = ((np.arange(-reach, reach) + 0.5) * np.float32(scale)).astype(np.float32)
    return Input(np.stack([np.nextafter(ties, np.float32(-np.inf)), ties, np.nextafter(ties, np.float32(np.inf))]))


def multiples():
    """Quotients that are integers or nearly so, where a rounded reciprocal falls on the wrong side."""
    divisors = np.concatenate([np.arange(1, 60), -np.arange(1, 9) / 10]).astype(np.float32)
    return [Input(np.arange(-20, 20, dtype=np.float32)[:, None] * divisors), Input(divisors)]


def floor_of_quotient(graph):
    return [graph.op("FLOOR", [graph.op("DIV", multiples())])]


def requantizing_concatenation():
    inputs = [every_value("uint8", 0.05, -3), every_value("uint8", 0.031, 72), every_value("uint8", 0.07, 5)]
    return Case("CONCATENATION", inputs, [result("uint8")])


CASES = {
    "add-int16-power-of-two": Case(
        "ADD",
        [Input(rand(99, "int16"), 2**-12), Input(rand(99, "int16", seed=1), 2**-15)],
        options=schema.AddOptionsT(),
    ),
    "sub-int16-power-of-two": Case(
        "SUB",
        [Input(rand(99, "int16"), 2**-15), Input(rand(99, "int16", seed=1), 2**-12)],
        [Output("int16", 2**-12)],
        schema.SubOptionsT(),
    ),
    "add-int8-equal-scales": Case("ADD", pair("int8", (0.05, 0.05))),
    "add-int8-far-apart-scales": Case("ADD", pair("int8", (1e-9, 0.05)), [result("int8")]),
    "mul-int16-to-int8": Case(
        "MUL", [Input(rand(999, "int16", seed=seed), 2**-15) for seed in (0, 1)], [Output("int8", 2**-7)]
    ),
    "div": quotient("DIV", "float32", options=schema.DivOptionsT(RELU6)),
    "div-by-zero": Case(  # LiteRT's reference kernel gives the largest float for an infinity, and XNNPACK does not
        "DIV",
        [Input([1.0, -1, 0, 3e38, 1]), Input([0, 0, 0, 2, np.inf])],
        expected=[[np.inf, -np.inf, np.nan, 1.5e38, 0]],
    ),
    "div-int32": Case("DIV", plain_pair("int32")),
    "floor-of-div": floor_of_quotient,
    "floor-div": Case("FLOOR_DIV", multiples(), tolerance=0),
    "floor-mod": Case("FLOOR_MOD", multiples(), tolerance=0),
    "floor-mod-int64": Case("FLOOR_MOD", plain_pair("int64")),
    "pow": Case("POW", [Input(SIGNED[:, None]), Input(np.float32([-2, -0.5, 0, 1, 1.5, 3]))]),
    "pow-cubes-a-negative-base": Case("POW", [Input(SIGNED), np.float32(3)]),
    "pow-int32": Case("POW", [Input(rand((9, 1), "int32", -5, 5)), Input(np.arange(13, dtype=np.int32))]),
    "atan2": Case("ATAN2", list(map(Input, np.meshgrid(*[np.append(SIGNED, np.float32([0, -0.0, np.inf]))] * 2)))),
    "add-n": Case("ADD_N", [Input(rand(5, seed=seed)) for seed in range(3)]),
    "add-n-int32": Case("ADD_N", [Input(rand(5, "int32", seed=seed)) for seed in range(3)]),
    "logical-and": Case("LOGICAL_AND", pair("bool")),
    "logical-or": Case("LOGICAL_OR", pair("bool")),
    "logical-not": Case("LOGICAL_NOT", [tensor(9, "bool")]),
    "equal-bool": Case("EQUAL", pair("bool")),
    "round": Case("ROUND", [Input(np.append(HALVES, np.float32([0.49999997, 8388609, -0.7])))], tolerance=0),
    "sqrt": Case("SQRT", [Input(np.float32([0, 1e-30, 2, 49, 12345.678]))], tolerance=0),
    "gelu-exact": Case("GELU", [Input(HALVES)], options=schema.GeluOptionsT(False), tolerance=1e-6),
    "gelu-approximate": Case("GELU", [Input(HALVES)], options=schema.GeluOptionsT(True), tolerance=1e-6),
    "leaky-relu": Case("LEAKY_RELU", [Input(HALVES)], options=schema.LeakyReluOptionsT(1.5)),
    "prelu": Case("PRELU", [tensor((2, 3, 4), "float32"), rand(4)]),
    "quantize-ties": Case("QUANTIZE", [Input(HALVES)], [Output("int8", 1.0, 1)]),
    "quantize-adds-the-zero-point-first": Case("QUANTIZE", [Input([3.45, 9.0])], [Output("int8", 1 / 66.93, -128)]),
    "quantize-int8": Case("QUANTIZE", [around_ties(0.0123, 300)], [Output("int8", 0.0123, -77)]),
    "quantize-uint8": Case("QUANTIZE", [around_ties(1 / 255, 300)], [Output("uint8", 1 / 255, 200)]),
    "quantize-int16": Case("QUANTIZE", [around_ties(0.000731, 33000)], [Output("int16", 0.000731)]),
    "quantize-per-channel": Case(
        "QUANTIZE", [Input(rand((3, 50)))], [Output("int8", [0.01, 0.02, 0.03], [1, 2, 3], (3, 50))]
    ),
    "requantize-int16-with-zero-point": Case("QUANTIZE", [Input(rand(99, "int16"), 3e-4, 900)], [result("int8")]),
    "requantize-int32": Case("QUANTIZE", [Input(rand(99, "int32", -9000, 9000), 1e-3, 7)], [result("int8")]),
    "requantize-to-int32": Case("QUANTIZE", [tensor(99, "int16")], [Output("int32", 1e-5, 7)]),
    "dequantize-per-channel": Case(
        "DEQUANTIZE", [Input(rand((2, 3, 4), "int8"), [0.1, 0.2, 0.3], [1, 2, 3], 1)], [Output()], tolerance=0
    ),
    "dequantize-int4": Case("DEQUANTIZE", [Const(rand(9, "int8", -8, 7), 0.3, type="int4")], [Output()], tolerance=0),
    "dequantize-float16": Case("DEQUANTIZE", [tensor(9, "float16")], [Output()], tolerance=0),
    "fake-quant": Case("FAKE_QUANT", [Input(rand(99))], options=schema.FakeQuantOptionsT(-0.9, 1.3, 5)),
    "concatenation-requantizes": requantizing_concatenation(),
}
for op in ("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "SIGN", "SIN", "SQUARE"):
    CASES[op.lower()] = Case(op, [Input(HALVES)])
for op in ("TANH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    CASES[op.lower()] = Case(op, [Input(HALVES * 1.3)])
for op in ("SIN", "COS"):
    CASES[f"{op.lower()}-of-large-angles"] = Case(op, [Input(rand(999, low=-1e5, high=1e5))], tolerance=1e-6)
for op in ("LOG", "RSQRT"):
    CASES[op.lower()] = Case(op, [Input(rand(9, low=0.01, high=50))])
for op in ("ABS", "NEG", "SIGN"):
    CASES[f"{op.lower()}-int32"] = Case(op, [Input(np.int32([-5, 0, 7]))])
for op in ("FLOOR_DIV", "FLOOR_MOD"):
    CASES |= {f"{op.lower()}-{dtype}": Case(op, plain_pair(dtype)) for dtype in ("int8", "int32")}
for op in ("BITWISE_XOR", "RIGHT_SHIFT"):
    for dtype in ("int8", "uint8", "int32"):
        CASES[f"{op.lower()}-{dtype}"] = Case(op, [Input(rand((40, 1), dtype)), Input(rand(30, dtype, 0, 40))])
for dtype in ("float32", "int32", "int64", *QUANTIZED):
    for op, options in ARITHMETIC.items():
        CASES[f"{op.lower()}-{dtype}"] = Case(op, pair(dtype), [result(dtype)], options(RELU if op == "SUB" else 0))
for dtype in ("float32", "int32", "int8"):
    for op in ("ADD", "MUL"):
        CASES[f"{op.lower()}-{dtype}-relu6"] = Case(op, pair(dtype), [result(dtype)], ARITHMETIC[op](RELU6))
for dtype in ("float32", "int64", "uint8"):
    CASES |= {f"{op.lower()}-{dtype}": Case(op, pair(dtype, (0.05, 0.05))) for op in ("MAXIMUM", "MINIMUM")}
for dtype in ("float32", "int32", "int8"):
    CASES[f"squared-difference-{dtype}"] = Case("SQUARED_DIFFERENCE", pair(dtype), [result(dtype, 0.3)])
for op, dtype in zip(COMPARISONS, ("int8", "int64", "uint8", "float32", "int32", "int8"), strict=True):
    CASES[f"{op.lower()}-{dtype}"] = Case(op, pair(dtype), [Output("bool")])
CASES["prelu-int16-slopes"] = Case(  # LiteRT reads these slopes as bytes
    "PRELU",
    [Input(np.int16([-1000, -1000, 700]), 2**-10), Const(np.int16([16384, -8192, 300]), 2**-15)],
    expected=[np.int16([-500, 250, 700])],
)
for dtype in QUANTIZED:
    x = every_value(dtype)
    slopes = tensor((7, 1), "uint8" if dtype == "uint8" else "int8", 0.01, kind=Const)
    fractions = Output(dtype, 2**-15) if dtype == "int16" else None
    CASES |= {
        f"div-{dtype}": quotient("DIV", dtype, outputs=[result(dtype)]),
        f"relu6-{dtype}": Case("RELU6", [x], [result(dtype, 0.03, -100)]),
        f"leaky-relu-{dtype}": Case("LEAKY_RELU", [x], [result(dtype)], schema.LeakyReluOptionsT(0.3)),
        f"prelu-{dtype}": Case("PRELU", [tensor((7, 200), dtype), slopes], [result(dtype)]),
        f"gelu-{dtype}": Case("GELU", [x], [result(dtype)], schema.GeluOptionsT(False)),
        f"logistic-{dtype}": Case("LOGISTIC", [x], [fractions or result(dtype, 2**-8, -128)]),
        f"tanh-{dtype}": Case("TANH", [x], [fractions or result(dtype, 2**-7, 0)]),
        f"dequantize-{dtype}": Case("DEQUANTIZE", [every_value(dtype, zero_point=72)], [Output()], tolerance=0),
    }
for source, target in [("int8", "uint8"), ("uint8", "int8"), ("int8", "int16"), ("int16", "int8"), ("int16", "int16")]:
    CASES[f"requantize-{source}-to-{target}"] = Case("QUANTIZE", [every_value(source)], [result(target)])
for dtype in ("int8", "int16"):
    positive = every_value(dtype, low=quantization(dtype, 1, -3)[1])
    CASES |= {f"{op.lower()}-{dtype}": Case(op, [every_value(dtype)], [result(dtype)]) for op in ("ABS", "EXP", "LOG")}
    CASES |= {f"{op.lower()}-{dtype}": Case(op, [positive], [result(dtype, 0.02)]) for op in ("SQRT", "RSQRT")}
CASES |= {f"hard-swish-{dtype}": Case("HARD_SWISH", [every_value(dtype)], [result(dtype)]) for dtype in EIGHT_BIT}

test_op = Suite(CASES).test


def test_what_litert_has_no_integer_kernel_for_is_refused():
    assert "keep this op in float" in refusal(Case("SQUARE", [tensor(3, "int8")]))
    assert "narrow_range" in refusal(
        Case("FAKE_QUANT", [Input(HALVES)], options=schema.FakeQuantOptionsT(0, 1, 8, True))
    )
    assert "needs a scale" in refusal(Case("LOGISTIC", [Input(rand(3, "int8"))]))
