"""Finding the rewrite that changes the numbers, extracting layers, and shrinking a model that fails."""

import shlex
import sys

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.building import build, run
from tests.environment import DIGITS
from tests.passes.harness import floats, ops_of
from tests.passes.interpreter import interpret
from tosakit.passes import Module, module_pass, rewrite, rule, tosa
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import MismatchError

X = floats(1, 6, 6, 2)
FAULTS = """
from tosakit.passes import rule, tosa

@rule("tosa.conv2d", once=True)
def shift_padding(op):
    return tosa.rebuild(op, pad=(2, 0, 1, 1) if op.origin.layer == "blocks.2.conv" else op.attrs["pad"])

@rule("tosa.add")
def stumble(op):
    if (before := op.operands[0].producer) and before.origin.layer == "blocks.1.relu":
        raise KeyError("residual")
"""


def network(x):
    for block in range(4):
        with tosa.Origin(f"blocks.{block}.conv", "CONV", 3 * block).location():
            y = tosa.conv2d(x, floats(2, 3, 3, 2, seed=block) / 4, pad=1)
        with tosa.Origin(f"blocks.{block}.relu", "RELU", 3 * block + 1).location():
            y = tosa.clamp(y, 0)
        with tosa.Origin(f"blocks.{block}.add", "ADD", 3 * block + 2).location():
            x = y + x
    return x


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build(network, X).save("net.mlir")
    (tmp_path / "faults.py").write_text(FAULTS)
    return tmp_path


def rebuilt_wrongly_in_block_2(op):
    return tosa.rebuild(op, min_val=-1.0 if op.origin.layer == "blocks.2.relu" else 0.0)


@module_pass
def every_relu(module):
    for op in [op for op in module.walk() if op.name == "tosa.clamp"]:
        rewrite(op, rebuilt_wrongly_in_block_2)


@pytest.mark.parametrize("step", [rule("tosa.clamp", once=True)(rebuilt_wrongly_in_block_2), every_relu], ids=str)
def test_verify_each_names_the_one_rewrite(step):
    culprit = rf"rewrite 3 of 4: {step.name} on tosa.clamp of RELU in layer 'blocks.2.relu'"
    with pytest.raises(MismatchError, match=culprit):
        tosakit.optimize(build(network, X), step, verify_each=True)


def test_verify_each_with_a_tolerance_and_a_data_set(files):
    (files / "cap.py").write_text(
        FAULTS + '@rule("tosa.abs")\ndef cap(op):\n    return tosa.clamp(*op.operands, 0, 99)'
    )
    build(abs, np.zeros(2, np.float32)).save("m.mlir")
    np.save("data.npy", np.float32([[1, 2], [3, 100], [5, 6]]))
    command = ["import", "m.mlir", "--plugin", "cap.py", "--passes", "cap", "--dataset", "data.npy"]
    errors = commands.tosakit(*command, "--verify-each", "--tolerance", "0.005", status=1).err
    assert "data.npy[1], the output 'output_0' is off by up to 1," in errors
    commands.tosakit(*command, "--verify-each", "--tolerance", "0.02")
    assert "--dataset is only for --verify-each" in commands.refusal("compile", *command[1:])
    with pytest.raises(tosakit.Error, match="not -1"):
        tosakit.optimize(build(abs, X), verify_each=True, tolerance=-1)


def test_extracted_parts_in_a_row_give_the_whole():
    module = build(network, X)
    head, middle = tosakit.extract(module, last="blocks.0"), tosakit.extract(module, "blocks.1", "blocks.2.add")
    tail = tosakit.extract(module, "blocks.3")
    assert ops_of(middle) == {"conv2d": 2, "clamp": 2, "add": 2}
    assert [spec.name for spec in middle.signatures[0].inputs] == ["blocks.0.add"]
    np.testing.assert_array_equal(interpret(tail, *interpret(middle, *interpret(head, X))), interpret(module, X))


def test_what_a_part_reads_from_aside_becomes_an_input():
    part = tosakit.extract(build(network, X), "blocks.1.relu", ["blocks.1.add", "blocks.1.relu"])
    assert [spec.name for spec in part.signatures[0].inputs] == ["blocks.0.add", "blocks.1.conv"]
    assert [spec.name for spec in part.signatures[0].outputs] == ["blocks.1.add", "blocks.1.relu"]


def test_a_variable_stays_state_only_in_a_part_that_computes_it():
    module = Module()
    total = module.variable("total", np.zeros(1, np.float32))
    with module.function("main", []) as function:
        with tosa.Origin("step", "ADD", 0).location():
            y = total.read() + 1
        with tosa.Origin("store", "MUL", 1).location():
            total.write(z := y * 2)
        function.returns([z])
    whole = tosakit.compile(tosakit.extract(module, "step", "store"))
    assert [whole().item() for _ in range(3)] == [2, 6, 14]
    assert interpret(tosakit.extract(module, last="step"), np.float32([5])) == [6]


def test_a_streaming_layer_keeps_the_side_branch_that_updates_its_state():
    module = Module()
    history = module.variable("history", np.zeros(2, np.float32))
    with module.function("main", [TensorSpec("x", (1,), np.float32)]) as function:
        with tosa.Origin("window", "CONCAT", 0).location():
            window = tosa.concat([history.read(), *function.arguments], 0)
        with tosa.Origin("shift", "SLICE", 1).location():
            history.write(window[1:])
        with tosa.Origin("sum", "SUM", 2).location():
            function.returns([tosa.reduce_sum(window, 0)])
    part = tosakit.extract(module, last="sum")
    assert (part.signatures[0].inputs, ops_of(part)) == (module.signatures[0].inputs, ops_of(module))


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ((), (), "name the first layer"),
        ("blocks.1.cnv", (), "did you mean 'blocks.1.conv'"),
        ("block", (), "no layer called 'block'"),
        ("blocks.2", "blocks.1", "wrong way round"),
    ],
)
def test_layers_that_cannot_be_extracted(first, last, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.extract(build(network, X), first, last)


def test_the_extract_command_saves_what_reaches_the_part(files):
    np.save("x.npy", digit := floats(*tosakit.load(DIGITS).signatures[0].inputs[0].shape))
    flags = ["--from", "digits/conv2", "--input", "x.npy", "--save-inputs", "in.npz", "-o", "tail.mlirbc"]
    commands.tosakit("extract", DIGITS, *flags)
    commands.tosakit("run", "tail.mlirbc", "--input", "in.npz", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), run(tosakit.load(DIGITS), digit)[0], atol=1e-5)


def reduced(*flags):
    result = commands.as_json("reduce", *flags, "-o", "small.mlir")
    return [row["source"].split("'")[1] for row in result["ops"]], result["failure"]


@pytest.mark.slow
def test_reduce_finds_a_wrong_padding_and_the_saved_case_shows_it(files):
    passes = ["--plugin", "faults.py", "--passes", "default,shift-padding"]
    layers, failure = reduced("net.mlir", *passes)
    assert (layers, "the passes change the numbers" in failure) == (["blocks.2.conv"], True)
    (saved,) = np.load("small.npz").values()
    assert saved.min() < 0 < saved.max() and saved.shape == X.shape
    commands.tosakit("run", "small.mlir", "--input", "small.npz", *passes, "--verify-each", status=1)


def test_reduce_keeps_every_op_that_an_error_takes(files):
    layers, failure = reduced("net.mlir", "--plugin", "faults.py", "--passes", "stumble")
    assert (layers, "KeyError: 'residual'" in failure) == (["blocks.1.relu", "blocks.1.add"], True)


def test_reduce_finds_what_the_back_end_refuses(files):
    def body(x):
        with tosa.Origin("odd", "MINE", 20).location():
            (x,) = tosa.custom("no_such_op", [tosa.exp(x)], [(x.shape, x.dtype)])
        return network(x)

    build(body, X).save("odd.mlir")
    layers, failure = reduced("odd.mlir")
    assert (layers, "no_such_op" in failure) == (["odd"], True)


def test_reduce_holds_to_the_way_in_which_a_command_fails(files):
    (files / "tool.py").write_text(
        "import sys\ntext = open(sys.argv[1]).read()\nsys.exit(3 if 'RELU#1\"' in text and 'CONV#9' in text else 4)"
    )
    command = shlex.join([sys.executable, "-S", "tool.py", "{model}"])
    layers, failure = reduced("net.mlir", "--command", command)
    assert (layers, failure) == (["blocks.0.relu", "blocks.3.conv"], "the command exits with 3")
    errors = commands.refusal("reduce", "net.mlir", "--command", command, "--expect", "oops", "-o", "none.mlir")
    assert "nothing to shrink" in errors and not (files / "none.mlir").exists()
