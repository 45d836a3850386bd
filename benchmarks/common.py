"""What the benchmarks share: their models, measuring a command, and Markdown tables."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORPUS = Path(os.environ.get("TOSAKIT_CORPUS") or ROOT.parent / "shared" / "corpus")
SHARED = CORPUS.parent  # holds tools/ and suites/ too
MODELS = ROOT / "build" / "models"
UNCACHED = os.environ | {"TOSAKIT_CACHE_DIR": ""}


def machine() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return _described(found[1])
    return _described(platform.machine())


def _described(cpu: str) -> str:
    return f"{cpu}, {os.cpu_count()} cores; IREE {version('iree-base-compiler')}, LiteRT {version('ai-edge-litert')}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    print(f"## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n", flush=True)


def tool(name: str) -> Path:
    path = SHARED / "tools" / name
    if not path.exists():
        sys.exit(f"{path} is missing; set TOSAKIT_CORPUS to the corpus folder that lies beside tools/")
    return path


def keras_model(name: str) -> Path:
    """`one_layer_mlp`, `mobilenet_v2`, `mobilenet_v2_int8` or `resnet50`, converted on first use."""
    path = MODELS / f"{name}.tflite"
    if not path.exists():
        print(f"Writing the Keras models into {MODELS}", file=sys.stderr)
        _run([sys.executable, tool("make_keras_models.py"), MODELS])
    return path


def scoreboard(models: Sequence[Path], threads: int) -> dict[str, dict]:
    """Each model's verdict, compile time and latency beside LiteRT's, by code that is not the product's."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        command = [sys.executable, tool("scoreboard.py"), "--speed", f"--threads={threads}", "--json", rows, *models]
        subprocess.run(command, env=UNCACHED, stdout=sys.stderr, check=True)
        return json.loads(rows.read_text())


def compile_cost(model: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        return command_cost([sys.executable, "-m", "tosakit", "compile", model, "-o", Path(folder, "model.vmfb")])


def command_cost(command: Sequence[str | Path]) -> tuple[float, int]:
    """The seconds of a command, and the most memory that it and its children held together."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=UNCACHED, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, _resident_bytes(child.pid))
            time.sleep(0.01)
    if child.returncode:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return time.perf_counter() - started, peak


def _resident_bytes(pid: int | str) -> int:
    """Of a process and its descendants, on Linux."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(_resident_bytes, children))


def _run(command: Sequence[object]) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
