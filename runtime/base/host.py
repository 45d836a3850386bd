"""The machine that this process runs on."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib import util
from pathlib import Path, PurePosixPath

from tosakit.runtime.base.errors import UsageError

MOST_THREADS = 256  # IREE's limit

AMX_PERMISSION = "amx-permission"  # as a feature: Linux lets a process use AMX only once it has asked
AMX_REQUEST = 158, 0x1023, 18  # the system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

_PROC = Path("/proc")

# Linux's names for LLVM's features. It lists only those that it has switched on, where iree-cpuinfo asks the CPU.
_LINUX_FLAGS = {
    "x86_64": {
        **{name: name for name in ("ssse3", "sse4a", "avx", "fma", "fma4", "xop", "f16c", "avx2", "bmi2", "gfni")},
        **{f"avx512{part}": f"avx512{part}" for part in ("f", "cd", "vl", "dq", "bw", "ifma", "vbmi")},
        **{f"avx512{part}": f"avx512_{part}" for part in ("vpopcntdq", "vnni", "vbmi2", "bitalg", "bf16", "fp16")},
        **{f"amx-{part}": f"amx_{part}" for part in ("tile", "int8", "bf16")},
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "avxvnni": "avx_vnni",
        "avxvnniint8": "avx_vnni_int8",
    },
    "aarch64": {
        **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme", "sme2")},
        "dotprod": "asimddp",
        "lse": "atomics",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
    },
}


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def calls_as_win64() -> bool:
    """Whether C functions here take their arguments in other registers than IREE's modules expect."""
    return sys.platform == "win32" and architecture() == "x86_64"


@functools.cache
def features() -> Mapping[str, bool]:
    """Whether programs can use each feature that can be detected, by LLVM's name. No source may deny it."""
    reported, linux_names = _iree_features(), _LINUX_FLAGS.get(architecture(), {})
    if flags := (_first_processor().get("flags") or _first_processor().get("Features", "")).split():
        reported |= {name: flag in flags and reported.get(name, True) for name, flag in linux_names.items()}
    found = reported or dict.fromkeys(linux_names, False)
    return found | {AMX_PERMISSION: "amx_tile" in flags and _is_granted(AMX_REQUEST)}


def _is_granted(request: tuple[int, ...]) -> bool:
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, request))


def _iree_features() -> dict[str, bool]:
    """Empty if iree-cpuinfo fails."""
    libraries = util.find_spec("iree._runtime_libs")
    assert libraries and libraries.origin
    try:
        program = Path(libraries.origin).with_name("iree-cpuinfo")
        report = subprocess.run([program], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {words[0]: words[1] == "1" for words in map(str.split, report.stdout.splitlines()) if len(words) == 2}


def processor_name() -> str:
    return _first_processor().get("model name") or platform.processor() or architecture()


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
    """The cores that the tightest CPU quota allows, of this process's control group and those around it."""
    cores = MOST_THREADS
    for group in _control_groups():
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # not "max", and not -1
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _control_groups() -> Iterator[Path]:
    """Their folders, in version 2 and in version 1's hierarchy for the CPU. A container sees a part of each."""
    memberships = (line.split(":", 2) for line in _read(_PROC / "self/cgroup").splitlines())
    own = {name: PurePosixPath(path) for _, controllers, path in memberships for name in controllers.split(",")}
    for line in _read(_PROC / "self/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        is_for_cpu = filesystem[0] == "cgroup" and "cpu" in filesystem[-1].split(",")
        if group := own.get("cpu") if is_for_cpu else own.get("") if filesystem[0] == "cgroup2" else None:
            root, folder = mount[3:5]
            inside = group.relative_to(root).parts if group.is_relative_to(root) and ".." not in group.parts else ()
            yield from (Path(folder, *inside[:depth]) for depth in range(len(inside) + 1))


def _read(path: Path) -> str:
    """Empty if the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


@functools.cache
def _first_processor() -> Mapping[str, str]:
    block = _read(_PROC / "cpuinfo").partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in block.splitlines())}
