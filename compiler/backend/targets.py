"""What each `--target` means to IREE."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tosakit.compiler.errors import UsageError


@dataclass(frozen=True)
class Gpu:
    """`driver` is IREE's name for the device. `chip_flag` selects the architecture that follows a colon."""

    driver: str
    chip_flag: str
    chip: str

    @property
    def iree_flags(self) -> list[str]:
        flags = [f"--iree-hal-target-device={self.driver}", f"{self.chip_flag}={self.chip}"]
        if self.driver == "metal":  # Apple's compiler exists only on macOS, and the driver takes source too
            flags.append("--iree-metal-compile-to-metallib=false")
        return flags


_GPUS = {
    "vulkan": Gpu("vulkan", "--iree-vulkan-target", "vp_android_baseline_2022"),
    "cuda": Gpu("cuda", "--iree-cuda-target", "sm_70"),
    "rocm": Gpu("hip", "--iree-rocm-target", "gfx90a"),
    "metal": Gpu("metal", "--iree-metal-target-platform", "macos"),
}


def gpu_for(target: str) -> Gpu | None:
    """The GPU that `target` names, as in `cuda` or `rocm:gfx1100`, or None if it names no GPU."""
    family, colon, chip = target.partition(":")
    if family not in _GPUS:
        return None
    gpu = _GPUS[family]
    if colon and not re.fullmatch(r"[\w-]+", chip, re.ASCII):
        raise UsageError(f"the target {target!r} needs an architecture after the colon, as in {family}:{gpu.chip}")
    return Gpu(gpu.driver, gpu.chip_flag, chip or gpu.chip)
