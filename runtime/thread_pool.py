"""Helper threads that share a model's work with the thread that called it.

On IREE's own thread pool the caller sleeps while the workers run, and the two wake-ups cost tens of microseconds
a call. Here the caller starts at once, and helpers join it from a loop in the module's own code, where they
spin for a moment after each call. A call never depends on a helper: one that comes late finds the work done.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tosakit.runtime.abi import mailbox
from tosakit.runtime.memory import aligned_bytes

Serve: TypeAlias = Callable[[int, int, int], None]  # the mailbox's address, the helper's number, the epoch

_SERVE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # a call releases the GIL


class ThreadPool:
    """Shared by every module that runs on this many threads. A call that finds it busy works alone."""

    def __init__(self, threads: int, protocol: int) -> None:
        """Modules of different formats use the mailbox differently, so each `protocol` has a pool of its own."""
        memory = aligned_bytes(mailbox.size_in_bytes(mailbox.MOST_TASKS))
        self.address = memory.ctypes.data
        self._words = memory.view(np.int64).data
        self._threads = threads
        self._serve: Serve | None
        self._start_afresh()
        atexit.register(self._shut_down)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def assisted(self, invoke: Callable[..., Any], serve_address: int, module: object) -> Callable[..., Any]:
        """`invoke`, with the helpers awake. `module` keeps the code at `serve_address` loaded."""
        serve: Any = _SERVE(serve_address)
        serve.module = module  # a helper holds `serve` for as long as it runs that code
        words = self._words

        def call(*arguments: Any) -> Any:
            try:
                self._serve, words[mailbox.CALLING] = serve, 1
                if self._asleep:
                    self._wake()
                return invoke(*arguments)
            finally:
                self._serve, words[mailbox.CALLING] = None, 0

        weakref.finalize(call, self._recall)
        return call

    def _start_afresh(self) -> None:
        for position in range(len(self._words)):
            self._words[position] = 0
        self._wanted = threading.Condition()
        self._serve = None
        self._helpers: list[threading.Thread] = []
        self._asleep = self._threads - 1
        self._is_shut_down = False

    def _wake(self) -> None:
        with self._wanted:
            self._wanted.notify_all()
            lacking = 0 if self._is_shut_down else self._threads - 1 - len(self._helpers)
        with contextlib.suppress(RuntimeError):  # the system allows no more threads
            for _ in range(lacking):
                threading.Thread(target=self._help, name="tosakit", daemon=True).start()

    def _help(self) -> None:
        """A helper takes its own number, where no signal can interrupt: two with one number would share scratch."""
        with self._wanted:
            if (number := len(self._helpers) + 1) >= self._threads:
                return
            self._helpers.append(threading.current_thread())
        while True:
            with self._wanted:
                epoch = self._words[mailbox.EPOCH]
                if self._is_shut_down:
                    return
                if not (serve := self._serve):
                    self._wanted.wait()
                    continue
                self._asleep -= 1
            serve(self.address, number, epoch)
            del serve
            with self._wanted:
                self._asleep += 1

    def _recall(self) -> None:
        """Bring the helpers out of the code that they are in, so that its module can be freed."""
        self._words[mailbox.EPOCH] += 1

    def _shut_down(self) -> None:
        with self._wanted:
            self._is_shut_down = True
            self._recall()
            self._wanted.notify_all()
        for helper in self._helpers:
            helper.join()


pool_for = functools.cache(ThreadPool)
