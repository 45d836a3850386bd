"""Arm's validator, reference model and converter, on published models."""

import subprocess

import numpy as np
import pytest

import tosakit
from tests.building import run
from tests.compiler.formats.arm import reference_outputs, rejections
from tests.environment import require_tool
from tosakit.compiler.formats.conformance import check
from tosakit.compiler.frameworks.litert.reference import LiteRTReference
from tosakit.measuring.differences import difference
from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.samples import random_inputs

pytestmark = pytest.mark.slow

OUTSIDE_TOSA = {
    "coral_deeplabv3_dm05_uint8",  # an int64 output
    "ssd_mobilenet_v1_uint8",  # non-max suppression
    *("tflm_dtln_int8", "tflm_keyword_svdf", "tflm_micro_speech_lstm", "tflm_mnist_lstm_int8"),  # int16 state
}
MLPERF = ["ad_f32", "ad_int8", "kws_hybrid", "kws_int8", "resnet_f32", "resnet_int8", "vww_f32", "vww_int8"]


def test_the_validator_accepts_every_model_that_check_does_not_flag(corpus, tmp_path):
    """It is given only the profiles and extensions that `check` asks for."""
    flagged, rejected, accepted = set(), {}, set()
    for path in sorted(corpus.glob("models/*.tflite")):
        try:
            imported = tosakit.load(path)
        except UnsupportedError:
            continue
        for module in (imported, tosakit.optimize(imported)):
            result = check(module)
            module.save(tmp_path / "model.mlirbc")
            if result.violations:
                flagged.add(path.stem)
            elif errors := rejections(tmp_path / "model.mlirbc", result.profiles, result.extensions):
                rejected[path.stem] = errors[0]
            else:
                accepted.add(path.stem)
    assert rejected == {}
    assert flagged == OUTSIDE_TOSA
    assert len(accepted) >= 30


@pytest.mark.parametrize("name", MLPERF)
def test_the_reference_model_gives_our_results(name, corpus, tmp_path):
    module = tosakit.optimize(tosakit.load(corpus / "models" / f"mlperf_{name}.tflite"))
    inputs = random_inputs(module.signatures[0])
    [ours], [theirs] = run(module, *inputs), reference_outputs(module, inputs, tmp_path)
    assert np.ptp(theirs.astype(float)) > 0
    assert difference(ours, theirs).agrees


@pytest.mark.parametrize("name", ["mobilenet_v1_025_f32", "coral_mobilenet_v2_int8"])
def test_the_converter_s_text_matches_litert(name, corpus, tmp_path):
    model, text = corpus / "models" / f"{name}.tflite", tmp_path / "model.mlir"
    subprocess.run([require_tool("tosa-converter-for-tflite"), model, "--text", "-o", text], check=True)
    executable = tosakit.compile(text, threads=1)
    inputs = random_inputs(executable)
    [expected] = LiteRTReference(model.read_bytes())(*inputs)
    assert np.ptp(expected) > 0
    assert difference(executable(*inputs), expected).agrees
