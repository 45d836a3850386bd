"""Saying what a long step is doing. Nothing is shown unless the command line asks for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from tosakit.runtime.base.terminal import printable

_PATIENCE_SECONDS = 0.5  # a step that ends sooner is never mentioned
_stream: ContextVar[TextIO | None] = ContextVar("progress stream", default=None)


@contextmanager
def shown_on(stream: TextIO | None) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Announce the block if it is slow: a ticking line on a terminal, one plain line elsewhere."""
    stream = _stream.get()
    if stream is None:
        yield
        return
    done = threading.Event()
    announcer = threading.Thread(target=_announce, args=(stream, printable(title), done), daemon=True)
    announcer.start()
    try:
        with shown_on(None):  # an inner step would fight for the same line
            yield
    finally:
        done.set()
        announcer.join()


def _announce(stream: TextIO, title: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_PATIENCE_SECONDS):
        return
    if not stream.isatty():
        print(f"{title} ...", file=stream, flush=True)
        return
    while not done.wait(0.1):
        print(f"\r{title} ... {time.monotonic() - start:.1f} s", end="", file=stream, flush=True)
    print("\r\x1b[K", end="", file=stream, flush=True)
