"""The types that TOSA 1.0 allows for each op, and the profile or extension that each needs."""

from __future__ import annotations

INT, FP = "PRO-INT", "PRO-FP"
EITHER = "either profile"
INT16, FFT, CONTROLFLOW, VARIABLE = "EXT-INT16", "EXT-FFT", "EXT-CONTROLFLOW", "EXT-VARIABLE"
DOUBLEROUND, INEXACTROUND, DYNAMIC = "EXT-DOUBLEROUND", "EXT-INEXACTROUND", "EXT-DYNAMIC"

# The profile that an extension builds on, where it has only one.
BASE_PROFILE = {INT16: INT, DOUBLEROUND: INT, INEXACTROUND: INT, FFT: FP}

Modes = dict[tuple[str, str], str]  # (input type, result type) to what that needs


def _same(need: str, *elements: str) -> Modes:
    return {(element, element): need for element in elements}


def _to(result: str, modes: Modes) -> Modes:
    return {(source, result): need for (source, _), need in modes.items()}


def _between(need: str, sources: list[str], results: list[str]) -> Modes:
    return {(source, result): need for source in sources for result in results}


_INTEGERS, _FLOATS = ["i8", "i16", "i32"], ["f16", "f32"]
_BOOL, _FLOAT, _INTEGER = _same(EITHER, "i1"), _same(FP, *_FLOATS), _same(INT, *_INTEGERS)
_INT32 = _same(INT, "i32")
_NARROW = _same(INT, "i8") | _same(INT16, "i16") | _FLOAT
_ACCUMULATING = {("i8", "i32"): INT, ("i16", "i48"): INT16} | _FLOAT
_CONVERSIONS = (
    _between(INT, ["i1", *_INTEGERS], ["i1", *_INTEGERS])
    | _between(FP, [*_INTEGERS, *_FLOATS], _FLOATS)
    | _between(FP, _FLOATS, _INTEGERS)
)

_GROUPS: dict[str, Modes] = {
    "argmax": _to("i32", _NARROW),
    "avg_pool2d max_pool2d clamp": _NARROW,
    "conv2d conv3d depthwise_conv2d transpose_conv2d": _ACCUMULATING,
    "matmul": _ACCUMULATING | {("f16", "f32"): FP},
    "fft2d rfft2d": _same(FFT, "f32"),
    "ceil cos erf exp floor log pow reciprocal reduce_product rsqrt sigmoid sin tanh": _FLOAT,
    "add sub": _same(EITHER, "i32") | _FLOAT,
    "mul": _same(EITHER, "i32") | _between(INT, ["i8", "i16"], ["i32"]) | _FLOAT,
    "intdiv": _same(EITHER, "i32"),
    "arithmetic_right_shift bitwise_and bitwise_not bitwise_or bitwise_xor": _INTEGER,
    "logical_left_shift logical_right_shift": _same(EITHER, *_INTEGERS),
    "logical_and logical_not logical_or logical_xor reduce_all reduce_any": _BOOL,
    "abs maximum minimum reduce_sum": _INT32 | _FLOAT,
    "equal greater greater_equal": _to("i1", _INT32 | _FLOAT),
    "clz": _INT32,
    "negate reduce_max reduce_min gather scatter": _INTEGER | _FLOAT,
    "table": {("i8", "i8"): INT, ("i16", "i32"): INT16},
    "concat": _BOOL | _same(INT, "i8", "i32") | _FLOAT,  # Arm's validator takes i16 only from TOSA 1.1 on
    "pad reshape reverse select slice tile transpose": _BOOL | _INTEGER | _FLOAT,
    "resize": _NARROW | _ACCUMULATING,
    "cast": {types: need for types, need in _CONVERSIONS.items() if types[0] != types[1]},
    "rescale": _between(INT, _INTEGERS, _INTEGERS) | _between(INT16, ["i48"], _INTEGERS),
    "const identity": _same(EITHER, "i1", *_INTEGERS) | _same(INT16, "i48") | _FLOAT,
    "variable_read variable_write": _same(VARIABLE, "i8", *_FLOATS),
}
MODES: dict[str, Modes] = {name: modes for names, modes in _GROUPS.items() for name in names.split()}

# The operands that must be constants unless the dynamic extension is there, by the position of the first.
FIRST_CONSTANT_OPERAND = {
    **dict.fromkeys(["avg_pool2d", "negate", "rescale", "table"], 1),
    **dict.fromkeys(["matmul", "mul", "pad"], 2),
    **dict.fromkeys(["conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"], 3),
}
