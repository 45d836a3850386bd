"""Each command: what it prints, what it writes, and its exit status."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests import models
from tests.commands import as_json, refusal, tosakit
from tests.environment import DIGIT, DIGITS, SAMPLES
from tosakit import load, load_executable
from tosakit.cli import COMMANDS, main

WRONG_RULE = ["--plugin", SAMPLES / "wrong_rule.py", "--passes", "default,skip-relu"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scores():
    return models.litert(DIGITS.read_bytes())(np.load(DIGIT))[0]


def written(name, contents):
    with open(name, "wb") as file:
        file.write(contents)
    return name


def test_help_loads_nothing_heavy():
    script = (
        "import contextlib, sys\n"
        "from tosakit.cli import COMMANDS, main\n"
        "for words in [['--help'], ['--version'], *([name, '--help'] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): main(words)\n"
        "print({'numpy', 'iree', 'ai_edge_litert', 'PIL', 'sympy', 'llvmlite'} & set(sys.modules))"
    )
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(f"usage: tosakit {name} " in text for name in COMMANDS)
    assert "\niree-base-compiler 3." in text
    assert text.endswith("\nset()\n")


def test_compile_names_its_output_after_the_model(scores):
    assert "main(image: float32[1, 8, 8, 1]) -> " in tosakit("compile", DIGITS).out
    np.testing.assert_allclose(load_executable("digits.vmfb")(np.load(DIGIT)), scores, atol=1e-5)
    result = as_json("compile", DIGITS, "-o", "other.vmfb")
    assert (result["output"], result["bytes"]) == ("other.vmfb", os.path.getsize("other.vmfb"))
    assert result["signatures"][0]["inputs"][0]["shape"] == [1, 8, 8, 1]


def test_import_runs_passes_only_when_asked():
    assert tosakit("import", DIGITS).out == f"{load(DIGITS)}\n"
    assert "tosa.matmul" in str(load(DIGITS))
    assert as_json("import", DIGITS, "--passes", "default", "-o", "m.mlirbc")["bytes"] == os.path.getsize("m.mlirbc")
    assert "tosa.matmul" not in str(load("m.mlirbc"))


def test_run_takes_a_model_or_what_it_compiled_to(scores):
    tosakit("compile", DIGITS)
    tosakit("run", DIGITS, "--input", DIGIT, "-o", "out.npz")
    tosakit("run", "digits.vmfb", "--input", f"image={DIGIT}", "-o", "out.npy")
    [printed] = as_json("run", "digits.vmfb", "--input", DIGIT)["outputs"]
    for got in (np.load("out.npz")["Identity"], np.load("out.npy"), printed["values"]):
        np.testing.assert_allclose(got, scores, atol=1e-5)
    assert tosakit("run", "digits.vmfb", "--input", DIGIT).out.startswith("Identity: float32[1, 10]\n")


def test_json_has_null_for_what_is_not_a_number():
    model = written("m.tflite", models.accumulator())
    np.save("x.npy", np.float32([np.nan, np.inf, 1]))
    assert as_json("run", model, "--input", "x.npy")["outputs"][0]["values"] == [None, None, 31]


def test_a_signature_is_chosen_before_or_after_compiling():
    model = written("m.tflite", models.accumulator())
    np.save("x.npy", np.float32([2]))
    tosakit("compile", model)
    for source in (model, "m.vmfb"):
        [output] = as_json("run", source, "--signature", "scaled", "--input", "x.npy")["outputs"]
        assert (output["name"], output["values"]) == ("product", [20, 40, 60])
        assert "'add', 'scaled'" in refusal("run", source, "--signature", "other", "--input", "x.npy")


def test_another_batch_is_another_input_shape():
    model, levels = written("m.tflite", models.quantized_dense()), np.arange(24, dtype=np.int8).reshape(3, 8)
    np.save("x.npy", levels)
    assert "give --input-shape levels=3x8" in refusal("run", model, "--input", "x.npy")
    tosakit("run", model, "--input", "x.npy", "--input-shape", "levels=3x8", "-o", "y.npy")
    expected = [models.litert(models.quantized_dense())(row[None])[0][0] for row in levels]
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    assert as_json("verify", model, "--input-shape", "levels=3x8")["outputs"][0]["type"] == "int8[3, 6]"


def test_verify_agrees():
    assert tosakit("verify", DIGITS).out.endswith("Matches LiteRT (reference kernels) over 3 calls.\n")
    result = as_json("verify", DIGITS, "--input", DIGIT, "--reference", "optimized")
    assert (result["ok"], result["verdict"], result["calls"]) == (True, "match", 1)
    assert result["reference"] == "LiteRT (optimized kernels)"


def test_verify_finds_the_layer_that_a_wrong_rule_changed():
    result = as_json("verify", DIGITS, *WRONG_RULE, "--layers", status=1)
    assert (result["ok"], result["verdict"], result["first_divergence"]["op"]) == (False, "differs", "MAX_POOL_2D")
    assert "Differs from LiteRT" in tosakit("verify", DIGITS, *WRONG_RULE, status=1).out
    tosakit("verify", DIGITS, *WRONG_RULE, "--tolerance", 100)


def test_bench_times_both_engines_on_the_threads_asked_for():
    model = written("m.tflite", models.convolutions())
    result = as_json("bench", model, "--threads", 3, "--seconds", 0.05)
    for side in ("compiled", "reference"):
        assert result[side]["threads"] == 3
        assert result[side]["median"] > 0 and result[side]["calls"] >= 3
    assert result["reference"]["name"] == "LiteRT (xnnpack kernels)" and result["ratio"] > 0
    tosakit("compile", model, "--threads", 3)
    alone = as_json("bench", "m.vmfb", "--threads", 1, "--seconds", 0.05)
    assert (alone["compiled"]["threads"], alone["reference"], alone["ratio"]) == (1, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["convert"], "invalid choice"),
        (["compile", "absent.tflite"], "cannot read absent.tflite: No such file"),
        (["compile", "."], "a folder with no saved_model.pb"),
        (["compile", DIGIT], "a NumPy array"),
        (["compile", DIGITS, "--target", "z80"], "choose from host, x86-64-v2"),
        (["compile", DIGITS, "--target", "vulkan:mali"], "use the target 'vulkan'"),
        (["compile", DIGITS, "--target", "cuda:"], "as in cuda:sm_70"),
        (["compile", DIGITS, "--target", "aarch64", "--tune", 1], "needs the default target"),
        (["compile", DIGITS, "--threads", 0], "not a positive integer"),
        (["compile", DIGITS, "--threads", 1000], "from 1 to 256"),
        (["compile", DIGITS, "--passes", "fold-reshape"], "did you mean fold-reshapes?"),
        (["compile", DIGITS, "--plugin", "absent.py"], "cannot read the plugin"),
        (["compile", DIGITS, "--input-shape", "8x8"], "NAME=8x224x224x3"),
        (["compile", DIGITS, "--input-shape", "x=1x8x8x1"], "no input 'x'; it has 'image'"),
        (["compile", DIGITS, "-o", "absent/m.vmfb"], "its folder does not exist"),
        (["compile", DIGITS, "-o", "."], "it is a folder"),
        (["compile", DIGITS, "-o", "m.tflite"], "compile writes a .vmfb"),
        (["import", DIGITS, "--json"], "name a file with -o"),
        (["import", DIGITS, "-o", "m.txt"], ".mlir"),
        (["run", DIGITS], "'image' is missing"),
        (["run", DIGITS, "--input", "absent.npy"], "no such file"),
        (["run", DIGITS, "--input", DIGIT, "-o", "out.txt"], "a .npz holds any number"),
        (["verify", DIGITS, "--tolerance", "nan"], "a share of an output's extent"),
        (["bench", DIGITS, "--seconds", "inf"], "not a positive number"),
    ],
)
def test_bad_usage_is_refused_and_writes_nothing(arguments, message):
    assert message in refusal(*arguments)
    assert os.listdir() == []


@pytest.mark.parametrize("command", ["compile", "import", "verify", "cost", "compare", "check"])
def test_a_compiled_module_is_not_a_model(command):
    tosakit("compile", DIGITS, "-o", "m.vmfb")
    assert "already compiled" in refusal(command, "m.vmfb", *["-o", "again.vmfb"] * (command == "compile"))


@pytest.mark.parametrize("flag", [("--target", "aarch64"), ("--passes", "none"), ("--input-shape", "image=2x8x8x1")])
def test_a_flag_that_a_compiled_module_cannot_honour_is_refused(flag):
    tosakit("compile", DIGITS)
    assert "already compiled" in refusal("run", "digits.vmfb", "--input", DIGIT, *flag)


def test_an_unsupported_model_is_refused_by_name():
    assert "Mystery" in refusal("compile", written("m.tflite", models.custom("Mystery")))
    assert os.listdir() == ["m.tflite"]


def test_a_fault_of_ours_is_not_taken_for_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr("tosakit.inputs.models.sources.Source.load", lambda _: 1 / 0)
    assert main(["import", str(DIGITS)]) == 2
    assert "a fault in tosakit" in capsys.readouterr().err


def test_a_reader_that_leaves_early_gets_no_complaint():
    command = [sys.executable, "-m", "tosakit", "import", DIGITS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(10)
        child.stdout.close()
        assert b"Error" not in child.stderr.read()
    assert child.returncode == 141


@pytest.mark.parametrize(
    ("photo", "label", "place"), [("burger.jpg", "cheeseburger", 0), ("grace_hopper.bmp", "military uniform", 1)]
)
def test_photographs_are_labelled_as_by_litert(corpus, photo, label, place):
    """This small model puts "suit" before the uniform, in LiteRT too, unless the resizing is nearest-neighbour."""
    model, photo = corpus / "models/mobilenet_v1_025_f32.tflite", corpus / "inputs" / photo
    flags = ["--normalize", "signed", "--labels", corpus / "inputs/imagenet_labels.txt"]
    top = as_json("run", model, "--input", photo, *flags)["top"]
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((224, 224)), np.float32)
    [[expected]] = models.litert(model.read_bytes())(pixels[None] / 127.5 - 1)
    assert [guess["index"] for guess in top] == np.argsort(-expected)[:5].tolist()
    assert top[place]["label"] == label
