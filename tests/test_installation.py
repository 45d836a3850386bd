"""Installing as a user does: into a new venv, far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tosakit
from tests.environment import DIGIT, DIGITS, ROOT, SAMPLES, require_tool

pytestmark = pytest.mark.slow

FOLDERS = {"driver": "tosakit", **{name: f"tosakit/{name}" for name in ("compiler", "passes", "runtime")}}
EXTRAS = {
    "torch": "import torch; model, example = torch.nn.Linear(4, 2), torch.ones(1, 4)",
    "keras": "import keras; model, example = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), None",
}


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed to a repository of their own."""
    git, folder = require_tool("git"), tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run(git, "init", "-q", cwd=folder)
    run(git, "add", ".", cwd=folder)
    run(git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    return next(folder.glob("tosakit-*.whl"))


@pytest.fixture
def install(tmp_path):
    """Installs a requirement in a new venv, and returns the folder of its programs."""

    def install(requirement):
        run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
        programs = tmp_path / "venv" / "bin"
        run(
            programs / "pip", "install", "--no-compile", "-c", ROOT / "requirements/pins.txt", requirement, cwd=tmp_path
        )
        return programs

    yield install
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # some gigabytes


def test_the_wheel_has_every_source_file_and_no_other_package(repository, wheel):
    files = [(path, folder) for folder in FOLDERS for path in (repository / folder).rglob("*") if path.is_file()]
    expected = {f"{FOLDERS[folder]}/{path.relative_to(repository / folder).as_posix()}" for path, folder in files}
    expected.add("tosakit/runtime/_small_calls.abi3.so")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "tosakit/py.typed" in expected


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_core_alone_runs_quantizes_and_emits_a_tflite(route, repository, wheel, install, tmp_path):
    programs = install(wheel if route == "wheel" else f"git+{repository.as_uri()}")
    installed = {line.partition("==")[0] for line in run(programs / "pip", "freeze", cwd=tmp_path).splitlines()}
    assert not installed & {"keras", "tensorflow", "torch"}

    run(programs / "tosakit", "compile", DIGITS, "--no-cache", "-o", "digits.vmfb", cwd=tmp_path)
    run(programs / "tosakit", "run", "digits.vmfb", "--input", DIGIT, "-o", "out.npz", cwd=tmp_path)
    [scores] = np.load(tmp_path / "out.npz").values()
    assert scores.argmax() == np.load(SAMPLES / "digits_held_out.npz")["labels"][0]
    run(programs / "tosakit", "cost", DIGITS, "--html", "cost.html", cwd=tmp_path)

    np.save(tmp_path / "images.npy", np.load(SAMPLES / "digits_held_out.npz")["images"][:50])
    run(programs / "tosakit", "quantize", DIGITS, "--calibration", "images.npy", "-o", "small.mlirbc", cwd=tmp_path)
    run(programs / "tosakit", "compile", "small.mlirbc", "--emit", "c", "--name", "net", "-o", ".", cwd=tmp_path)
    run(require_tool("cc"), "net_selftest.c", "libnet.a", "-lm", "-lpthread", "-o", "selftest", cwd=tmp_path)
    assert "net matches" in run("./selftest", cwd=tmp_path)


def test_a_device_without_a_c_compiler_runs_a_module_by_the_manuals_command(repository, install, tmp_path):
    tosakit.compile(DIGITS).save(tmp_path / "digits.vmfb")
    programs, clone = install("numpy"), tmp_path / "clone"
    run("git", "clone", "-q", repository, clone, cwd=tmp_path)
    [command] = re.findall(r"^pip install .*--no-deps \.$", (ROOT / "docs/commands.md").read_text("utf-8"), re.M)
    run("sh", "-c", f'PATH="{programs}:$PATH"; export CC=false; {command}', cwd=clone)
    assert not list(programs.parent.rglob("_small_calls*.so"))
    assert "iree-base-compiler" not in run(programs / "pip", "freeze", cwd=tmp_path).replace("_", "-")

    run(programs / "tosakit", "run", "digits.vmfb", "--input", DIGIT, "-o", "out.npy", cwd=tmp_path)
    assert np.load(tmp_path / "out.npy").argmax() == 6
    script = f"import numpy, tosakit; print(tosakit.load_executable('digits.vmfb')(numpy.load('{DIGIT}')).argmax())"
    assert run(programs / "python", "-c", script, cwd=tmp_path) == "6\n"


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_installs_and_verifies_a_model(extra, wheel, install, tmp_path):
    programs = install(f"{wheel}[{extra}]")
    script = f"{EXTRAS[extra]}; import tosakit; print(tosakit.verify(model, example).verdict)"
    assert run(programs / "python", "-c", script, cwd=tmp_path).split()[-1] == "match"
