"""Whatever makes up or repeats calls starts again when a model's state allows no more of them."""

import numpy as np
import pytest

import tosakit
from tests.commands import as_json
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import TensorSpec


@pytest.mark.slow
def test_a_model_that_takes_two_calls_is_compared_and_checked(tmp_path):
    module = tosakit.Module()
    count = module.variable("count", np.zeros(1, np.int32))
    with module.function("main", [TensorSpec("x", (2, 3), np.float32)]) as function:
        calls = checks.require(count.read() < 2, count.read(), "the cache is full") + 1
        count.write(calls)
        function.returns([function.arguments[0].transpose(1, 0).transpose(1, 0) * calls.astype(np.float32)])
    module.save(tmp_path / "m.mlir")
    compared = as_json("compare", tmp_path / "m.mlir", "--seconds", 0.05, "--threads", 1)
    assert [variant["verdict"] for variant in compared["variants"]] == ["match", "match"]
    assert "tosa.transpose" not in str(tosakit.optimize(module, verify_each=True))
