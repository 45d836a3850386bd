"""IREE's devices. Each is made once and shared by every executable, so models do not multiply worker threads."""

from __future__ import annotations

import ctypes
import os
import threading

from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.binding import rt

_lock = threading.Lock()
_devices: dict[tuple[str, int], rt.HalDevice] = {}


def device_for(kind: str, threads: int) -> rt.HalDevice:
    """`kind` is "cpu" or a GPU's driver."""
    with _lock:
        if (kind, threads) not in _devices:
            device = _cpu(threads) if kind == "cpu" else _gpu(kind)
            # A buffer points to its allocator without owning it, and a result may be the last object to go at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
            rt.disable_leak_checker()
            _devices[kind, threads] = device
        return _devices[kind, threads]


def _cpu(threads: int) -> rt.HalDevice:
    if threads > 1:
        # Workers do not spin: the caller sleeps while they run, and a spinning worker would hold the core it wakes on.
        rt.parse_flags(f"--task_topology_group_count={threads}", "--task_worker_spin_us=0")
    try:
        driver = rt.create_hal_driver("local-task" if threads > 1 else "local-sync")
    finally:
        rt.parse_flags("--task_topology_group_count=0")  # the flags are shared with other users of IREE
    return driver.create_default_device(allocators=["caching"])  # or each call would map and zero its scratch memory


def _gpu(driver: str) -> rt.HalDevice:
    try:
        return rt.create_hal_driver(driver).create_default_device()
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"this machine has no usable {driver} device ({cause_of(error)}); "
            "install its driver, or compile with --target host"
        ) from None


def cause_of(error: Exception) -> str:
    """IREE's message, without its source position and stack."""
    status = str(error).partition("\n")[0]
    return "; ".join(status.split("; ")[1:3])[:300] or status[:300]


def _forget_devices() -> None:
    global _lock
    _lock = threading.Lock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)  # their threads stay behind in the parent
