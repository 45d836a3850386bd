"""Kernels that do nothing but multiply and add, or nothing but read, for measuring this CPU's roofline."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np

from tosakit.compiler import cpu
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE
from tosakit.compiler.cpu.codegen.value import F32, I64, Index, Pointer, Value
from tosakit.compiler.cpu.llvm import worker
from tosakit.compiler.tosa.core.types import DType

_CHAINS = 12  # enough independent sums to hide the latency of two pipelines, and few enough for 16 registers
_STEPS = 400_000
_TURNS = 8
_BYTES_READ = 192 << 20  # by each bandwidth kernel, and the largest working set
_CACHE_SIZES = (12 << 10, 192 << 10, 3 << 20)  # for each thread: within the first, second and third levels


def operations_per_second(dtype: DType, threads: int) -> float:
    """Of the product that the kernels use for inputs of `dtype`."""
    dot, lanes = (target := cpu.target_for("host")).dot(dtype), target.lanes

    def multiply_add(total: Value, data: Pointer, _: Index) -> Value:
        factor = data.cast(dot.dtype).load(lanes * dot.group)
        return dot.step(total, total.bitcast(dot.dtype) if dot.group > 1 else total.convert(dot.dtype), factor)

    seconds = _Probe(multiply_add, dot.accumulator).seconds(threads, _CHAINS * CACHE_LINE, 1, _STEPS)
    return 2 * dot.group * lanes * _CHAINS * _STEPS * threads / seconds


def bytes_per_second(threads: int) -> dict[int, float]:
    """By the size of the data that is read over and over."""
    lanes = cpu.target_for("host").lanes
    probe = _Probe(lambda total, data, vector: total + (data + vector * lanes).load(lanes), F32)
    rates, step_bytes = {}, 4 * lanes * _CHAINS
    for size in [*(size * threads for size in _CACHE_SIZES if size * threads < _BYTES_READ // 4), _BYTES_READ]:
        repeats, steps = _BYTES_READ // size, size // threads // step_bytes
        rates[size] = threads * repeats * steps * step_bytes / probe.seconds(threads, size // threads, repeats, steps)
    return rates


class _Probe:
    """`step` takes one chain's total, the data and a running number to its next total."""

    def __init__(self, step: Callable[[Value, Pointer, Index], Value], dtype: DType) -> None:
        target = cpu.target_for("host")
        code, lanes = target.new_code(), target.lanes
        data = Pointer(code, "%data", dtype)
        totals = [(data + chain * lanes).load(lanes) for chain in range(_CHAINS)]
        for _ in code.loop(0, Value(code, "%repeats", I64), carrying=totals):
            for number in code.loop(0, Value(code, "%steps", I64), carrying=totals):
                totals[:] = [step(total, data, number * _CHAINS + chain) for chain, total in enumerate(totals)]
        for chain, total in enumerate(totals):
            (data + chain * lanes).store(total)
        head = "define void @probe(ptr %data, i64 %repeats, i64 %steps)"
        self._engine = worker.loaded("\n".join([*code.declarations, f"{head} {code}"]))
        self._function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._engine.get_function_address("probe"))

    def seconds(self, threads: int, size: int, repeats: int, steps: int) -> float:
        """The best of several turns, in which all threads start together, each on `size` bytes of its own."""
        barrier = Barrier(threads)

        def turns(data: np.ndarray) -> list[float]:
            times = []
            for _ in range(_TURNS):
                barrier.wait()
                times.append(time.perf_counter())
                self._function(data.ctypes.data + -data.ctypes.data % CACHE_LINE, repeats, steps)
                times.append(time.perf_counter())
            return times

        with ThreadPoolExecutor(threads) as pool:
            times = np.array(list(pool.map(turns, np.full((threads, size + CACHE_LINE), 0, np.uint8))))
        return float((times[:, 1::2].max(0) - times[:, ::2].min(0)).min())
