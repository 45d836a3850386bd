"""Quantities in three significant digits."""

from tosakit.runtime.base.terminal import duration, size

__all__ = ["counted", "duration", "flop_rate", "flops", "number", "percent", "size", "size_rate"]


def number(value: float) -> str:
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.{(value < 9.995) + (value < 99.95)}f}"


def flops(count: float) -> str:
    """As in `602 M`."""
    return size(count).removesuffix("B").rstrip()


def flop_rate(per_second: float) -> str:
    return f"{number(per_second / 1e9)} GFLOP/s"


def size_rate(per_second: float) -> str:
    return f"{number(per_second / 1e9)} GB/s"


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
