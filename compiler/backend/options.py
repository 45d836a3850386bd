"""How a module is to be compiled."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral

from tosakit.compiler import cpu
from tosakit.compiler.backend.iree.targets import GPU_TARGETS, gpu_for
from tosakit.compiler.cpu.targets.cortex_m import FLOAT_ABIS, CortexM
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
    # For a microcontroller. The budgets are in bytes.
    float_abi: str | None = None
    ram: int | None = None
    flash: int | None = None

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
        self._check_microcontroller()

    def _check_microcontroller(self) -> None:
        for kind, budget in (("RAM", self.ram), ("flash", self.flash)):
            if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Integral) or budget <= 0):
                raise UsageError(f"the budget for {kind} is a positive number of bytes, not {budget!r}")
        if self.float_abi not in (None, *FLOAT_ABIS):
            raise UsageError(f"there is no float ABI {self.float_abi!r}; choose from {', '.join(FLOAT_ABIS)}")
        if (self.float_abi or self.ram or self.flash) and not self.is_for_microcontroller:
            raise UsageError(
                "a float ABI and budgets for RAM and flash are for a microcontroller; name a Cortex-M target"
            )

    @property
    def is_for_microcontroller(self) -> bool:
        return self.target in cpu.TARGETS and self.cpu_target.is_microcontroller

    @property
    def cpu_target(self) -> cpu.Target:
        target = cpu.target_for(self.target)
        return target.with_float_abi(self.float_abi) if self.float_abi and isinstance(target, CortexM) else target

    @property
    def uses_our_kernels(self) -> bool:
        return self.backend == "tuned" and not gpu_for(self.target)
