"""What earlier releases wrote. The files in tests/saved are never made again: a new format gets a new folder."""

import json
import pickle

import numpy as np
import pytest

import tosakit
from tests import models
from tests.commands import as_json
from tests.environment import DIGIT, DIGITS, ROOT, SAMPLES, require_tool
from tosakit.runtime.base import host

SAVED = ROOT / "tests" / "saved"
COMMANDS = {
    "bench": [DIGITS, "--seconds", 0.01, "--profile"],
    "check": [DIGITS],
    "compare": [DIGITS, "--seconds", 0.01],
    "compile": [DIGITS],
    "cost": [DIGITS],
    "import": [DIGITS, "-o", "digits.mlir"],
    "ops": [],
    "passes": ["fold-reshapes"],
    "run": [DIGITS, "--input", DIGIT, "--labels", SAMPLES / "digits.txt"],
    "verify": [DIGITS],
}

on_x86 = pytest.mark.skipif(host.architecture() != "x86_64", reason="the saved modules are for x86-64-v2")
each_format = pytest.mark.parametrize("folder", [SAVED / f"vmfb-format-{n}" for n in "123"], ids=list("123"))


@on_x86
@each_format
@pytest.mark.parametrize("threads", [1, 2])
def test_a_saved_module_runs_alone_and_with_helper_threads(folder, threads):
    executable = tosakit.load_executable(folder / "convolutions.vmfb", threads)
    x = models.uniform(1, 24, 24, 32)
    [expected] = models.litert(models.convolutions())(x)
    for _ in range(20):
        np.testing.assert_allclose(executable(image=x), expected, atol=1e-5)
    assert executable.threads == threads


@on_x86
@each_format
def test_a_saved_module_keeps_its_quantization(folder):
    executable, levels = tosakit.load_executable(folder / "quantized_dense.vmfb"), np.int8([range(8)])
    assert (executable.inputs[0].scale, executable.inputs[0].zero_point) == (0.5, -3)
    np.testing.assert_array_equal(executable(levels), models.litert(models.quantized_dense())(levels)[0], strict=True)


@on_x86
@each_format
def test_a_saved_module_keeps_its_state_and_signatures(folder):
    executable = tosakit.load_executable(folder / "accumulator.vmfb")
    assert executable(x=[1, 2, 3]).tolist() == [11, 22, 33]
    assert executable.signatures["scaled"](factor=[2]).tolist() == [22, 44, 66]
    executable.reset()
    assert executable(x=[1, 2, 3]).tolist() == [11, 22, 33]


@on_x86
def test_a_pickled_snapshot_restores_in_its_module():
    executable = tosakit.load_executable(SAVED / "vmfb-format-3/accumulator.vmfb")
    executable.restore(pickle.loads((SAVED / "snapshot-format-1/accumulator.pickle").read_bytes()))
    assert executable(x=[1, 2, 3]).tolist() == [12, 24, 36]


@on_x86
def test_a_saved_library_can_still_be_checked():
    require_tool("cc")
    library = SAVED / "library-format-1/libaccumulator.a"
    assert tosakit.verify(models.accumulator(), executable=library).verdict == "match"


def kinds(value, path=""):
    """Where a JSON value has what. A list's items share one path, and so do a table's, whose keys are data."""
    if isinstance(value, dict):
        items = [(f"{path}.{key if key.isidentifier() else '*'}", item) for key, item in value.items()]
        return {found for inner, item in items for found in {inner, *kinds(item, inner)}}
    if isinstance(value, list):
        return {found for item in value for found in kinds(item, f"{path}[]")}
    return set() if value is None else {f"{path}: {'float' if type(value) is int else type(value).__name__}"}


@pytest.mark.parametrize("command", COMMANDS)
def test_json_keeps_every_key_and_its_type(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = json.loads((SAVED / f"json-version-1/{command}.json").read_text(encoding="utf-8"))
    assert kinds(saved) - kinds(as_json(command, *COMMANDS[command])) == set()
