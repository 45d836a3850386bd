"""A module of several sizes, quantized on data of one."""

import numpy as np
import pytest

import tosakit
from tests.passes.harness import floats
from tosakit.compiler import tosa
from tosakit.runtime.abi.signature import TensorSpec

WEIGHTS = floats(16, 4)


@pytest.mark.filterwarnings("ignore:these layers stay float")
def test_every_size_has_the_integers_that_the_first_describes():
    module = tosakit.Module()
    for rows in (1, 3):
        origin = tosa.Origin(f"dense for {rows}", "Dense", 0)  # as when a frontend takes another route at one size
        with module.function("main", [TensorSpec("x", (rows, 16), np.float32)]) as function, origin.location():
            function.returns([tosa.tanh(function.arguments[0] @ WEIGHTS)])
    x = floats(3, 16, seed=1) / 4
    model = tosakit.compile(tosakit.quantize(module, "int8", list(x), integer_io=True), threads=1)
    y = model(model.inputs[0].quantize(x))
    assert y.dtype == np.int8
    np.testing.assert_allclose(model.outputs[0].dequantize(y), np.tanh(x @ WEIGHTS), atol=0.05)
