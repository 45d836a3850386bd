"""The C compiler and the emulator with which a program for another CPU is made and run on Linux."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tosakit.runtime.base.errors import UnsupportedError


@dataclass(frozen=True)
class Toolchain:
    """`cores` has the oldest for each set of features, so that an instruction beyond them fails here too."""

    triplet: str
    debian: str  # its name for the architecture
    qemu: str
    cores: Mapping[tuple[str, ...], str]

    def compiler(self) -> str:
        return tool(f"{self.triplet}-gcc", f"gcc-{self.triplet} libc6-dev-{self.debian}-cross")

    def emulator(self, features: Collection[str]) -> list[str]:
        """The libraries are where Debian's cross packages put them, unless QEMU_LD_PREFIX says otherwise."""
        packages = f"qemu-user libc6-{self.debian}-cross libstdc++6-{self.debian}-cross"
        qemu = shutil.which(f"{self.qemu}-static") or tool(self.qemu, packages)
        libraries = os.environ.get("QEMU_LD_PREFIX", f"/usr/{self.triplet}")
        return [qemu, "-cpu", self.cores.get(tuple(features), "max"), "-L", libraries]


_VECTORS = "v=true,vlen=128,vext_spec=v1.0,rvv_ta_all_1s=true,rvv_ma_all_1s=true"  # lanes left undefined are spoiled
TOOLCHAINS = {
    "aarch64": Toolchain("aarch64-linux-gnu", "arm64", "qemu-aarch64", {(): "cortex-a53", ("dotprod",): "cortex-a76"}),
    "armv7": Toolchain("arm-linux-gnueabihf", "armhf", "qemu-arm", {("neon",): "cortex-a8"}),
    "riscv64": Toolchain(
        "riscv64-linux-gnu", "riscv64", "qemu-riscv64", {(): "sifive-u54", ("v",): f"rv64,{_VECTORS}"}
    ),
}


def tool(name: str, packages: str) -> str:
    if not (path := shutil.which(name)):
        raise UnsupportedError(f"running this code here takes {name}; on Debian or Ubuntu: apt install {packages}")
    return path
