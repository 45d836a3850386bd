"""What kind of thing each TOSA op is. Passes, kernels and costs all read this one table."""

from __future__ import annotations


def _names(text: str) -> tuple[str, ...]:
    return tuple(f"tosa.{name}" for name in text.split())


CONSTANTS = _names("const const_shape")
TERMINATORS = ("func.return", "tosa.yield")
CONTROL = _names("cond_if while_loop")
ACCESSES = _names("variable_read variable_write")
EFFECTS = _names("custom variable_write")  # needed even where nothing reads their results

# The operands of an elementwise op that come after its data, and do not broadcast.
PARAMETERS = {
    "tosa.mul": ("shift",),
    "tosa.negate": ("input_zp", "output_zp"),
    "tosa.rescale": ("multiplier", "shift", "input_zp", "output_zp"),
    "tosa.table": ("table",),
}
ELEMENTWISE = (
    *PARAMETERS,
    *_names(
        "abs add arithmetic_right_shift bitwise_and bitwise_not bitwise_or bitwise_xor cast ceil clamp clz cos equal "
        "erf exp floor greater greater_equal identity intdiv log logical_and logical_left_shift logical_not logical_or "
        "logical_right_shift logical_xor maximum minimum pow reciprocal rsqrt select sigmoid sin sub tanh"
    ),
)
REDUCTIONS = _names("reduce_all reduce_any reduce_max reduce_min reduce_product reduce_sum")
CONVOLUTIONS = _names("conv2d conv3d depthwise_conv2d transpose_conv2d")
PRODUCTS = (*CONVOLUTIONS, "tosa.matmul")

ALIASES = _names("identity reshape")  # the same elements in the same order
VIEWS = _names("reshape transpose")  # the same elements, each once, in any order
AXIS_OPS = _names("concat pad reverse slice tile")  # they copy along axes, whatever the order of those is
MOVES = (*ALIASES, "tosa.transpose", *AXIS_OPS, "tosa.gather", "tosa.scatter")  # they compute nothing
KEEP_SCALE = (*MOVES, *_names("clamp max_pool2d reduce_max reduce_min"))  # the result is in the first operand's units

# Attributes that change what an op computes and are nearly always left out, with the value that they then have.
DEFAULTS = {"nan_mode": "PROPAGATE", "local_bound": False, "input_unsigned": False}
