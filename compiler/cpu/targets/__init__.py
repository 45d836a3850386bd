"""The CPUs that we compile for. Each instruction set has a module with its rules and its `RECORDS`."""

from __future__ import annotations

import functools
from pathlib import Path

from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.targets import aarch64, armv7, cortex_m, riscv, systems, wasm, x86
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_INSTRUCTION_SETS = (x86, aarch64, armv7, riscv, systems, cortex_m, wasm)
_HOSTS = {"x86_64": x86.record, "aarch64": aarch64.record}

TARGETS: dict[str, Target] = {target.name: target for each in _INSTRUCTION_SETS for target in each.RECORDS}


def target_for(name: str) -> Target:
    if name == "host":
        return _host()
    if name not in TARGETS:
        raise UsageError(f"unknown CPU target {name!r}; choose from host, {', '.join(TARGETS)}")
    return TARGETS[name]


@functools.cache
def _host() -> Target:
    if host.architecture() not in _HOSTS:
        raise UnsupportedError(f"tosakit cannot tell what this {host.architecture()} CPU can do; name a --target")
    features = frozenset(name for name, is_present in host.features().items() if is_present)
    return _HOSTS[host.architecture()]("host", "host", features, _host_l2_bytes())


def _host_l2_bytes() -> int:
    try:
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().rstrip("K"))
    except (OSError, ValueError):
        return Target.l2_bytes
    return min(max(kilobytes, 256), 1024) << 10  # a larger one is usually shared between cores
