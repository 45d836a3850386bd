"""`run --dataset`, a detector's labels, and a device that has only the runtime."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests import models
from tests.commands import as_json, refusal, tosakit
from tests.environment import DIGIT, DIGITS
from tosakit.inputs.data.detections import detections
from tosakit.runtime.abi.signature import TensorSpec

FRAMES = np.float32([[1, 2, 3], [1, 1, 1], [0, 0, 5]])
TOTALS = [[11, 22, 33], [12, 23, 34], [12, 23, 39]]
# The command, where nothing can be imported but the standard library, NumPy and IREE's runtime.
LIGHT = """
import sys
class Light:
    def find_spec(name, *_):
        ours = name.split(".")[0] in ("tosakit", "numpy", *sys.stdlib_module_names) or name.startswith("_")
        if not (ours or name == "iree" or name.startswith("iree._runtime")):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Light)
from tosakit.cli import main
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sum.tflite").write_bytes(models.accumulator())


@pytest.mark.parametrize("batch", [1, 7])
def test_results_are_stacked_in_order(batch, tmp_path):
    levels, model = np.random.default_rng(0).integers(-128, 128, (10, 8), np.int8), models.quantized_dense()
    np.save("x.npy", levels)
    (tmp_path / "m.tflite").write_bytes(model)
    tosakit("run", "m.tflite", "--dataset", "x.npy", "--input-shape", f"levels={batch}x8", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), [models.litert(model)(x[None])[0] for x in levels], strict=True)


def test_results_do_not_replace_an_item(tmp_path):
    (tmp_path / "d").mkdir()
    np.save("d/x.npy", FRAMES[0])
    assert "would become an item" in refusal("run", "sum.tflite", "--dataset", "d", "-o", "d/x.npy")
    np.testing.assert_array_equal(np.load("d/x.npy"), FRAMES[0])


def test_labels_name_the_results_whatever_the_folders_are_called(tmp_path):
    for folder in ("a", "unsorted"):
        (tmp_path / "d" / folder).mkdir(parents=True)
        np.save(f"d/{folder}/x.npy", FRAMES[0])
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    lines = tosakit("run", "sum.tflite", "--dataset", "d", "--labels", "labels.txt").out.splitlines()
    assert [json.loads(line)["top"][0]["label"] for line in lines] == ["c", "c"]


def test_the_state_is_carried_along():
    np.save("x.npy", FRAMES)
    lines = list(map(json.loads, tosakit("run", "sum.tflite", "--dataset", "x.npy").out.splitlines()))
    assert [(line["item"], line["outputs"][0]["values"]) for line in lines] == [
        (f"x.npy[{index}]", total) for index, total in enumerate(TOTALS)
    ]
    tosakit("run", "sum.tflite", "--dataset", "x.npy", "-o", "y.npz")
    assert np.load("y.npz")["total"].tolist() == TOTALS


def test_a_failure_leaves_the_old_output(tmp_path):
    np.save("x.npy", [*FRAMES, [np.nan] * 3])
    (tmp_path / "y.npy").write_text("old")
    assert "x.npy[3]" in refusal("run", "sum.tflite", "--dataset", "x.npy", "-o", "y.npy")
    assert "also an input" in refusal("run", "sum.tflite", "--dataset", "x.npy", "-o", "x.npy")
    assert (tmp_path / "y.npy").read_text() == "old"


@pytest.mark.through_iree
def test_a_light_device_answers_each_frame_on_stdin_as_it_comes():
    tosakit("compile", "sum.tflite")
    command = [sys.executable, "-c", LIGHT, "run", "sum.vmfb"]
    with subprocess.Popen([*command, "--dataset", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for frame, total in zip(FRAMES, TOTALS, strict=True):
            child.stdin.write(frame.tobytes())
            child.stdin.flush()
            assert json.loads(child.stdout.readline())["outputs"][0]["values"] == total
    assert child.returncode == 0
    np.save("x.npy", FRAMES[0])
    subprocess.run([*command, "--input", "x.npy", "-o", "y.npy"], check=True, capture_output=True)
    assert np.load("y.npy").tolist() == TOTALS[0]
    done = subprocess.run([*command[:-1], DIGITS, "--input", DIGIT], capture_output=True, text=True)
    assert done.returncode == 2 and "which is not installed" in done.stderr


BOXES, CLASSES, SCORES = np.arange(12.0).reshape(1, 3, 4), np.array([[0.0, 2, 1]]), np.array([[0.5, 0.75, 0.9]])


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [
        ("abc", [BOXES, CLASSES, SCORES, np.array([2.0])]),
        (["???", *"abc"], [SCORES, BOXES, np.array([2.0]), CLASSES]),
        ("abc", [np.dstack([BOXES, SCORES, CLASSES])[:, :2]]),
    ],
)
def test_a_detectors_outputs_are_found_in_any_order(labels, outputs):
    found = detections(labels, [TensorSpec("y", y.shape, y.dtype) for y in outputs], outputs)
    assert [(each.label, each.score, each.box) for each in found] == [
        ("c", 0.75, (4, 5, 6, 7)),
        ("a", 0.5, (0, 1, 2, 3)),
    ]


@pytest.mark.slow
def test_published_models_name_what_they_see_and_hear(corpus):
    model, inputs = corpus / "models/ssd_mobilenet_v1_uint8.tflite", corpus / "inputs"
    flags = ["--input", inputs / "cats_and_dogs.jpg", "--labels", inputs / "coco_labels.txt"]
    assert {each["label"] for each in as_json("run", model, *flags)["detections"][:4]} == {"cat", "dog"}
    heard = tosakit("run", corpus / "models/yamnet.tflite", "--dataset", inputs / "speech.wav").out.splitlines()
    assert len(heard) > 1 and json.loads(heard[0])["top"][0]["label"] == "Speech"
