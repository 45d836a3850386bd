"""Letting a signal end a call that IREE controls. Python runs its handlers only in the main thread, between calls."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def interruptible(invoke: Callable[..., None]) -> Callable[..., None]:
    """The main thread waits while another calls. An interrupted call cannot be stopped, and is left to run on."""

    def work(outcome: Future[None], arguments: tuple[Any, ...]) -> None:
        try:
            invoke(*arguments)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def call(*arguments: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return invoke(*arguments)
        outcome: Future[None] = Future()
        threading.Thread(target=work, args=(outcome, arguments), name="tosakit call", daemon=True).start()
        return outcome.result()

    return call
