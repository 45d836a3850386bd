"""The boards in QEMU on which a microcontroller's library is run."""

from __future__ import annotations

from dataclasses import dataclass

from tosakit.compiler.backend.c.interface import Interface

_NANOSECONDS_BITS = 7  # QEMU's clock advances by 2 ** 7 ns for each instruction, so the board's timer counts them


@dataclass(frozen=True)
class Board:
    """All but the vectors at `boot` lies in its largest RAM, which starts at `memory`."""

    machine: str
    hertz: int
    boot: int
    memory: int
    memory_bytes: int = 16 << 20
    settings: tuple[str, ...] = ()

    @property
    def ticks_per_million_instructions(self) -> int:
        return (self.hertz << _NANOSECONDS_BITS) // 1000

    @property
    def qemu_flags(self) -> list[str]:
        """The program's file comes after them."""
        quiet = [word for device in ("display", "monitor", "serial", "nic") for word in (f"-{device}", "none")]
        clock = ["-icount", f"shift={_NANOSECONDS_BITS}"]
        return ["-M", self.machine, *self.settings, *quiet, "-semihosting", *clock, "-kernel"]


_AN547 = Board("mps3-an547", 32_000_000, 0, 0x60000000, 256 << 20)
# QEMU has no M0+ and no M85. The M0 and the M55 have the instructions that we use of theirs.
BOARDS = {
    "cortex-m0plus": Board("microbit", 16_000_000, 0, 0x20000000, settings=("-global", "nrf51-soc.sram-size=16777216")),
    "cortex-m3": Board("mps2-an385", 25_000_000, 0, 0x21000000),
    "cortex-m4": Board("mps2-an386", 25_000_000, 0, 0x21000000),
    "cortex-m7": Board("mps2-an500", 25_000_000, 0, 0x60000000),
    "cortex-m33": Board("mps2-an505", 20_000_000, 0x10000000, 0x80000000),
    "cortex-m55": _AN547,
    "cortex-m85": _AN547,
}


def gcc_flags(interface: Interface) -> list[str]:
    """Before version 13, GCC does not know the M85."""
    core = "cortex-m55" if interface.target == "cortex-m85" else interface.target
    return [f"-mcpu={core}", "-mthumb", f"-mfloat-abi={interface.float_abi}"]
