"""What the benchmarks share: their models, measuring a command, and Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from tosakit.runtime.base import host

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "build" / "models"
UNCACHED = os.environ | {"TOSAKIT_CACHE_DIR": ""}


def machine() -> str:
    versions = f"IREE {version('iree-base-compiler')}, LiteRT {version('ai-edge-litert')}"
    return f"{host.processor_name()}, {os.cpu_count()} cores; {versions}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    print(f"## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n", flush=True)


def keras_model(name: str) -> Path:
    """`one_layer_mlp`, `mobilenet_v2`, `resnet18` or `resnet50`, perhaps with `_int8`, converted on first use."""
    path = MODELS / f"{name}.tflite"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        _run([sys.executable, "-m", "benchmarks._keras_models", path])
    return path


def published_models(names: Iterable[str]) -> list[Path]:
    """Those that `models/` in TOSAKIT_CORPUS has."""
    corpus = os.environ.get("TOSAKIT_CORPUS")
    return [path for name in names if corpus and (path := Path(corpus, "models", f"{name}.tflite")).exists()]


def race(model: Path, threads: int, openvino: bool = False) -> dict:
    """Its verdict, compile time, and latency beside the other engines'."""
    print(f"{model.stem} on {threads}", file=sys.stderr)
    output = _run([sys.executable, "-m", "benchmarks._race", model, threads, *["openvino"] * openvino])
    return json.loads(output.splitlines()[-1])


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


def _run(command: Sequence[object]) -> str:
    done = subprocess.run(list(map(str, command)), env=UNCACHED, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout
