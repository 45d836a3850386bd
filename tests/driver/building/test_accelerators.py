"""Published models on the built-in devices, with Arm's Vela and LiteRT as judges, and the samples."""

import csv
import runpy
import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.environment import SAMPLES, require_tool
from tests.passes.harness import ints
from tests.passes.quantization.quantizing import decibels
from tosakit.compiler import tosa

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


def narrowed(sums):
    return tosa.rescale(sums, 1 << 30, 40, np.int8)


AT_THE_LIMITS = {  # a layer, the shape of its input, and the smaller of the devices that run it
    "depthwise, stride 3": (
        lambda x: narrowed(tosa.depthwise_conv2d(x, ints(3, 3, 8, 1), stride=3)),
        (1, 9, 9, 8),
        "55",
    ),
    "depthwise, stride 4": (
        lambda x: narrowed(tosa.depthwise_conv2d(x, ints(4, 4, 8, 1), stride=4)),
        (1, 8, 8, 8),
        "85",
    ),
    "patches": (lambda x: narrowed(tosa.conv2d(x, ints(8, 4, 4, 8), stride=4)), (1, 8, 8, 8), "55"),
    "dilated": (lambda x: narrowed(tosa.conv2d(x, ints(8, 3, 3, 8), stride=4, dilation=2)), (1, 9, 9, 8), "85"),
    "65,536 channels": (lambda x: narrowed(tosa.conv2d(x, ints(2, 1, 1, 65536))), (1, 1, 1, 65536), "55"),
    "65,544 channels": (lambda x: narrowed(tosa.conv2d(x, ints(2, 1, 1, 65544))), (1, 1, 1, 65544), ""),
    "a batch of argmax": (lambda x: tosa.argmax(x, 3), (2, 3, 4, 8), "85"),
}


@pytest.mark.filterwarnings("ignore:no layer of the model")
@pytest.mark.parametrize("name", AT_THE_LIMITS)
def test_vela_is_given_what_it_takes_and_no_more(name, tmp_path):
    body, shape, least = AT_THE_LIMITS[name]
    devices = {"55": "ethos-u55-128", "85": "ethos-u85-256"}
    splits = {key: tosakit.partition(build(body, ints(*shape)), device) for key, device in devices.items()}
    whole = [key for key, split in splits.items() if [part.name for part in split.parts] == ["npu0"]]
    assert whole == [key for key in devices if least and key >= least]
    if least:
        splits[least].export(tmp_path)
        assert vela_cycles(tmp_path / "npu0.tosa", devices[least], tmp_path / "out") > 0


def test_a_transformer_block_a_gru_and_a_streaming_convolution_are_one_part(tmp_path):
    torch = pytest.importorskip("torch")

    class Streaming(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tail, self.hidden = torch.nn.Buffer(torch.zeros(1, 2, 8)), torch.nn.Buffer(torch.zeros(1, 1, 16))
            self.conv, self.gru = torch.nn.Conv1d(8, 16, 3), torch.nn.GRU(16, 16, batch_first=True)
            self.block = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)

        def forward(self, x):
            x = torch.cat([self.tail, x], 1)
            self.tail = x[:, -2:]
            y, self.hidden = self.gru(self.conv(x.mT).mT, self.hidden)
            return self.block(y)

    torch.manual_seed(0)
    model, items = Streaming().eval(), torch.randn(40, 1, 6, 8)
    split = tosakit.partition(tosakit.quantize(model, "int8", list(items[:32]), integer_io=True), "ethos-u85-256")
    split.export(tmp_path)
    assert [part.name for part in split.parts] == ["npu0"] and len(split.to_dict()["state"]) >= 2
    assert vela_cycles(tmp_path / "npu0.tosa", "ethos-u85-256", tmp_path / "out") > 0
    whole = tosakit.compile(split, threads=1)
    got = [whole.outputs[0].dequantize(whole(whole.inputs[0].quantize(x))) for x in items[32:]]
    assert decibels(got, [model(x).detach().numpy() for x in items[32:]]) > 25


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
