"""`verify` tells rounding from a fault, goes through a data set, and checks the file that is shipped."""

import os

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests import models
from tests.building import build
from tests.commands import as_json, refusal
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input
from tests.environment import DIGITS, require_tool, unavailable
from tosakit.compiler.frontends import tflite
from tosakit.passes import rule, tosa
from tosakit.runtime.base.errors import RunError


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Device:
    """What a user's simulator looks like to `verify`."""

    def __init__(self, module, function):
        self.inputs, self.outputs, self._function = module.signatures[0].inputs, module.signatures[0].outputs, function

    def __call__(self, *arrays):
        return self._function(*arrays)


def scaled(factors):
    graph = Graph()
    x = Input(models.uniform(len(factors), 16))
    return graph.returns(graph.op("MUL", [x, np.float32(factors)[:, None]], options=schema.MulOptionsT())).to_bytes()


def cancelling(offset=0, large=3e4):
    """(x + 30000) - 30000, of which float32 keeps three digits."""
    graph, large = Graph(), np.float32([large])
    y = graph.op("ADD", [Input(models.uniform(64)), large], options=schema.AddOptionsT())
    y = graph.op("SUB", [y, large], options=schema.SubOptionsT())
    return graph.returns(graph.op("ADD", [y, np.float32([offset])], options=schema.AddOptionsT())).to_bytes()


@pytest.mark.parametrize(("error", "verdict"), [(0, "close"), (0.004, "close"), (0.05, "differs")])
def test_float32_itself_raises_no_alarm(error, verdict):
    model = cancelling()
    result = tosakit.verify(model, executable=Device(tosakit.load(model), lambda x: x + np.float32(error)))
    [check] = result.outputs
    assert (result.verdict, check.float64_error) == (verdict, pytest.approx(error, abs=1e-6))
    assert 5e-4 < check.reference_float64_error < 1e-3
    assert f"so {'tosakit' if error else result.reference} is further off" in str(result)


def test_a_fault_of_the_import_is_not_excused_by_its_own_float64(monkeypatch):
    right, wrong, import_model = scaled([1, 1]), scaled([1, 1.0005]), tflite.import_model
    monkeypatch.setattr(tflite, "import_model", lambda _, options: import_model(wrong, options))
    assert tosakit.verify(right).verdict == "differs"


def test_a_fault_of_the_import_is_not_excused_by_a_model_that_rounds_much(monkeypatch):
    """The wrong model's own float64 would be its judge, and its float32 would explain the distance from LiteRT."""
    right, wrong, import_model = cancelling(0), cancelling(0.01, large=3e5), tflite.import_model
    monkeypatch.setattr(tflite, "import_model", lambda _, options: import_model(wrong, options))
    [check] = tosakit.verify(right).outputs
    assert check.verdict == "differs" and check.reference_float64_error < 1e-3 < check.float64_error


def test_a_fault_at_one_short_length_is_found():
    @rule("tosa.select")
    def drop_mask(op):
        return op.operands[1]

    graph = Graph()
    x = graph.tensor(Input(models.uniform(2, 3)), "x")
    model = graph.returns(graph.op("REDUCE_MAX", [graph.op("NEG", [graph.op("ABS", [x])]), [1]])).to_bytes()
    shaping = {"dims": {"x": ("_", "n")}, "sizes": {"n": [9]}, "pad": ["n"]}
    result = tosakit.verify(model, **shaping)
    assert (result.verdict, result.calls) == ("match", 12)
    assert tosakit.verify(model, **shaping, passes=[drop_mask]).verdict == "differs"


def test_scores_are_not_judged_by_the_size_of_boxes():
    factors = [640, 640, 1, 0.5]
    model, nudge = scaled(factors), np.float32([[0], [0], [0], [0.002]])
    assert tosakit.verify(model).verdict == "match"
    result = tosakit.verify(
        model, executable=Device(tosakit.load(model), lambda x: x * np.float32([factors]).T + nudge)
    )
    assert (result.verdict, result.outputs[0].part) == ("differs", "2 small slices along axis 0")


@pytest.mark.slow
def test_torch_is_its_own_float64():
    import torch

    def model(x):
        return (x + 30000) - 30000

    example = torch.from_numpy(models.uniform(64))
    result = tosakit.verify(model, example, executable=Device(tosakit.load(model, example), lambda x: x))
    assert result.verdict == "close" and "PyTorch is further off" in str(result)


def test_a_data_set_finds_the_one_item_that_differs():
    @rule("tosa.abs")
    def drop_abs(op):
        return op.operands[0]

    items = np.ones((40, 3), np.float32)
    items[33, 1] = -1
    result = tosakit.verify(build(tosa.abs, items[0]), passes=[drop_abs], dataset=items)
    assert (result.verdict, result.calls, result.worst_item) == ("differs", 40, "item 33")


def test_a_data_set_carries_the_state():
    model = models.accumulator()
    items, forgetful = np.ones((20, 3), np.float32), Device(tosakit.load(model), lambda x: x + np.float32([10, 20, 30]))
    assert tosakit.verify(model, dataset=items).verdict == "match"
    assert tosakit.verify(model, dataset=items, executable=forgetful).outputs[0].error == 19


def test_a_full_cache_ends_the_calls_that_were_made_up():
    model, calls = models.accumulator(), []

    def add_once(x):
        calls.append(x)
        if len(calls) > 1:
            raise RunError("the cache is full")
        return x + np.float32([10, 20, 30])

    result = tosakit.verify(model, executable=Device(tosakit.load(model), add_once))
    assert (result.verdict, result.calls) == ("match", 1)
    assert "only 1 of 3 calls in a row were checked, since the cache is full" in result.warnings


def test_every_size_is_checked_and_several_lengths():
    shaping = {"dims": {"levels": ("n", "_")}, "sizes": {"n": [1, 4]}, "pad": ["n"]}
    assert tosakit.verify(models.quantized_dense(), **shaping).calls == 12
    levels = np.ones((3, 8), np.int8)
    assert tosakit.verify(models.quantized_dense(), **shaping, inputs=levels).outputs[0].type == "int8[3, 6]"
    assert "at levels[3, 8]" in str(tosakit.benchmark(models.quantized_dense(), **shaping, inputs=levels, seconds=0.02))


def test_the_very_file_is_checked(tmp_path):
    (tmp_path / "m.tflite").write_bytes(scaled([1, 2]))
    tosakit.compile(scaled([1, 2])).save("right.vmfb")
    tosakit.compile(scaled([1, 3])).save("stale.vmfb")
    assert as_json("verify", "m.tflite", "--executable", "right.vmfb")["verdict"] == "match"
    assert as_json("verify", "m.tflite", "--executable", "stale.vmfb", status=1)["verdict"] == "differs"
    assert "takes image" in refusal("verify", DIGITS, "--executable", "right.vmfb")
    assert "are fixed" in refusal("verify", "m.tflite", "--executable", "right.vmfb", "--backend", "iree")


def test_aarch64_is_checked_under_qemu(monkeypatch):
    require_tool("qemu-aarch64")
    if "TOSAKIT_AARCH64_RUN_MODULE" not in os.environ:
        unavailable("set TOSAKIT_AARCH64_RUN_MODULE to IREE's iree-run-module for AArch64")
    assert tosakit.verify(models.quantized_dense(), target="aarch64+dotprod", threads=1).verdict == "match"
    tosakit.compile(scaled([1, 3]), target="aarch64").save("arm.vmfb")
    assert tosakit.verify(scaled([1, 2]), executable="arm.vmfb").verdict == "differs"
    for variable, remedy in (("TOSAKIT_AARCH64_RUN_MODULE", "pip install"), ("PATH", "apt install qemu-user")):
        monkeypatch.setenv(variable, "")
        with pytest.raises(tosakit.Error, match=remedy):
            tosakit.verify(scaled([1, 3]), executable="arm.vmfb")
