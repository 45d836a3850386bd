"""Goes once the emitters say `atomics`."""

from tosakit.compiler.cpu.layout.atomics import acquire, release, update

__all__ = ["acquire", "release", "update"]
