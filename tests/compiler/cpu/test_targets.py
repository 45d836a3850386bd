"""Every CPU target gives LiteRT's results: natively, under qemu, or with its tiles on this CPU's instructions."""

import dataclasses
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.building import build
from tests.compiler.cpu.kernels.test_weights import normal
from tests.compiler.cpu.networks import deep, single_layers
from tests.compiler.cpu.products import Products
from tests.compiler.cpu.stages import plan_of, runs_here
from tests.environment import require_tool, unavailable
from tosakit.compiler import cpu, tosa
from tosakit.compiler.backend import compile_module
from tosakit.runtime.base.errors import UsageError


def network_of(dtype):
    return Products() if dtype == "compact" else single_layers(dtype, "targets", 6)


def check_on_this_cpu(network, monkeypatch, **facts):
    monkeypatch.setitem(
        cpu.TARGETS,
        "other",
        dataclasses.replace(
            cpu.target_for("host"), name="other", short_dot=None, seven_bit_dot=None, matrix_unit=None, **facts
        ),
    )
    network.check(network.run(target="other"))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("x86-64-v2", "float32"),
        ("x86-64-v2", "int8"),
        ("x86-64-v2", "compact"),
        ("x86-64-v3", "float32"),
        ("x86-64-v3", "uint8"),
        ("x86-64-v3", "compact"),
        ("x86-64-v4", "float32"),
        ("x86-64-v4", "int8"),
        ("x86-64-v4+vnni", "int8"),
        ("x86-64-v4+vnni", "compact"),
    ],
)
def test_x86(target, dtype, monkeypatch):
    network, record = network_of(dtype), cpu.TARGETS[target]
    if runs_here(record):
        network.check(network.run(target=target))
        return
    assert compile_module(network.module(), target=target)
    dots = tuple(dataclasses.replace(dot, rule=None) for dot in record.dots)
    check_on_this_cpu(network, monkeypatch, lanes=record.lanes, registers=record.registers, dots=dots)


@pytest.mark.parametrize("dtype", ["float32", "int8", "compact"])
def test_a_32_bit_target_without_vectors_caches_or_threads(dtype, monkeypatch):
    lacks = dict.fromkeys(["has_threads", "prefetches", "converts_halves"], False)
    network = Products() if dtype == "compact" else single_layers(dtype, "targets", 2)
    check_on_this_cpu(network, monkeypatch, pointer_bytes=4, lanes=1, dots=(), alignment=4, **lacks)


@pytest.mark.parametrize(
    ("target", "core", "make"),
    [
        ("aarch64", "cortex-a53", lambda: network_of("float32")),
        ("aarch64", "cortex-a53", lambda: network_of("int8")),
        ("aarch64", "cortex-a53", Products),
        ("aarch64+dotprod", "cortex-a76", Products),
        ("aarch64+i8mm", "max", Products),
        ("aarch64+dotprod", "cortex-a76", lambda: network_of("int8")),
        ("aarch64+dotprod", "cortex-a76", lambda: deep("uint8", "targets", 5)),
    ],
)
def test_aarch64_under_qemu(target, core, make, tmp_path):
    runner = os.environ.get("TOSAKIT_AARCH64_RUN_MODULE")
    if not runner:
        unavailable("set TOSAKIT_AARCH64_RUN_MODULE to IREE's iree-run-module for AArch64")
    network = make()
    module = network.module()
    (tmp_path / "model.vmfb").write_bytes(compile_module(module, target=target, threads=2))
    outputs = module.signatures[0].outputs
    command = [require_tool("qemu-aarch64"), "-cpu", core, "-L", "/usr/aarch64-linux-gnu", runner]
    command += ["--module=model.vmfb", "--function=main", "--device=local-task", "--task_topology_group_count=2"]
    for i, array in enumerate(network.feeds):
        array.tofile(tmp_path / f"x{i}.bin")
        element = "f32" if array.dtype.kind == "f" else "i8"
        command.append(f"--input={'x'.join(map(str, array.shape))}x{element}=@x{i}.bin")
    command += [f"--output=@y{i}.bin" for i in range(len(outputs))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    network.check([np.fromfile(tmp_path / f"y{i}.bin", y.dtype).reshape(y.shape) for i, y in enumerate(outputs)])


def test_a_small_build_derives_nothing():
    network = Products()
    assert "derived" in str(cpu.LoweredModule(plan_of(network.module())))
    assert "derived" not in str(cpu.LoweredModule(plan_of(network.module(), small=True)))
    network.check(network.run(small=True))


@pytest.mark.parametrize(("channels", "derives"), [(128, True), (512, False)])
def test_a_page_does_not_wait_for_large_derived_weights(channels, derives):
    x, weights = np.ones((1, 28, 28, channels), np.float32), normal(channels, 3, 3, channels)
    [phase] = plan_of(build(lambda x: tosa.conv2d(x, weights, pad=1), x), target="wasm32").phases[:1]
    assert phase.programs[0].label.startswith("winograd") == derives


def test_a_target_prints():
    assert str(cpu.TARGETS["aarch64+dotprod"]) == (
        "aarch64+dotprod: aarch64-unknown-linux-gnu (ELF, 64-bit), 32 registers of 128 bits, dot products by sdot, "
        "aligned to 64 bytes, blocked for 512 KiB, threads"
    )


def test_no_kernel_asks_what_a_target_is_called():
    names = r"target\.(name|triple|architecture|cpu|\w*features)\b|\bcpu\.targets\b"
    names += r"|[\"'](llvm\.)?(x86|aarch64|arm|wasm|riscv)[._\"']"
    folders = [Path(cpu.__file__).parent / name for name in ("codegen", "fusion", "kernels", "plan")]
    files = [path for folder in folders for path in folder.glob("*.py") if path.name != "target.py"]
    assert len(files) > 40
    assert [(path.name, found[0]) for path in files if (found := re.search(names, path.read_text()))] == []


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"'riscv'.*x86-64-v2.*aarch64"):
        cpu.target_for("riscv")
