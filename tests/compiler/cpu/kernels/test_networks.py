"""The kernels against LiteRT's reference kernels: floats within rounding, integers bit for bit."""

import numpy as np
import pytest

from tests.compiler.cpu.networks import SAME, VALID, Network, deep, single_layers
from tests.compiler.cpu.stages import stage_names
from tosakit.compiler.cpu.fusion.tabulate import tabulate

DTYPES = ("float32", "int8", "uint8")


@pytest.mark.parametrize(("dtype", "seed"), [("float32", 0), ("float32", 1), ("int8", 0), ("int8", 1), ("uint8", 0)])
def test_layers_of_odd_shapes(dtype, seed):
    network = single_layers(dtype, seed, 18)
    network.check(network.run(threads=1 + seed))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_deep_networks(dtype, threads):
    network = deep(dtype, threads, 7)
    network.check(network.run(threads=threads))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_an_inverted_residual_runs_row_by_row_in_one_kernel(dtype):
    network = Network(dtype, 0)
    network.returns(network.residual(network.input((1, 112, 112, 16)), expansion=6))
    [(expand, depthwise, project)] = stage_names(network.module())
    assert (expand, project) == ("conv1x1", "conv1x1") and depthwise.startswith("depthwise")
    network.check(network.run())


def test_a_quantized_swish_becomes_one_table():
    network = Network("int8", 0)
    module = network.returns(network.swish(network.input((1, 9, 9, 24)))).module()
    with module.mlir.context:
        tabulate(module)
    assert [op.name for op in module.walk() if op.results and op.result.constant is None] == ["tosa.table"]


@pytest.mark.parametrize(("dtype", "threads"), [("float32", 1), ("float32", 2), ("int8", 2)])
def test_weights_larger_than_the_cache(dtype, threads):
    network = Network(dtype, 0)
    network.returns(network.conv(network.input((1, 9, 13, 960)), 53, kernel=(3, 3), stride=(2, 2), padding=SAME))
    network.returns(network.swish(network.dense(network.input((1, 1, 23, 6144)), 45)))
    network.returns(network.dense(network.input((1, 1, 1, 700)), 301))
    network.returns(network.dense(network.input((1, 1, 131, 1100)), 203))
    network.check(network.run(threads=threads))


def test_winograd_changes_only_the_rounding():
    network = Network("float32", 0)
    for shape, channels, padding in [((1, 29, 31, 40), 50, SAME), ((2, 9, 8, 67), 67, VALID)]:
        window = {"kernel": (3, 3), "stride": (1, 1), "dilation": (1, 1), "padding": padding}
        network.returns(network.conv(network.input(shape), channels, **window))
    fast, direct = network.run(), network.run(winograd=False)
    network.check(fast)
    network.check(direct)
    assert not any(map(np.array_equal, fast, direct))
