"""IREE's own runtime gives the bits that a call from Python gives."""

import subprocess
from importlib import resources

import iree.runtime
import numpy as np
import pytest

import tosakit
from tests import models
from tests.building import build
from tests.compiler.frontends.tflite.harness import assert_agree, rand
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec


def run_module(executable, folder, arrays, device="local-sync"):
    executable.save(folder / "m.vmfb")
    flags = ["--module=m.vmfb", "--function=main", f"--device={device}", "--task_topology_group_count=3"]
    for position, array in enumerate(arrays):
        np.save(folder / f"x{position}.npy", array)
        flags.append(f"--input=@x{position}.npy")
    names = [f"y{position}.npy" for position in range(len(executable.outputs))]
    program = resources.files("iree._runtime_libs") / "iree-run-module"
    subprocess.run([program, *flags, *(f"--output=@{name}" for name in names)], cwd=folder, check=True)
    return [np.load(folder / name) for name in names]


@pytest.mark.parametrize("device", ["local-sync", "local-task"])
@pytest.mark.parametrize("scale", [1, 3e-38], ids=["usual", "denormal"])
def test_a_saved_module_gives_the_same_bits(tmp_path, device, scale):
    x, executable = models.uniform(1, 24, 24, 32) * np.float32(scale), tosakit.compile(models.convolutions(), threads=3)
    [got] = run_module(executable, tmp_path, [x], device)
    np.testing.assert_array_equal(got, executable(x))
    np.testing.assert_allclose(got, models.litert(models.convolutions())(x)[0], atol=1e-5)


def test_its_threads_share_the_work_call_after_call(tmp_path):
    x, executable = models.uniform(1, 24, 24, 32), tosakit.compile(models.convolutions(), threads=3)
    executable.save(tmp_path / "m.vmfb")
    module = iree.runtime.load_vm_flatbuffer((tmp_path / "m.vmfb").read_bytes(), driver="local-task")
    for sign in [1, -1] * 50:
        np.testing.assert_array_equal(module.main(sign * x).to_host(), executable(sign * x))


def test_more_tensors_than_one_dispatch_can_bind(tmp_path):
    def body(*images):
        return [tosa.conv2d(x, rand((16, 1, 1, 16))) + images[i - 1] for i, x in enumerate(images)] + [images[0] > 0]

    images = [rand((1, 7, 9, 16), seed=i) for i in range(60)]
    module = build(body, *images)
    executable = tosakit.compile(module)
    results = zip(
        run_module(executable, tmp_path, images), executable(*images), interpret(module, *images), strict=True
    )
    for stock, direct, expected in results:
        np.testing.assert_array_equal(stock, direct)
        assert_agree(direct, expected)


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_unsigned_results_have_their_type(tmp_path, backend):
    module, spec, x = Module(), TensorSpec("x", (3,), np.uint8), np.uint8([1, 200, 255])
    with module.function("main", [spec]) as function:
        function.returns([tosa.reverse(function.arguments[0], 0)], [spec])
    [got] = run_module(tosakit.compile(module, backend=backend), tmp_path, [x])
    np.testing.assert_array_equal(got, x[::-1], strict=True)


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_the_module_exports_a_reset(tmp_path, backend):
    tosakit.compile(models.accumulator(), backend=backend).save(tmp_path / "m.vmfb")
    module = iree.runtime.load_vm_flatbuffer((tmp_path / "m.vmfb").read_bytes(), driver="local-sync")
    totals = [module.main(np.ones(3, np.float32)).to_host()[0] for _ in range(2)]
    module.reset()
    assert [*totals, module.main(np.ones(3, np.float32)).to_host()[0]] == [11, 12, 11]
