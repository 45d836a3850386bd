"""What each GPU `--target` means to IREE."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True)
class Gpu:
    """`driver` is IREE's name for the device."""

    driver: str
    iree_flags: tuple[str, ...]


def _spirv(driver: str, code_format: str, compute: str, subgroup_size: int, *flags: str) -> Gpu:
    """Every integer width, with Vulkan's least limits. A shader asks the GPU only for the types that it uses.

    IREE's own descriptions will not do: where they lack int64 it emulates RESCALE wrongly, and its Apple one
    promises a dot product that its Metal back end cannot emit.
    """
    limits = (
        f"compute = {compute}|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
        f"subgroup_size_choices = [{subgroup_size}], max_workgroup_sizes = [128, 128, 64], "
        "max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384, "
        "max_workgroup_counts = [65535, 65535, 65535]"
    )
    chip = f'#iree_gpu.target<arch = "", features = "spirv:v1.3,cap:Shader", wgp = <{limits}>>'
    code = f'#hal.executable.target<"{driver}-spirv", "{code_format}", {{iree_codegen.target_info = {chip}}}>'
    device = f'--iree-hal-target-device=#hal.device.target<"{driver}", [{code}]>'
    # In a shader a constant becomes an array private to each thread, and Mesa takes minutes to compile those.
    return Gpu(driver, (device, "--iree-flow-inline-constants-max-byte-length=0", *flags))


_PORTABLE = {
    "vulkan": _spirv("vulkan", "vulkan-spirv-fb", "fp64|fp32|fp16", 64),
    # Apple's compiler exists only on macOS, and the driver takes source too.
    "metal": _spirv("metal", "metal-msl-fb", "fp32|fp16", 32, "--iree-metal-compile-to-metallib=false"),
}
_BY_CHIP = {"cuda": ("cuda", "sm_70"), "rocm": ("hip", "gfx90a")}  # the driver, and the default architecture
GPU_TARGETS = (*_PORTABLE, *_BY_CHIP)


def gpu_for(target: str) -> Gpu | None:
    """The GPU that `target` names, as in `cuda` or `rocm:gfx1100`, or None if it names no GPU."""
    family, colon, chip = target.partition(":")
    if family in _PORTABLE:
        if colon:
            raise UsageError(f"one module serves every {family} GPU; use the target {family!r}")
        return _PORTABLE[family]
    if family not in _BY_CHIP:
        return None
    driver, default = _BY_CHIP[family]
    if colon and not re.fullmatch(r"[\w-]+", chip, re.ASCII):
        raise UsageError(f"the target {target!r} needs an architecture after the colon, as in {family}:{default}")
    return Gpu(driver, (f"--iree-hal-target-device={driver}", f"--iree-{family}-target={chip or default}"))
