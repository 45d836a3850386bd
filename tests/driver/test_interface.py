"""The functions of `tosakit`, called as the manual has them, and what `verify` makes of a difference."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests import models
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input
from tests.environment import DIGIT, DIGITS, require_tool
from tosakit.passes import rule, tosa


@rule("tosa.identity")
def drop_identity(op):
    return op.operands[0]


@pytest.mark.parametrize(
    ("function", "first", "defaults"),
    [
        ("load", "source", {"example_inputs": None, "input_shapes": None, "signature": None, "gradients": False}),
        ("optimize", "module", {"passes": "default"}),
        (
            "compile",
            "source",
            {"example_inputs": None, "passes": "default", "target": "host", "backend": "tuned", "threads": None},
        ),
        ("cost", "source", {"by": "source"}),
    ],
)
def test_positional_arguments_and_their_defaults(function, first, defaults):
    parameters = inspect.signature(getattr(tosakit, function)).parameters.values()
    found = [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert found == [(first, inspect.Parameter.empty), *defaults.items()]


@pytest.mark.parametrize("suffixes", [(".mlir", ".mlirbc"), (".tosa",)], ids=" ".join)
def test_the_whole_way_step_by_step(suffixes, tmp_path):
    if ".tosa" in suffixes:
        require_tool("tosa-opt")
    image = np.load(DIGIT)
    [expected] = models.litert(DIGITS.read_bytes())(image)
    literal = tosakit.load(str(DIGITS))
    text = str(literal)
    assert text == str(tosakit.load(DIGITS.read_bytes()))

    module = tosakit.optimize(literal, passes=["matmul-to-conv2d", drop_identity, "fold-reshapes"])
    assert str(module) == str(tosakit.optimize(literal, "matmul-to-conv2d,fold-reshapes")) != text
    for suffix in suffixes:
        module.save(tmp_path / f"m{suffix}")
        assert tosakit.load(tmp_path / f"m{suffix}").signatures[0].inputs[0].shape == image.shape

    executable = tosakit.compile(literal, None, "default", "host", "tuned", 1)
    assert str(literal) == text
    executable.reset()
    executable.save(str(tmp_path / "m.vmfb"))
    for got in (executable(image), tosakit.load_executable(str(tmp_path / "m.vmfb"))(image=image)):
        assert type(got) is np.ndarray
        np.testing.assert_allclose(got, expected, atol=1e-5)

    cost = tosakit.cost(literal, by="source")
    assert min(cost.flops, cost.bytes_read, cost.bytes_written, len(cost.rows)) > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tosakit.load(None), "of type NoneType"),
        (lambda: tosakit.load(np.ones(2)), "of type ndarray"),
        (lambda: tosakit.load("a\0b.tflite"), "cannot read"),
        (lambda: tosakit.load(DIGITS, input_shapes=[1, 8, 8, 1]), "maps names to positive sizes"),
        (lambda: tosakit.load(DIGITS, input_shapes={"image": (-1, 8, 8, 1)}), "maps names to positive sizes"),
        (lambda: tosakit.load(DIGITS, gradients=True), "needs a PyTorch model"),
        (lambda: tosakit.load(tosakit.load(DIGITS), signature="main"), "already imported"),
        (lambda: tosakit.load("module {\n}"), "save MLIR text"),
        (lambda: tosakit.compile(DIGITS, "none"), "second argument is example_inputs"),
        (lambda: tosakit.compile(DIGITS, np.ones((4, 8, 8, 1))), "give input_shapes"),
        (lambda: tosakit.compile(DIGITS, backend="fast"), "'tuned' or 'iree'"),
        (lambda: tosakit.compile(DIGITS, threads=1.5), "whole number"),
        (lambda: tosakit.compile(DIGITS, tune=-1), "number of seconds"),
        (lambda: tosakit.compile(tosakit.Module()), "no public function"),
        (lambda: tosakit.load_executable("absent.vmfb"), "No such file"),
        (lambda: tosakit.load_executable(None), "a path"),
        (lambda: tosakit.compile(DIGITS).save(Path("absent", "m.vmfb")), "cannot write"),
        (lambda: tosakit.verify(DIGITS, reference="gpu"), "choose from reference"),
        (lambda: tosakit.verify(tosakit.load(DIGITS), passes="none", backend="iree"), "compare it with itself"),
        (lambda: tosakit.benchmark(DIGITS, seconds=0), "positive number of seconds"),
    ],
)
def test_a_mistake_raises_our_own_error(call, message):
    with pytest.raises(tosakit.Error, match=message):
        call()


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tosakit.inputs.models.frontends._is_installed", lambda _: False)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(tosakit.Error, match=r'needs keras and tensorflow.*pip install "\.\[keras\]"'):
        tosakit.load(tmp_path)


def test_one_step_in_an_integer_model_is_a_difference():
    @rule("tosa.rescale")
    def one_too_high(op):
        if op.operands[-1].constant.item() == 7:
            return tosa.rebuild(op, [*op.operands[:-1], tosa.const([8], np.int8)])
        return None

    assert tosakit.verify(models.quantized_dense()).verdict == "match"
    result = tosakit.verify(models.quantized_dense(), passes=[one_too_high])
    assert not result and (result.verdict, result.outputs[0].error) == ("differs", 1)


def test_tosa_is_checked_against_plain_iree():
    @rule("tosa.abs")
    def drop_abs(op):
        return op.operands[0]

    graph = Graph()
    module = tosakit.load(graph.returns(graph.op("ABS", [Input(models.uniform(9))])).to_bytes())
    assert tosakit.verify(module).reference == "IREE's own kernels, with no passes"
    assert not tosakit.verify(module, passes=[drop_abs])
    assert tosakit.verify(module, passes=[drop_abs], inputs=np.arange(9.0))


def test_agreement_on_constant_outputs_comes_with_a_warning():
    graph = Graph()
    graph.returns(graph.op("MUL", [Input(models.uniform(4)), np.zeros(4, np.float32)], options=schema.MulOptionsT()))
    result = tosakit.verify(graph.to_bytes())
    assert result and "proves little" in result.warnings[0]
