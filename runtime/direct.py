"""Calling our kernels in a module that IREE has loaded, without its VM, which takes longer than a small model."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.launch import FIRST_TENSOR, MAILBOX, MEMORY, POSITION, TICKS, WEIGHTS
from tosakit.runtime.abi.manifest import Kernels as KernelsManifest
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.base.errors import RunError
from tosakit.runtime.memory import LARGE_BYTES, aligned_array, as_returned, byte_count
from tosakit.runtime.thread_pool import ThreadPool

try:
    from tosakit.runtime import _small_calls  # type: ignore[attr-defined]
except ImportError:  # it was installed without a C compiler
    _small_calls = None

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64)  # a call releases the GIL, and converts its argument faster if it is undeclared


class RefusedError(RunError):
    """A call failed before it changed any state."""


def matcher(specs: Sequence[TensorSpec]) -> Callable[[tuple[Any, ...]], bool]:
    """Tells whether arguments are plain arrays of exactly these types."""
    if _small_calls:
        return partial(_small_calls.are_like, tuple(np.broadcast_to(x.dtype.type(0), x.shape) for x in specs))
    types = [(spec.shape, spec.dtype) for spec in specs]
    return lambda arrays: [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in arrays] == types


class Kernels:
    """`module` keeps the addresses valid."""

    def __init__(self, run: int, weights: int, memory: int, manifest: KernelsManifest, module: object) -> None:
        self._run: Callable[..., int] = _RUN(run)
        self._address = run
        self._words = {WEIGHTS: weights, MEMORY: memory}
        self._manifest, self._module = manifest, module
        self._records: dict[int, ctypes.Array[ctypes.c_int64]] = {}

    def share_with(self, pool: ThreadPool, serve: int) -> None:
        self._words[MAILBOX] = pool.address
        self._run = pool.assisted(self._run, serve, self._module)

    def count_ticks(self, address: int) -> None:
        self._words[TICKS] = address
        for record in self._records.values():
            record[TICKS] = address

    def invoker(self, start: int, signature: Signature) -> Callable[[Sequence[NDArray[Any]]], Any]:
        """Small arrays are copied to and from buffers that are bound once. Large ones are used where they are."""
        specs = [*signature.inputs, *signature.outputs]
        record = (ctypes.c_int64 * (FIRST_TENSOR + len(specs)))()
        for word, value in {**self._words, POSITION: start}.items():
            record[word] = value
        self._records[start] = record
        buffers = list(map(aligned_array, specs))
        record[FIRST_TENSOR:] = [buffer.ctypes.data for buffer in buffers]
        count = len(signature.inputs)
        inputs, outputs, run = buffers[:count], buffers[count:], self._run
        is_large = [byte_count(spec) >= LARGE_BYTES for spec in specs]

        if _small_calls and not any(is_large):
            entry = partial(run, record) if MAILBOX in self._words else self._address
            finish = partial(self._finish, record)
            return partial(_small_calls.call, entry, ctypes.addressof(record), finish, tuple(inputs), tuple(outputs))

        def call(arrays: Sequence[NDArray[Any]]) -> Any:
            for position, array in enumerate(arrays):
                if is_large[position]:
                    is_usable = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
                    record[FIRST_TENSOR + position] = (array if is_usable else inputs[position]).ctypes.data
                    if is_usable:
                        continue
                inputs[position][...] = array
            results = outputs.copy()
            for position in fresh:
                results[position] = result = aligned_array(signature.outputs[position])
                record[FIRST_TENSOR + count + position] = result.ctypes.data
            if status := run(record):
                self._finish(record, status)
            for position in copied:
                results[position] = outputs[position].copy()
            return as_returned(results)

        fresh, copied = ([i for i, large in enumerate(is_large[count:]) if large == kind] for kind in (True, False))
        return call

    def _finish(self, record: ctypes.Array[ctypes.c_int64], status: int) -> None:
        """Python handles signals between the stretches of a long loop."""
        start = record[POSITION]
        try:
            while status > 0:
                record[POSITION] = status
                status = self._run(record)
        finally:
            record[POSITION] = start
        if status:
            message = self._manifest.failures[-1 - status]
            raise (RefusedError if message in self._manifest.harmless else RunError)(message)
