"""The CPUs that we compile for, and what the kernels need to know of each."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True)
class Machine:
    """`features` are LLVM's names, limited to those that IREE's runtime can test for."""

    architecture: str
    cpu: str
    features: frozenset[str]
    extra_features: tuple[str, ...] = ()
    l2_bytes: int = 512 << 10

    @property
    def lanes(self) -> int:
        """32-bit elements in a vector register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.architecture == "aarch64" or self.lanes == 16 else 16

    @property
    def last_cache_bytes(self) -> int:
        """What one core can count on. Many Arm boards have no third level."""
        return self.l2_bytes * (4 if self.architecture == "x86_64" else 1)

    @property
    def iree_flags(self) -> list[str]:
        flags = [f"--iree-llvmcpu-target-cpu={self.cpu}"]
        if self.cpu != "host":
            flags.append(f"--iree-llvmcpu-target-triple={self.architecture}-unknown-linux-gnu")
        if self.extra_features:
            flags.append("--iree-llvmcpu-target-cpu-features=" + ",".join(f"+{name}" for name in self.extra_features))
        return flags


_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c"}
_V4 = _V3 | {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"}

TARGETS = {
    "x86-64-v2": Machine("x86_64", "x86-64-v2", _V2, l2_bytes=256 << 10),
    "x86-64-v3": Machine("x86_64", "x86-64-v3", _V3),
    "x86-64-v4": Machine("x86_64", "x86-64-v4", _V4, l2_bytes=1 << 20),
    "x86-64-v4+vnni": Machine("x86_64", "x86-64-v4", _V4 | {"avx512vnni"}, ("avx512vnni",), 1 << 20),
    "aarch64": Machine("aarch64", "generic", frozenset()),
    "aarch64+dotprod": Machine("aarch64", "generic", frozenset({"dotprod"}), ("dotprod",)),
}


def machine_for(target: str) -> Machine:
    if target == "host":
        return _host()
    if target not in TARGETS:
        raise UsageError(f"unknown CPU target {target!r}; choose from host, {', '.join(TARGETS)}")
    return TARGETS[target]


@functools.cache
def _host() -> Machine:
    features = frozenset(name for name, is_present in host.features().items() if is_present)
    return Machine(host.architecture(), "host", features, l2_bytes=_host_l2_bytes())


def _host_l2_bytes() -> int:
    try:
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().rstrip("K"))
    except (OSError, ValueError):
        return Machine.l2_bytes
    return min(max(kilobytes, 256), 1024) << 10  # a larger one is usually shared between cores
