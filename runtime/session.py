"""A .vmfb loaded on a device, and the path of a call into it. Nothing here checks inputs or takes a lock."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime import direct
from tosakit.runtime.abi import launch, mailbox
from tosakit.runtime.abi.manifest import Manifest
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.base import host
from tosakit.runtime.binding import rt
from tosakit.runtime.memory import LARGE_BYTES, aligned_array, as_returned, byte_count, prefer_huge_pages
from tosakit.runtime.signals import interruptible
from tosakit.runtime.thread_pool import ThreadPool

Array: TypeAlias = NDArray[Any]
Invoker: TypeAlias = Callable[[Sequence[Array]], Any]

_HOST_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_DEVICE_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
_USAGE = int(rt.BufferUsage.DEFAULT)
_ADDRESS = TensorSpec("address", (1,), np.dtype(np.int64))
_ATTACH = Signature(mailbox.ATTACH, "", (_ADDRESS,), (_ADDRESS,))
_instance = rt.VmInstance()


class Session:
    """The module's state lives as long as this does."""

    def __init__(self, vmfb: Array, manifest: Manifest, device: rt.HalDevice, pool: ThreadPool | None) -> None:
        self._manifest = manifest
        self._device = device
        self._module = rt.VmModule.wrap_buffer(_instance, vmfb)
        self._context = rt.VmContext(_instance, [rt.create_hal_module(_instance, device), self._module])
        self._invoke = self._context.invoke
        self._direct: direct.Kernels | None = None
        if manifest.kernels:
            addresses = TensorSpec("addresses", (6 if manifest.kernels.win64 else 4,), np.dtype(np.int64))
            self._bind = self.invoker(Signature(launch.BIND, "", (), (addresses,)))
            run, serve, weights, memory, *win64 = self._bind([]).tolist()
            run, serve = win64 if host.calls_as_win64() else (run, serve)
            prefer_huge_pages(memory, manifest.kernels.memory_bytes)
            self._direct = direct.Kernels(run, weights, memory, manifest.kernels, self._context)
            if pool:
                self._header()[launch.SHARED_MAILBOX] = pool.address
                self._direct.share_with(pool, serve)
        elif pool:
            [serve] = self.invoker(_ATTACH)([np.array([pool.address])])
        if pool:
            self._invoke = pool.assisted(self._invoke, int(serve), self._context)
        if manifest.has_loops:
            self._invoke = interruptible(self._invoke)

    def invoker(self, signature: Signature) -> Invoker:
        if self._direct and self._manifest.kernels and signature.function in self._manifest.kernels.starts:
            return self._direct.invoker(self._manifest.kernels.starts[signature.function], signature)
        function = self._module.lookup_function(signature.function)
        if self._manifest.device == "cpu":
            return self._cpu_invoker(function, signature)
        return self._gpu_invoker(function, signature)

    def skipping(self, invoker: Invoker, padded_rows: Sequence[int]) -> Invoker:
        """Every call of a function that may be padded goes through here, so none sees the counts of another."""
        if not self._direct:
            return invoker
        header = self._header()
        counts: list[ctypes.c_int64 | int] = list(padded_rows[: launch.MOST_PADDED_AXES])
        words = slice(launch.PADDED_ROWS, launch.PADDED_ROWS + len(counts))

        def call(arrays: Sequence[Array]) -> Any:
            header[words] = counts
            return invoker(arrays)

        return call

    def count_ticks(self, ticks: Array | None) -> None:
        """Have our kernels add each phase's time to `ticks`, from now on."""
        assert self._direct
        self._header()[launch.SHARED_TICKS] = address = 0 if ticks is None else ticks.ctypes.data
        self._direct.count_ticks(address)

    @contextmanager
    def state(self, *, changed: bool) -> Iterator[dict[str, Array]]:
        """Each variable by name. Those of our kernels are the memory itself, and IREE's are copies."""
        state = self._manifest.state
        assert state
        theirs = tuple(
            TensorSpec(x.name, tuple(x.shape), np.dtype(x.dtype)) for x in state.variables if x.offset is None
        )
        arrays: dict[str, Array] = {}
        if theirs:
            copies = self.invoker(Signature(state.read, "", (), theirs))([])
            arrays.update(zip([x.name for x in theirs], copies if len(theirs) > 1 else [copies], strict=True))
        memory = self._memory() if len(theirs) < len(state.variables) else 0
        for x in state.variables:
            if x.offset is not None:
                raw = (ctypes.c_char * (math.prod(x.shape) * np.dtype(x.dtype).itemsize)).from_address(
                    memory + x.offset
                )
                arrays[x.name] = np.frombuffer(memoryview(raw), x.dtype).reshape(x.shape)
        yield arrays
        if theirs and changed:
            self.invoker(Signature(state.write, "", theirs, ()))([arrays[x.name] for x in theirs])

    def _header(self) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * (launch.HEADER_BYTES // 8)).from_address(self._memory())

    def _memory(self) -> int:
        """IREE is free to move it in a call of its own."""
        return int(self._bind([])[3])

    def _cpu_invoker(self, function: rt.VmFunction, signature: Signature) -> Invoker:
        """Everything that a call does not change is built here, once: each step through the bindings is 1 to 5 µs."""
        staged = [aligned_array(spec) for spec in signature.inputs]
        arguments, results = rt.VmVariantList(len(staged)), rt.VmVariantList(len(signature.outputs))
        for array in staged:
            raw = array.reshape(-1).view(np.uint8)
            buffer = self._device.allocator.import_host_allocation(raw, _HOST_MEMORY, _USAGE)
            arguments.push_ref(rt.HalBufferView(buffer, array.shape, _element_type(array.dtype)))
        # A result of a stateful module may be the state itself, which the next call overwrites.
        layouts = [
            (position, spec.shape, spec.dtype, self._manifest.stateful or byte_count(spec) < LARGE_BYTES)
            for position, spec in enumerate(signature.outputs)
        ]
        invoke, fetch, view_type, ndarray = self._invoke, results.get_as_object, rt.HalBufferView, np.ndarray

        def call(arrays: Sequence[Array]) -> Any:
            for position, array in enumerate(arrays):
                staged[position][...] = array
            invoke(function, arguments, results)
            outputs: list[Array] = []
            for position, shape, dtype, copied in layouts:
                output = ndarray(shape, dtype, fetch(position, view_type).map())
                outputs.append(output.copy() if copied or _is_shared(output, staged + outputs) else output)
            return as_returned(outputs)

        return call

    def _gpu_invoker(self, function: rt.VmFunction, signature: Signature) -> Invoker:
        device, invoke, upload = self._device, self._invoke, self._device.allocator.allocate_buffer_copy

        def call(arrays: Sequence[Array]) -> Any:
            arguments, results = rt.VmVariantList(len(arrays)), rt.VmVariantList(len(signature.outputs))
            for array in arrays:
                dense = np.array(array, order="C")
                arguments.push_ref(upload(_DEVICE_MEMORY, _USAGE, device, dense, _element_type(dense.dtype)))
            invoke(function, arguments, results)
            views = [results.get_as_object(position, rt.HalBufferView) for position in range(len(results))]
            return as_returned([_download(device, *pair) for pair in zip(views, signature.outputs, strict=True)])

        return call


def _download(device: rt.HalDevice, view: rt.HalBufferView, spec: TensorSpec) -> Array:
    """IREE's own `DeviceArray.to_host` hands Vulkan memory that is not page-aligned, and fails."""
    source, usage = view.get_buffer(), int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)
    staging = device.allocator.allocate_buffer(_HOST_MEMORY, usage, source.byte_length())
    copied = rt.HalFence.create_at(device.create_semaphore(0), 1)
    device.queue_copy(source, staging, wait_semaphores=[], signal_semaphores=copied)
    copied.wait()
    return np.ndarray(spec.shape, spec.dtype, staging.map()).copy()


def _is_shared(output: Array, others: Sequence[Array]) -> bool:
    """IREE returns an input or an earlier result as it is when the function does."""
    return not output.flags.writeable or any(np.may_share_memory(output, other) for other in others)


def _element_type(dtype: np.dtype[Any]) -> rt.HalElementType:
    kind = {"b": "BOOL", "f": "FLOAT"}.get(dtype.kind, "INT")
    return getattr(rt.HalElementType, f"{kind}_{dtype.itemsize * 8}")
