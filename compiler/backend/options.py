"""How a module is to be compiled."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tosakit.compiler import cpu
from tosakit.compiler.backend.iree.targets import GPU_TARGETS, gpu_for
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UsageError

_BACKENDS = ("tuned", "iree")


@dataclass(frozen=True)
class BuildOptions:
    target: str = "host"
    backend: str = "tuned"
    threads: int | None = None
    tune_seconds: float = 0.0
    winograd: bool = True
    small: bool = False  # prefer less memory to speed

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise UsageError(f"there is no back end {self.backend!r}; choose {' or '.join(map(repr, _BACKENDS))}")
        if not isinstance(self.target, str) or not (self.target in ("host", *cpu.TARGETS) or gpu_for(self.target)):
            choices = ", ".join(["host", *cpu.TARGETS, *GPU_TARGETS])
            raise UsageError(f"there is no target {self.target!r}; choose from {choices}")
        if not isinstance(self.tune_seconds, int | float) or not 0 <= self.tune_seconds < math.inf:
            raise UsageError(f"the time for tuning must be a number of seconds, not {self.tune_seconds!r}")
        if self.tune_seconds and (self.backend, self.target) != ("tuned", "host"):
            raise UsageError(
                "tuning times tosakit's kernels on this machine, so it needs the default target and back end"
            )
        host.thread_count(self.threads)

    @property
    def uses_our_kernels(self) -> bool:
        return self.backend == "tuned" and not gpu_for(self.target)
