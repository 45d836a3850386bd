"""A compiled model, ready to call."""

from __future__ import annotations

import atexit
import mmap
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np

from tosakit.runtime import arguments, devices, snapshots
from tosakit.runtime.abi.manifest import Manifest, StateVariable, fingerprint
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import FileError, RunError, UnsupportedError
from tosakit.runtime.base.files import atomic_write, open_file, read_file
from tosakit.runtime.base.versions import version_of
from tosakit.runtime.binding import rt
from tosakit.runtime.direct import RefusedError, matcher
from tosakit.runtime.memory import aligned_bytes
from tosakit.runtime.session import Array, Invoker, Session
from tosakit.runtime.sizes import Chooser, by_name, sizes_of_first
from tosakit.runtime.snapshots import Snapshot
from tosakit.runtime.thread_pool import pool_for

_OLDEST_IREE = (3, 14)  # tests/saved has a module from it, which every later runtime that we pin must run
_MAPPED_BYTES = 256 << 20  # a smaller module gains more from huge pages, and survives its file being overwritten
_SECONDS_TO_FINISH = 10.0
_FORKED = "the model's state did not survive fork(); call reset() in the child first"
_INTERRUPTED = "an interrupted call left the model's state half written; call reset() or restore() first"
_FAILED = "a failed call left the model's state half written; call reset() or restore() first"


class Entry:
    """One signature of an executable. Call it with arrays, by position or by name."""

    def __init__(self, program: _Program, sizes: Sequence[Signature], padded_rows: tuple[int, ...] = ()) -> None:
        self._program = program
        self._sizes = sizes
        self._signature = signature = sizes[0]
        self._padded_rows = padded_rows
        self._key = (signature.function, padded_rows) if padded_rows else signature.function
        self._chooser = Chooser.of(sizes, lambda size, padded_rows: Entry(program, [size], padded_rows))
        # A size that may be padded is always called through the chooser.
        self._fits = (lambda _: False) if signature.varies else matcher(signature.inputs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @property
    def threads(self) -> int:
        """How many threads a call uses: one, whatever was asked, for a model too small to gain from more."""
        return self._program.threads

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """One array for a model with one output, and otherwise a tuple. The results are the caller's to keep."""
        checked: Sequence[Array] = arrays
        if named or not self._fits(arrays):
            if self._chooser:
                return self._chooser(arrays, named)
            values = arguments.in_order(self.inputs, arrays, named, self._signature.name)
            checked = list(map(arguments.conform, values, self.inputs))
        program = self._program
        with program.lock:
            invoker = program.invokers.get(self._key) or program.prepare(self._signature, self._padded_rows)
            try:
                return invoker(checked)
            except RefusedError:
                raise
            except RunError:
                program.lose_state(_FAILED)
                raise
            except (RuntimeError, ValueError, IndexError) as error:
                program.lose_state(_FAILED)
                raise RunError(f"the model failed while running: {devices.cause_of(error)}") from error
            except BaseException:  # Ctrl-C, or whatever another signal's handler raises
                program.after_interruption()
                raise

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<{type(self).__name__} ({inputs}) -> ({outputs})>"


class Executable(Entry):
    """A compiled model. Calling it runs its first signature; calls from several threads take turns.

    It is loaded on its device at the first call, so one for another machine can still be saved.
    """

    def __init__(self, vmfb: bytes | Array, threads: int | None = None, *, name: str = "the executable") -> None:
        program = _Program(vmfb, threads, name)
        super().__init__(program, sizes_of_first(program.manifest.signatures))
        self._entries = {name: Entry(program, sizes) for name, sizes in by_name(program.manifest.signatures).items()}

    @property
    def signatures(self) -> Mapping[str, Entry]:
        """Every signature by name. They share the model's state."""
        return MappingProxyType(self._entries)

    def reset(self) -> None:
        """Restore the initial state of a stateful model."""
        with self._program.lock:
            self._program.reset()

    def snapshot(self) -> Snapshot:
        """A copy of the model's state, for `restore`. Of a decoder's cache it holds only the filled part."""
        with self._program.lock:
            return self._program.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        """Go on from a snapshot of this model, or of a copy of it."""
        with self._program.lock:
            self._program.restore(snapshot)

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(path) as file:
            file.write(self._program.vmfb.data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the initial state."""
        return type(self), (self._program.vmfb.tobytes(), self.threads)


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Executable:
    """Open a .vmfb that tosakit saved, and check that this machine can run it."""
    executable = open_executable(path, threads)
    check_runnable(executable)
    return executable


def open_executable(path: str | os.PathLike[str], threads: int | None = None, name: str = "") -> Executable:
    """A .vmfb runs from the memory that it is read into, or a large one from the file itself."""
    with open_file(path) as file:
        is_large = os.fstat(file.fileno()).st_size >= _MAPPED_BYTES
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8) if is_large else None
    return Executable(
        read_file(path, aligned_bytes) if mapped is None else mapped, threads, name=name or os.fspath(path)
    )


def results_of(entry: Entry, arrays: Sequence[Any]) -> list[Array]:
    """The outputs as a list, however many there are."""
    results = entry(*arrays)
    return list(results) if isinstance(results, tuple) else [results]


def manifest_of(entry: Entry) -> Manifest:
    return entry._program.manifest


def size_of(entry: Entry) -> int:
    """The bytes of the .vmfb."""
    return len(entry._program.vmfb)


def check_runnable(executable: Executable) -> None:
    executable._program.device()


@contextmanager
def counting_ticks(executable: Executable) -> Iterator[Array]:
    """The array in which our kernels count the time of calls, as `abi/launch.py` describes."""
    program = executable._program
    assert program.manifest.kernels
    ticks, session = np.zeros(1 + program.manifest.kernels.phases, np.int64), program.session()
    session.count_ticks(ticks)
    try:
        yield ticks
    finally:
        session.count_ticks(None)


class _Program:
    """What the signatures of an executable share."""

    def __init__(self, vmfb: bytes | Array, threads: int | None, name: str) -> None:
        if not isinstance(vmfb, np.ndarray):
            contents, vmfb = vmfb, aligned_bytes(len(vmfb))
            vmfb.data[:] = contents
        self.vmfb = vmfb
        self.name = name
        self.manifest = Manifest.read(vmfb.data, name)
        wanted = host.thread_count(threads)
        single = not self.manifest.parallel or (threads is None and self.manifest.threads == 1)
        self.threads = 1 if single else min(wanted, self.manifest.threads) if self.manifest.own_threads else wanted
        self._iree_threads = 1 if self.manifest.own_threads else self.threads
        self.lock: Any = threading.Lock()
        self.invokers: dict[Hashable, Invoker] = {}
        self._session: Session | None = None
        self._lost_state = ""
        _programs.add(self)

    def device(self) -> rt.HalDevice:
        _check_machine(self.manifest, self.name)
        return devices.device_for(self.manifest.device, self._iree_threads)

    def session(self) -> Session:
        if self._lost_state:
            raise RunError(self._lost_state)
        if self._session is None:
            device, protocol = self.device(), 2 if self.manifest.kernels else 1
            pool = pool_for(self.threads, protocol) if self.threads > self._iree_threads else None
            self._session = Session(self.vmfb, self.manifest, device, pool)
            if self.manifest.device == "cpu":
                weakref.finalize(self._session, device.allocator.trim).atexit = False
        return self._session

    def prepare(self, signature: Signature, padded_rows: tuple[int, ...] = ()) -> Invoker:
        if padded_rows:
            whole = self.invokers.get(signature.function) or self.prepare(signature)
            skipping = self.invokers[signature.function, padded_rows] = self.session().skipping(whole, padded_rows)
            return skipping
        try:
            invoker = self.invokers[signature.function] = self.session().invoker(signature)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"IREE cannot load {self.name}: {devices.cause_of(error)}") from error
        return invoker

    def reset(self) -> None:
        self._lost_state = ""
        if self._session and (function := self.manifest.reset):
            (self.invokers.get(function) or self.prepare(Signature(function, function, (), ())))([])
        elif self.manifest.stateful:  # a module of format 1 has to be loaded again
            self.invokers.clear()
            self._session = None

    def snapshot(self) -> Snapshot:
        if not (variables := self._variables()):
            return Snapshot(fingerprint(self.vmfb.data), {})
        with self.session().state(changed=False) as state:
            return snapshots.take(fingerprint(self.vmfb.data), variables, state)

    def restore(self, snapshot: Snapshot) -> None:
        snapshots.check(snapshot, fingerprint(self.vmfb.data))
        if self._variables():
            if self._lost_state:
                self.reset()  # the unused part of a cache may hold anything now
            session = self.session()
            self.lose_state(_INTERRUPTED)
            with session.state(changed=True) as state:
                snapshots.put(snapshot, state)
            self._lost_state = ""

    def _variables(self) -> list[StateVariable]:
        if self.manifest.stateful and not self.manifest.state:
            raise UnsupportedError(f"{self.name} was compiled before there were snapshots; compile the model again")
        return self.manifest.state.variables if self.manifest.state else []

    def lose_state(self, cause: str) -> None:
        """Refuse calls until the state is whole again. One that finds no invoker asks for the session."""
        if self.manifest.stateful:
            self.invokers.clear()
            self._lost_state = cause

    def after_interruption(self) -> None:
        """A loop that IREE controls is still running. Any other call has ended, but its results are lost."""
        if self.manifest.has_loops:
            self._abandon(_INTERRUPTED)
        self.lose_state(_INTERRUPTED)

    def after_fork(self) -> None:
        """IREE's worker threads do not follow a fork, so the child loads the module again."""
        self.lock = threading.Lock()
        if self._session and (self._iree_threads > 1 or self.manifest.device != "cpu"):
            self._abandon(_FORKED)

    def before_exit(self) -> None:
        """A daemon thread that came out of IREE while Python shuts down would abort it. So only this one calls now."""
        lock, gate = self.lock, threading.RLock()
        gate.acquire()
        self.lock = gate
        lock.acquire(timeout=_SECONDS_TO_FINISH)

    def _abandon(self, cause: str) -> None:
        _abandoned.append((self._session, dict(self.invokers)))  # closing it would wait for its threads
        self.invokers.clear()
        self._session, self._lost_state = None, cause if self.manifest.stateful else ""


def _check_machine(manifest: Manifest, name: str) -> None:
    installed = version_of("iree-base-runtime")
    if not _OLDEST_IREE <= _release(manifest.iree_version) <= _release(installed):
        raise FileError(
            f"{name} was compiled by IREE {manifest.iree_version}, and the runtime here is {installed}; "
            "compile the model again"
        )
    if manifest.device != "cpu":
        return
    remedy = "run it on such a machine, or compile the model here with --target host"
    if manifest.architecture != host.architecture():
        raise UnsupportedError(f"{name} is for {manifest.architecture}, and this is {host.architecture()}; {remedy}")
    if (
        host.calls_as_win64()
        and (manifest.own_threads or manifest.kernels)
        and not getattr(manifest.kernels, "win64", 0)
    ):
        raise UnsupportedError(f"{name} was compiled before tosakit ran on Windows; compile the model again")
    if missing := [feature for feature in manifest.features if not host.features().get(feature, True)]:
        raise UnsupportedError(f"{name} needs a CPU with {', '.join(missing)}, which this one lacks; {remedy}")


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


_programs: weakref.WeakSet[_Program] = weakref.WeakSet()
_abandoned: list[object] = []


def _after_fork() -> None:
    for program in _programs:
        program.after_fork()


@atexit.register
def _before_exit() -> None:
    for program in list(_programs):
        program.before_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
