"""An interruption, a full disk or a crash of the compiler leaves the old output whole, and nothing else behind."""

import errno
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests import models
from tests.building import build, run
from tests.commands import refusal
from tests.commands import tosakit as command
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input, Output
from tests.environment import DIGIT, DIGITS, eventually
from tosakit.compiler.backend.iree import invocation
from tosakit.runtime.base import host
from tosakit.runtime.base.files import atomic_write

OLD = b"the old output"
# The command, with ./compiler in place of iree-compile.
WITH_STAND_IN = (
    "import os, signal, sys; from tosakit.compiler.backend.iree import invocation; from tosakit.cli import main;"
    "signal.signal(signal.SIGINT, signal.default_int_handler); signal.signal(signal.SIGHUP, signal.SIG_DFL);"
    "invocation.find_tool = lambda _: os.path.abspath('../compiler'); sys.exit(main())"
)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files. The current one holds an old m.vmfb."""
    for name in ("work", "scratch é"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch é"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    Path("m.vmfb").write_bytes(OLD)
    return tmp_path / "scratch é"


def assert_untouched(name="m.vmfb"):
    assert os.listdir() == [name] and Path(name).read_bytes() == OLD


def stand_in(script):
    path = Path("../compiler").resolve()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_stops_the_compiler_too(number, scratch):
    noted = scratch.parent / "pid"
    stand_in(f"echo $$ > '{noted}.new'; mv '{noted}.new' '{noted}'; exec sleep 300")
    arguments = [sys.executable, "-c", WITH_STAND_IN, "compile", DIGITS, "--no-cache", "-o", "m.vmfb"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as child:
        eventually(lambda: noted.exists() or child.poll() is not None)
        child.send_signal(number)
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == 128 + number
    assert not is_running(int(noted.read_text()))
    assert os.listdir(scratch) == []
    assert_untouched()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(["compile"], "m.vmfb"), (["import"], "m.mlir"), (["run", "--input", DIGIT], "m.npz")],
    ids=["compile", "import", "run"],
)
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_write_that_fails_at_the_end_changes_nothing(arguments, name, failure, monkeypatch):
    def fsync(_):
        raise failure

    os.rename("m.vmfb", name)
    monkeypatch.setattr(os, "fsync", fsync)
    full = isinstance(failure, OSError)
    outcome = command(*arguments, DIGITS, "-o", name, status=2 if full else 130)
    assert (f"cannot write {name}: No space left" if full else "interrupted") in outcome.err
    assert_untouched(name)


@pytest.mark.parametrize(
    ("arguments", "limit", "message"),
    [
        (["compile", "--no-cache", "-o", "m.vmfb"], 20_000, "set TMPDIR"),  # while we write the compiler's input
        (["import", "-o", "m.mlirbc"], 20_000, "cannot write m.mlirbc"),
    ],
)
def test_a_file_that_cannot_grow_changes_nothing(arguments, limit, message, scratch):
    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    os.rename("m.vmfb", arguments[-1])
    words = [sys.executable, "-B", "-m", "tosakit", *arguments, DIGITS]
    done = subprocess.run(words, preexec_fn=restrict, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert os.listdir(scratch) == []
    assert_untouched(arguments[-1])


def test_the_compiler_running_out_of_room_is_not_called_a_crash(monkeypatch, scratch):
    tool = stand_in(f"ulimit -c 0; ulimit -f 1; exec '{invocation.find_tool('iree-compile')}' \"$@\"")
    monkeypatch.setattr(invocation, "find_tool", {"iree-compile": tool, "iree-lld": "unreached"}.get)
    Path("../m.tflite").write_bytes(models.quantized_dense())
    assert "the disk is full" in refusal("compile", "../m.tflite", "--no-cache")
    assert os.listdir(scratch) == []
    assert_untouched()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo half > output.vmfb; ulimit -c 0; kill -SEGV $$", "crashed (SIGSEGV)"),
        ("echo 'LLVM ERROR: out of registers'; exit 3", "crashed (exit status 3): LLVM ERROR: out of registers"),
        ("kill -KILL $$", "want of memory"),
    ],
)
def test_a_crash_of_the_compiler_is_explained(script, message, monkeypatch):
    monkeypatch.setattr(invocation, "find_tool", lambda _: stand_in(script))
    assert message in refusal("compile", DIGITS, "--no-cache", "-o", "m.vmfb")
    assert_untouched()


def test_what_iree_rejects_is_named_by_layer_and_can_be_reproduced():
    """Metal has no float64."""
    graph = Graph()
    graph.returns(graph.op("CAST", [Input(models.uniform(4))], Output("float64"), layer="widen é"))
    Path("../m.tflite").write_bytes(graph.to_bytes())
    message = refusal("compile", "../m.tflite", "--target", "metal")
    assert re.search("IREE cannot compile CAST.*widen é", message) and len(message) < 800
    again = subprocess.run(message.partition("run: ")[2], shell=True, capture_output=True, text=True)
    assert again.returncode == 1 and "error: " in again.stderr
    assert_untouched()


def test_the_trials_of_reduce_leave_nothing_behind(scratch):
    build(lambda x: (x * x).astype(np.float64), models.uniform(4)).save("../m.mlir")
    assert "IREE cannot compile" in command("reduce", "../m.mlir", "--target", "metal", "-o", "../small.mlir").out
    assert not list(scratch.iterdir())


def test_paths_may_hold_anything():
    folder = Path("-mes modèles 模型 $(x) 'a\"")
    folder.mkdir()
    model, image = (shutil.copy(file, f"./{folder}/a b;é{file.suffix}") for file in (DIGITS, DIGIT))
    command("import", model, "-o", f"./{folder}/é 1.mlir")
    command("compile", f"./{folder}/é 1.mlir", "-o", f"./{folder}/é 2.vmfb")
    command("run", f"./{folder}/é 2.vmfb", "--input", image, "-o", f"./{folder}/é 3.npy")
    assert np.load(folder / "é 3.npy").argmax() == 6


def test_iree_may_be_installed_under_any_path(monkeypatch):
    folder, find_tool = Path("../my venv's é").resolve(), invocation.find_tool
    folder.mkdir()
    (folder / "iree-lld").write_text(f'#!/bin/sh\ntouch "$0.used"; exec \'{find_tool("iree-lld")}\' "$@"')
    (folder / "iree-lld").chmod(0o755)
    (folder / "iree-compile").symlink_to(find_tool("iree-compile"))
    monkeypatch.setattr(invocation, "find_tool", lambda name: str(folder / name))
    assert run(build(lambda x: x + x, np.float32([0])), np.float32([2]))[0] == 4
    assert (folder / "iree-lld.used").exists()


def test_a_replaced_file_keeps_its_mode_and_its_links():
    os.chmod("m.vmfb", 0o640)
    os.symlink("m.vmfb", "link")
    with atomic_write("link") as file:
        file.write(b"new")
    assert os.path.islink("link") and Path("m.vmfb").read_bytes() == b"new"
    assert stat.S_IMODE(os.stat("m.vmfb").st_mode) == 0o640


def test_a_pipe_is_written_to_and_not_replaced():
    reader, writer = os.pipe()
    with open(reader, "rb") as received:
        with open(writer, "wb"), atomic_write(f"/dev/fd/{writer}") as file:
            file.write(b"new")
        assert received.read() == b"new"


def test_a_module_that_stock_iree_compiled_is_refused():
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
    Path("m.vmfb").write_bytes(invocation.iree_compile(build(lambda x: x, models.uniform(2)), flags))
    assert "tosakit did not write it" in refusal("run", "m.vmfb")


@pytest.mark.skipif(host.architecture() != "x86_64", reason="names an x86 feature")
def test_a_module_for_a_wider_cpu_is_refused_before_it_runs(monkeypatch):
    features = {**host.features(), "avx512f": False}
    monkeypatch.setattr(host, "features", lambda: features)
    Path("../m.tflite").write_bytes(models.quantized_dense())
    command("compile", "../m.tflite", "--target", "x86-64-v4")
    assert re.search("needs a CPU with .*avx512f", refusal("bench", "m.vmfb"))
