"""Rewrites of quantized models into the forms that accelerators take. A device's description names those it needs."""

from tosakit.passes.accelerators.bits import bitwise_to_arithmetic, select_to_arithmetic, xor_to_rescale
from tosakit.passes.accelerators.dense import plain_dense
from tosakit.passes.accelerators.int16 import split_int16_state, widen_int16_concat
from tosakit.passes.accelerators.kernels import pack_columns, split_kernels
from tosakit.passes.accelerators.loops import static_indexing, unroll_loops
from tosakit.passes.accelerators.means import avg_pool_to_conv2d, sum_to_conv2d
from tosakit.passes.accelerators.rescales import plain_rescales
from tosakit.passes.accelerators.tables import gather_to_tables, plain_tables
from tosakit.passes.accelerators.weights import unpack_weights

__all__ = [
    "avg_pool_to_conv2d",
    "bitwise_to_arithmetic",
    "gather_to_tables",
    "pack_columns",
    "plain_dense",
    "plain_rescales",
    "plain_tables",
    "select_to_arithmetic",
    "split_int16_state",
    "split_kernels",
    "static_indexing",
    "sum_to_conv2d",
    "unpack_weights",
    "unroll_loops",
    "widen_int16_concat",
    "xor_to_rescale",
]
