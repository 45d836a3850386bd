"""The machine that this process runs on."""

from __future__ import annotations

import functools
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from importlib import util
from pathlib import Path

from tosakit.runtime.base.errors import UsageError

MOST_THREADS = 256  # IREE's limit

# Features that LLVM may use and that iree-cpuinfo does not report, with Linux's names for them.
_LINUX_FLAGS = {"avxvnni": "avx_vnni", "avxvnniint8": "avx_vnni_int8", "bmi2": "bmi2", "gfni": "gfni"}


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def features() -> Mapping[str, bool]:
    """Whether this CPU has each feature that can be detected, by LLVM's name for it."""
    libraries = util.find_spec("iree._runtime_libs")
    assert libraries and libraries.origin
    report = subprocess.run([Path(libraries.origin).with_name("iree-cpuinfo")], capture_output=True, text=True)
    found = {words[0]: words[1] == "1" for words in map(str.split, report.stdout.splitlines()) if len(words) == 2}
    if flags := _first_processor().get("flags", "").split():
        found |= {name: flag in flags for name, flag in _LINUX_FLAGS.items()}
    return found


def identity() -> str:
    """Equal on two machines only if code compiled for one suits the other."""
    telling = ("model name", "cpu family", "model", "cache size", "flags", "Features", "CPU implementer", "CPU part")
    return repr((architecture(), sorted(features().items()), [_first_processor().get(key) for key in telling]))


def thread_count(requested: int | None) -> int:
    """`requested` if it is valid, or for None the cores that this process may use."""
    if requested is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _container_quota(), MOST_THREADS)
    if isinstance(requested, bool) or not hasattr(requested, "__index__") or not 1 <= requested <= MOST_THREADS:
        raise UsageError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {requested!r}")
    return int(requested)


def _container_quota() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return MOST_THREADS


@functools.cache
def _first_processor() -> Mapping[str, str]:
    try:
        block = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in block.splitlines())}
