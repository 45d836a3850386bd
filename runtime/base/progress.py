"""Saying what a long step is doing. Nothing is shown unless the command line asks for it."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TextIO, TypeVar

from tosakit.runtime.base.terminal import printable

Thing = TypeVar("Thing")

_PATIENCE_SECONDS = 0.5  # a step that ends sooner is never mentioned


@dataclass
class _Step:
    title: str
    total: int | None
    count: int = 0


@dataclass
class _Display:
    stream: TextIO
    end_step: Callable[[], None] | None = None  # while a step is shown, since an inner one would fight for the line


_display: ContextVar[_Display | None] = ContextVar("progress display", default=None)


@contextmanager
def shown_on(stream: TextIO | None) -> Iterator[None]:
    token = _display.set(display := _Display(stream) if stream else None)
    try:
        yield
    finally:
        if display and display.end_step:  # an error has left `counted` suspended
            display.end_step()
        _display.reset(token)


@contextmanager
def step(title: str, total: int | None = None) -> Iterator[_Step]:
    """Announce the block if it is slow: a live line on a terminal, one plain line elsewhere."""
    display, current = _display.get(), _Step(printable(title), total)
    if display is None or display.end_step:
        yield current
        return
    done = threading.Event()
    announcer = threading.Thread(target=_announce, args=(display.stream, current, done), daemon=True)

    def end() -> None:
        display.end_step = None
        done.set()
        announcer.join()

    display.end_step = end
    announcer.start()
    try:
        yield current
    finally:
        end()


def counted(things: Iterable[Thing], title: str, total: int | None = None) -> Iterator[Thing]:
    """A step that lasts while `things` are drawn, and shows how many have been."""
    with step(title, total) as current:
        for thing in things:
            yield thing
            current.count += 1


def _announce(stream: TextIO, current: _Step, done: threading.Event) -> None:
    if done.wait(_PATIENCE_SECONDS):
        return
    if not stream.isatty() or not importlib.util.find_spec("rich"):  # a device that only runs models has none
        print(f"{current.title} ...", file=stream, flush=True)
        return
    from rich import progress
    from rich.console import Console

    title, count = (progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[count]}"))
    columns = title, progress.BarColumn(20), count, progress.TimeElapsedColumn()
    console = Console(file=stream)
    with progress.Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(current.title, total=current.total, count="")
        while not done.wait(0.1):
            bar.update(task, completed=current.count, count=current.count or "", refresh=True)
