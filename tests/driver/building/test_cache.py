"""The compile cache gives what compiling would, or else compiles."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import models
from tests.commands import as_json
from tests.commands import tosakit as command
from tosakit import compiler, passes, pipeline
from tosakit.building import cache
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.iree import invocation
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import host

pytestmark = pytest.mark.usefixtures("forget_lowerings")

MODEL, LEVELS = models.quantized_dense(), np.arange(8, dtype=np.int8)[None]
PLUGIN = """
import pathlib, tosakit

@tosakit.custom_op("Scale")
def scale(op):
    return op.inputs[0] * float(pathlib.Path("factor.txt").read_text())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOSAKIT_CACHE_DIR", str(tmp_path / "cache"))
    Path("m.tflite").write_bytes(MODEL)
    np.save("x.npy", LEVELS)
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    jobs, run = [], invocation.Job.run
    monkeypatch.setattr(invocation.Job, "run", lambda job: jobs.append(job) or run(job))
    return jobs


def is_right(executable):
    return np.array_equal(executable(LEVELS), models.litert(MODEL)(LEVELS)[0])


def key(model=MODEL, pipeline="default", input_shapes=None, signature=None, **options):
    return cache.key_of_source(Source.of(model, None, input_shapes, signature), pipeline, BuildOptions(**options))


def test_commands_and_functions_share_one_compilation(compilations, monkeypatch):
    command("compile", "m.tflite")
    monkeypatch.setattr(Source, "load", lambda _: pytest.fail("the model was imported again"))
    command("run", "m.tflite", "--input", "x.npy")
    command("verify", shutil.copy("m.tflite", "renamed.tflite"))
    command("bench", "m.tflite", "--seconds", 0.01)
    assert is_right(tosakit.compile("m.tflite"))
    assert len(compilations) == 1


def test_a_file_that_changed_is_compiled_again():
    before, status = key("m.tflite"), os.stat("m.tflite")
    Path("m.tflite").write_bytes(MODEL.replace(b"scores", b"logits"))
    os.utime("m.tflite", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert key("m.tflite") not in (before, None)


def test_a_damaged_entry_is_rebuilt(compilations, folder):
    tosakit.compile(MODEL)
    [entry] = folder.rglob("*.vmfb")
    whole = entry.read_bytes()
    for count, damaged in enumerate([whole[:-9], whole[:900] + bytes(64) + whole[964:]], start=2):
        assert damaged != whole
        entry.write_bytes(damaged)
        assert is_right(tosakit.compile(MODEL)) and is_right(tosakit.compile(MODEL))
        assert len(compilations) == count


def test_the_key_covers_the_model_and_the_options(folder):
    threads = host.thread_count(None)
    assert key() == key(threads=threads)
    keys = [
        key(),
        key(models.quantized_dense(classes=5)),
        key(pipeline="none"),
        key(input_shapes={"levels": (2, 8)}),
        key(signature="main"),
        key(target="aarch64"),
        key(backend="iree"),
        key(threads=threads % 8 + 1),
        key(winograd=False),
    ]
    assert len({*keys} - {None}) == len(keys)


def test_the_key_covers_our_own_source_the_versions_and_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    files = []
    for package, name in ((compiler, "cpu/kernels/gemm.py"), (passes, "reshapes.py"), (pipeline, "spec.py")):
        files.append(tmp_path / package.__name__ / name)
        files[-1].parent.mkdir(parents=True)
        shutil.copy(Path(package.__path__[0], name), files[-1])
        monkeypatch.setattr(package, "__path__", [str(tmp_path / package.__name__)])
    keys = [key()]
    for file in files:
        file.write_text(file.read_text() + "\n")
        keys.append(key())
    monkeypatch.setattr(host, "identity", lambda: "another")
    keys.append(key())
    for changed in ("iree-base-compiler", "ai-edge-litert"):
        monkeypatch.setattr(cache, "version_of", lambda package, changed=changed: str(package == changed))
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_the_key_covers_whatever_a_plugin_reads(compilations):
    Path("custom.tflite").write_bytes(models.custom("Scale"))
    Path("plugin.py").write_text(PLUGIN)
    np.save("x.npy", np.float32([1, 2]))
    for factor in (2, 3, 2):
        Path("factor.txt").write_text(str(factor))
        [output] = as_json("run", "custom.tflite", "--plugin", "plugin.py", "--input", "x.npy")["outputs"]
        assert output["values"] == [factor, 2 * factor]
    assert len(compilations) == 2


def test_without_a_cache_the_model_is_compiled_as_ever(compilations, folder, monkeypatch):
    command("compile", "m.tflite", "--no-cache")
    for unusable in ("", "x.npy/cache"):
        monkeypatch.setenv("TOSAKIT_CACHE_DIR", unusable)
        assert is_right(tosakit.compile(MODEL))
    assert len(compilations) == 3
    assert sorted(os.listdir()) == ["m.tflite", "m.vmfb", "x.npy"]


def test_the_entries_used_least_recently_make_room(folder, monkeypatch):
    tosakit.compile(MODEL).save("m.vmfb")
    shutil.rmtree(folder)
    monkeypatch.setattr(cache, "MOST_BYTES", 2 * os.path.getsize("m.vmfb"))
    for age, name in enumerate("ab"):
        cache.store(name, Path("m.vmfb"))
        os.utime(folder / f"modules/{name}.vmfb", (age, age))
    assert cache.fetch("a", 1)
    cache.store("c", Path("m.vmfb"))
    assert sorted(path.stem for path in folder.rglob("*.vmfb")) == ["a", "c"]


def test_another_process_finds_the_entry_and_loads_no_frontend():
    script = (
        "import sys; from tosakit.cli import main; main(['run', 'm.tflite', '--input', 'x.npy']);"
        "print('tosakit.compiler.frontends.tflite' in sys.modules)"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2))
    assert first.endswith("True\n") and second == first.replace("True", "False")
