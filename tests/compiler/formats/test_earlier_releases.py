"""Files that earlier releases saved still load, and give the same results. Add to them, and never write them again.

The outputs beside `varied` are those of Arm's reference model, and those beside `many_ops` are NumPy's.
"""

import numpy as np
import pytest

import tosakit
from tests.building import run
from tests.compiler.formats.examples import AWKWARD_NAME
from tests.environment import ROOT, require_tool
from tests.passes.harness import assert_agree, ops_of
from tosakit.runtime.abi.signature import TensorSpec

SAVED = ROOT / "tests" / "saved" / "tosa-format-1"


def arrays(name, side):
    with np.load(SAVED / f"{name}.npz") as archive:
        return [archive[key] for key in archive if key.startswith(side)]


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc", ".tosa"])
def test_names_quantization_layers_state_and_control_flow(suffix):
    if suffix == ".tosa":
        require_tool("tosa-translate")
    module = tosakit.load(SAVED / f"varied{suffix}")
    [signature] = module.signatures
    assert (signature.name, signature.inputs[0].name) == ("serve", AWKWARD_NAME)
    assert signature.inputs[1] == TensorSpec("tosa", (1, 2, 2, 1), np.uint8, 0.1, 200)
    assert signature.outputs[3] == TensorSpec("pixels", (1, 2, 2, 2), np.uint8, 0.25, 128)
    assert [row.layer for row in tosakit.cost(module).rows] == [AWKWARD_NAME, "wide", "loop", "pick"]
    assert_agree(run(module, *arrays("varied", "input")), arrays("varied", "output"))


@pytest.mark.slow
def test_many_ops():
    text, bytecode = (tosakit.load(SAVED / f"many_ops{suffix}") for suffix in (".mlir", ".mlirbc"))
    assert str(text) == str(bytecode)
    assert_agree(run(text, *arrays("many_ops", "input"), backend="iree"), arrays("many_ops", "output"))
    require_tool("tosa-translate")
    assert ops_of(tosakit.load(SAVED / "many_ops.tosa")) == ops_of(text)
