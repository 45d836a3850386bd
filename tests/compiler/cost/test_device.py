"""Describing a device, what it refuses, and the estimate of its time."""

import re

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.commands import as_json, refusal
from tests.commands import tosakit as command
from tests.environment import DIGITS
from tests.passes.harness import ints
from tosakit.compiler.cost import support
from tosakit.passes import tosa

SMALL = 'ops = ["conv2d", "rescale"]\ntypes = ["int8", "int32"]\n'
SPEED = {"multiply_adds_per_second": 1e6, "on_chip_bytes_per_second": 1e9, "off_chip_bytes_per_second": 1e9}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('types = ["int8"]', "ops is missing"),
        (SMALL + "opz = 1", "opz is not a key; did you mean 'ops'?"),
        (
            SMALL.replace("conv2d", "tosa.CONV2D"),
            "ops has 'tosa.CONV2D', which is not a TOSA 1.0 op; did you mean 'conv2d'",
        ),
        (SMALL.replace("int32", "i32"), "types has 'i32'"),
        (SMALL + "max_kernel = 3", "max_kernel belongs under [limits]"),
        (SMALL + "[limits]\nmax_kernel = true", "limits.max_kernel must be a whole number above zero, not True"),
        (SMALL + "[limits.conv2d]\nmax_strid = 2", "limits.conv2d.max_strid is not a key; did you mean 'max_stride'"),
        (SMALL + "[limits.add]\nmax_rank = 2", "limits.add is for an op that is not in ops"),
        (SMALL + "[limits]\non_chip_bytes = 5", "limits.on_chip_bytes belongs at the top"),
        (SMALL + '[speed]\nelements_per_second = "4 G"', "speed.elements_per_second must be a number above zero"),
        (SMALL + "[speed]\nmultiply_adds_per_second = 1e9", "speed.on_chip_bytes_per_second is missing"),
        (SMALL + "passes = 3", "passes must be a list of passes"),
        (SMALL + 'passes = ["plain-tabels"]', "in passes of the device npu, there is no pass called 'plain-tabels'"),
        (SMALL + "name = npu", "not valid TOML: Invalid value (at line 3"),
    ],
)
def test_a_mistake_is_named_with_its_key(text, complaint, tmp_path):
    (tmp_path / "npu.toml").write_text(text)
    assert complaint in refusal("check", DIGITS, "--device", tmp_path / "npu.toml")


def test_a_file_is_the_same_as_python_however_it_was_saved(tmp_path):
    text = SMALL + "[limits]\nmax_kernel = 3\n"
    (tmp_path / "npu.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    in_python = tosakit.Device(name="npu", ops=["conv2d", "rescale"], types=["int8", "int32"], limits={"max_kernel": 3})
    assert tosakit.Device.load(tmp_path / "npu.toml") == in_python
    (tmp_path / "npu.toml").write_bytes(text.encode("utf-16"))  # as PowerShell redirects
    assert tosakit.Device.load(tmp_path / "npu.toml") == in_python
    (tmp_path / "npu.toml").write_bytes(f"# café\n{text}".encode("cp1252"))
    with pytest.raises(tosakit.Error, match="is not UTF-8"):
        tosakit.Device.load(tmp_path / "npu.toml")
    with pytest.raises(tosakit.Error, match=r"no device 'u55'.*ethos-u55-128 or ethos-u85-256"):
        tosakit.Device.load("u55")


@pytest.mark.parametrize(
    ("body", "limits", "reason"),
    [
        (lambda x: tosa.max_pool2d(x, 2), {}, "the device has no max_pool2d"),
        (lambda x: tosa.cast(x, np.int16), {}, "the device has no int16"),
        (lambda x: tosa.conv2d(x, ints(1, 2, 4, 3)), {"max_kernel": 3}, "its kernel is 4, and max_kernel is 3"),
        (lambda x: tosa.conv2d(x, ints(1, 2, 4, 3)), {"max_kernel": 3, "conv2d": {"max_kernel": 4}}, None),
        (
            lambda x: tosa.conv2d(x, ints(1, 2, 2, 3), stride=3),
            {"max_stride": 2},
            "its stride is 3, and max_stride is 2",
        ),
        (lambda x: tosa.conv2d(x, ints(1, 8, 8, 3), stride=8), {"max_stride": 2}, None),
        (lambda x: tosa.conv2d(x, ints(1, 3, 3, 3), pad=1), {"max_padded_kernel": 2}, "its padded kernel is 3"),
        (lambda x: tosa.conv2d(x, ints(1, 3, 3, 3)), {"max_padded_kernel": 2}, None),
        (lambda x: tosa.conv2d(x, x), {"constant_weights": True}, "its weights are computed"),
        (lambda x: tosa.conv2d(x, ints(1, 2, 2, 3), stride=5, dilation=2), {"max_dilated_stride": 2}, "its dilated"),
        (lambda x: tosa.conv2d(x, ints(1, 2, 2, 3), stride=3), {"max_dilated_stride": 2}, None),
        (lambda x: tosa.conv2d(x, ints(1, 2, 4, 3)), {"max_kernel_height": 2, "max_kernel_area": 7}, "its kernel area"),
        (lambda x: tosa.conv2d(x, ints(1, 4, 2, 3)), {"max_kernel_height": 2}, "its kernel height is 4"),
        (lambda x: tosa.conv2d(x, ints(9, 1, 1, 3)), {"max_size": 8}, "its size is 9"),
        (lambda x: tosa.argmax(x, 3), {"max_pixel_count": 63}, "its pixel count is 64"),
        (lambda x: tosa.conv2d(x, np.full((2, 1, 1, 3), -128)), {"max_weight_sum": 383}, "its weight sum is 384"),
        (lambda x: tosa.conv2d(x, ints(1, 1, 1, 3), [-9]), {"max_bias": 8}, "its bias is 9"),
        (lambda x: x.reshape(1, 2, 4, 8, 3), {"max_rank": 4}, "its rank is 5"),
        (lambda x: tosa.argmax(x, 3), {"argmax": {"axis": [-1]}}, None),
        (lambda x: tosa.argmax(x, 1), {"argmax": {"axis": [-1]}}, "its axis is 1, and the device takes -1"),
        (lambda x: tosa.argmax(x, 1), {"argmax": {"types": ["int32"]}}, "the device takes it on int32, not on int8"),
    ],
)
def test_each_limit_gives_its_reason(body, limits, reason):
    device = tosakit.Device(name="npu", ops=["conv2d", "argmax", "cast"], types=["int8", "int32"], limits=limits)
    found = [violation.reason for violation in support.violations(build(body, ints(1, 8, 8, 3)), device)]
    assert [text[: len(reason or "")] for text in found] == ([reason] if reason else [])


def test_check_lists_what_a_device_lacks_by_layer():
    result = as_json("check", DIGITS, "--device", "ethos-u85-256", status=2)
    assert (result["device"], result["conforms"]) == ("ethos-u85-256", False)
    assert {"CONV_2D": "the device has no float32"}.items() <= {
        v["source_op"]: v["reason"] for v in result["violations"]
    }.items()
    assert all(violation["layer"] for violation in result["violations"])


def estimate(body, *, on_chip_bytes=None, **speed):
    ops, types = ["conv2d", "rescale", "clamp"], ["int8", "int32"]
    device = tosakit.Device(name="npu", ops=ops, types=types, speed=SPEED | speed, on_chip_bytes=on_chip_bytes)
    return tosakit.cost(build(body, ints(1, 8, 8, 3)), "op", device=device)


def layer(x):
    return tosa.clamp(tosa.rescale(tosa.conv2d(x, ints(10, 1, 1, 3)), 1 << 30, 38, np.int8), 0, 99)


def test_the_estimate_is_the_slowest_of_arithmetic_and_transfers():
    (row,) = estimate(layer).rows
    assert (row.op, row.bound, row.seconds) == ("conv2d+rescale+clamp", "arithmetic", pytest.approx(64 * 30e-6))
    blocks = {"input_channel_block": 4, "output_channel_block": 8, "cycles_per_second": 1e6, "seconds_per_op": 7e-6}
    assert estimate(layer, **blocks).cycles == 64 * 4 * 16 + 7
    (row,) = estimate(layer, on_chip_bytes_per_second=1).rows
    assert (row.bound, row.seconds) == ("activations", 64 * 13)
    assert estimate(layer, off_chip_bytes_per_second=1).seconds == row.weight_bytes_read >= 30


def test_memory_that_does_not_fit_spills_and_the_host_is_left_out(tmp_path):
    roomy, tight = (estimate(layer, on_chip_bytes=size, off_chip_bytes_per_second=1) for size in (832, 332))
    assert (roomy.fits, tight.fits, tight.peak_activation_bytes, round(tight.seconds)) == (True, False, 832, 500)
    assert "does not fit in the 332 B" in str(tight)
    tight.save(tmp_path / "cost.html")
    assert "Roofline of npu" in (tmp_path / "cost.html").read_text()
    split = estimate(lambda x: tosa.max_pool2d(layer(x), 2))
    assert [(row.bound, row.seconds) for row in split.rows] == [("arithmetic", split.seconds), ("host", None)]
    assert re.search("stays on the host.*no max_pool2d", str(split))


def test_cost_refuses_what_does_not_go_with_a_device(tmp_path):
    (tmp_path / "npu.toml").write_text(SMALL)
    assert "no speed table" in refusal("cost", DIGITS, "--device", tmp_path / "npu.toml")
    assert "no other precision" in refusal("cost", DIGITS, "--device", "ethos-u55-128", "--weight-bytes", "1")
    assert "by 'dispatch'" in refusal("cost", DIGITS, "--device", "ethos-u55-128", "--by", "dispatch")
    assert "bound" in command("cost", DIGITS, "--device", "ethos-u55-128", "--csv").out


def test_cost_takes_example_inputs_where_load_does():
    x = np.zeros((1, 8, 8, 1), np.float32)
    assert tosakit.cost(DIGITS, (x,)).to_dict() == tosakit.cost(DIGITS).to_dict()
    with pytest.raises(tosakit.Error, match="an example input has the shape"):
        tosakit.cost(DIGITS, (x[0],))


def test_an_estimate_says_at_its_head_that_it_leaves_out_the_host():
    floats = tosakit.cost(build(lambda x: x + x, np.ones(4, np.float32)), device="ethos-u55-128")
    assert "0.00 µs (without the host's 1 row)" in str(floats)
