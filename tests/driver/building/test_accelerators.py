"""Published models on the built-in devices, with Arm's Vela and LiteRT as judges, and the samples."""

import csv
import runpy
import subprocess
import sys

import pytest

import tosakit
from tests.environment import SAMPLES, require_tool

pytestmark = pytest.mark.slow


def vela_cycles(model, device, folder):
    command = [require_tool("vela"), model, "--accelerator-config", device, "--output-dir", folder]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    (summary,) = folder.glob("*summary*.csv")
    return float(next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"])


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("mlperf_kws_int8", "ethos-u55-128"),
        ("mlperf_resnet_int8", "ethos-u85-256"),
        ("mww_vad_v2", "ethos-u55-128"),
        ("ambiq_speaker_id_int16", "ethos-u55-128"),
        ("coral_mobilenet_v2_int8", "ethos-u85-256"),
    ],
)
def test_vela_does_as_well_with_our_part_as_with_the_tflite(name, device, corpus, tmp_path):
    model = corpus / "models" / f"{name}.tflite"
    split = tosakit.partition(model, device)
    split.export(tmp_path)
    assert [part.name for part in split.parts] == ["npu0"]
    cycles = vela_cycles(tmp_path / "npu0.tosa", device, tmp_path / "ours")
    assert cycles <= 1.1 * vela_cycles(model, device, tmp_path / "theirs")
    assert 1 / 1.5 < tosakit.cost(model, device=device).cycles / cycles < 1.5
    allowed = {drift.output: drift.allow for drift in split.drift}
    for check in tosakit.verify(model, executable=tosakit.compile(split)).outputs:
        assert check.error <= allowed.get(check.name, 0)


def test_a_torch_cnn_reaches_a_command_stream_without_tensorflow(tmp_path):
    require_tool("vela")
    script = "import runpy, sys; sys.modules['tensorflow'] = None; del sys.argv[0]\n"
    script += "runpy.run_path(sys.argv[0], {}, '__main__')"
    command = [sys.executable, "-c", script, SAMPLES / "torch_to_vela.py", tmp_path]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "host" not in out and "bytes of commands" in out
    assert float(out.partition("as PyTorch for ")[2].partition("%")[0]) >= 97


def test_the_made_up_accelerator_runs_a_residual_network(corpus, capsys):
    sample = runpy.run_path(str(SAMPLES / "toy_accelerator.py"))
    assert sample["main"]([corpus / "models/mlperf_resnet_int8.tflite"]) == 0
    out = capsys.readouterr().out
    assert "Matches LiteRT" in out and "CONV_2D in layer" not in out and "ADD in layer" not in out
