"""Timing the parts of a call.

Our kernels read the clock after each phase, in the very module that is shipped. IREE's Python bindings can start a
profile of its dispatches but cannot read one, so for those the module runs in `iree-benchmark-module`.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from tosakit.measuring.timing import restarting
from tosakit.runtime.base.errors import FileError, RunError
from tosakit.runtime.executable import Executable, check_runnable, counting_ticks, manifest_of
from tosakit.runtime.session import Array
from tosakit.runtime.sizes import pick

END = ""  # stands for the end of a command buffer, which may follow its last dispatch by a fill or a copy
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


@dataclass(frozen=True)
class Trace:
    """Seconds. Each export has an entry for each of its launches, in order, over all the calls.

    `waits` are the gaps before those launches. Fills and copies make no events, and so lie in the gaps.
    """

    calls: Sequence[float]
    durations: dict[str, list[float]]
    waits: dict[str, list[float]]

    def quietest(self) -> Trace:
        """The fastest quarter of the calls, which other programs disturbed least."""
        count = len(self.calls)
        if any(len(samples) % count for samples in self.durations.values()):  # the calls did different work
            return self
        kept = np.argsort(self.calls)[: -(-count // 4)]

        def of_kept(by_export: dict[str, list[float]]) -> dict[str, list[float]]:
            return {
                name: np.reshape(samples, (count, -1))[kept].ravel().tolist() for name, samples in by_export.items()
            }

        return Trace([self.calls[call] for call in kept], of_kept(self.durations), of_kept(self.waits))


def time_phases(executable: Executable, arrays: Sequence[Array], *, calls: int) -> tuple[float, list[float]]:
    """The seconds of a call and of each phase of the plan, as means over the fastest quarter of the calls."""
    moments, readings = [], []
    with counting_ticks(executable) as ticks:

        def call() -> tuple[float, float]:
            ticks[:], started = 0, time.perf_counter()
            executable(*arrays)
            return started, time.perf_counter()

        for _ in range(calls):
            moments.append(restarting(call, executable.reset)())
            readings.append(ticks.copy())
    (starts, ends), table = np.transpose(moments), np.array(readings)
    # A call ends just after its last reading, so the readings also tell the clock's rate.
    seconds_per_tick = np.median(np.diff(ends) / np.maximum(np.diff(table[:, 0]), 1))
    kept = np.argsort(ends - starts)[: -(-calls // 4)]
    return float((ends - starts)[kept].mean()), (table[kept, 1:].mean(axis=0) * seconds_per_tick).tolist()


def trace(executable: Executable, arrays: Sequence[Array], *, calls: int, threads: int | None = None) -> Trace:
    """Call the first signature `calls` times, on the executable's own number of threads unless another is given."""
    check_runnable(executable)
    fit = pick(manifest_of(executable).signatures[:1], tuple(array.shape for array in arrays))
    function, arrays, threads = fit.signature.function, fit.padded(arrays), threads or executable.threads
    flags = (
        ["--device=local-task", f"--task_topology_group_count={threads}"] if threads > 1 else ["--device=local-sync"]
    )
    flags += ["--device_allocator=caching", "--module=module.vmfb", f"--function={function}"]
    flags += ["--benchmark_min_time=1x", f"--benchmark_repetitions={calls}", "--benchmark_format=json"]
    flags += ["--device_profiling_mode=host-execution,executable-metadata", "--device_profiling_output=trace"]
    try:
        with tempfile.TemporaryDirectory(prefix="tosakit-") as name:
            folder = Path(name)
            executable.save(folder / "module.vmfb")
            for position, array in enumerate(arrays):
                flags.append(input_flag(array, folder / f"{position}.bin"))
            runs = json.loads(_tool("iree-benchmark-module", flags, folder))["benchmarks"]
            events = _tool("iree-profile", ["export", "--format=ireeperf-jsonl", "trace"], folder)
    except OSError as error:
        raise FileError(f"cannot profile: {error}; free some space, or set TMPDIR to another folder") from error
    latencies = [run["real_time"] * _SECONDS[run["time_unit"]] for run in runs if run["run_type"] == "iteration"]
    return Trace(latencies, *_read_events(events))


def _tool(name: str, arguments: Sequence[str], folder: Path) -> bytes:
    program = str(resources.files("iree._runtime_libs") / name)
    done = subprocess.run([program, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = next((line for line in lines if ";" in line), f"exit status {done.returncode}")
        raise RunError(f"{name} failed while profiling: {cause[:300]}")
    return done.stdout


def _read_events(lines: bytes) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    moments = []
    for record in map(json.loads, lines.splitlines()):
        if record["record_type"] == "host_execution_event":
            start, end = record["start_host_time_ns"], record["end_host_time_ns"]
            if record["op"] == "dispatch":
                moments.append((start, end, record["key"]))
            elif record["op"] in ("execute", "fill", "copy"):
                moments += [(start, start, None), (end, end, END)]
    durations, waits = defaultdict(list), defaultdict(list)
    idle_since = 0
    for start, end, name in sorted(moments, key=lambda moment: moment[:2]):
        if name is not None:
            durations[name].append((end - start) * 1e-9)
            waits[name].append(max(start - idle_since, 0) * 1e-9)
        idle_since = max(idle_since, end)
    return durations, waits


def input_flag(array: Array, path: Path) -> str:
    """Write the array for one of IREE's tools, which is to run in that file's folder."""
    array.tofile(path)
    element = "i1" if array.dtype.kind == "b" else f"{'f' if array.dtype.kind == 'f' else 'i'}{8 * array.itemsize}"
    return f"--input={'x'.join([*map(str, array.shape), element])}=@{path.name}"
