"""Timing one stage's code on this CPU, without the second or so that a run of IREE's compiler takes."""

from __future__ import annotations

import ctypes
import io
import time
from collections.abc import Mapping

import numpy as np

from tosakit.compiler.cpu.codegen.constants import ConstantPool, Packing
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Derived, Ring, round_up
from tosakit.compiler.cpu.kernels.stage import Program, Stage
from tosakit.compiler.cpu.layout.library import definition
from tosakit.compiler.cpu.llvm import worker
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.abi.launch import HEADER_BYTES

_MOST_WEIGHT_BYTES = 64 << 20


class Stopwatch:
    """In a model the other layers push a stage's weights out of cache, so it takes turns with copies of them."""

    def __init__(self, stage: Stage, program: Program, rings: Mapping[Tensor, Ring], model_bytes: int) -> None:
        frame = stage.write(program, rings)
        text = "\n".join([*frame.code.declarations, f"define void @stage{definition(frame)}"])
        self._engine = worker.loaded(text)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(frame.parameters) + 2))
        self._function, self._items = signature(self._engine.get_function_address("stage")), program.items
        self._memory: list[np.ndarray] = []
        constants, pool, written = frame.constants.drain(), ConstantPool(), io.BytesIO()
        self._offsets = [pool.place(each if isinstance(each, Packing) else _zeros_for(each)) for each in frame.packings]
        pool.write(written)
        weights = np.frombuffer(written.getbuffer(), np.uint8)
        copies = min(max(min(model_bytes, _MOST_WEIGHT_BYTES) // (weights.size + 1), 1), 64)
        self._weights = [self._allocate(weights.size, weights) for _ in range(copies)]
        sizes = [frame.scratch_bytes, *(tensor.size * tensor.dtype.itemsize for tensor in stage.tensors)]
        fills = [0, *(0x7F * (tensor in stage.lengths) for tensor in stage.tensors)]  # a call of the full length
        self._others = [self._allocate(constants.size, constants), *map(self._allocate, sizes, fills)]

    def seconds(self) -> float:
        self._weights.append(self._weights.pop(0))
        arguments = [*self._others, *(self._weights[0] + offset for offset in self._offsets), 0, self._items]
        start = time.perf_counter()
        self._function(*arguments)
        return time.perf_counter() - start

    def _allocate(self, size: int, contents: np.ndarray | int = 0) -> int:
        memory = np.empty(size + 2 * CACHE_LINE, np.uint8)
        address = round_up(memory.ctypes.data, CACHE_LINE)
        memory[address - memory.ctypes.data :][:size] = contents
        self._memory.append(memory)
        return address


def _zeros_for(derived: Derived | None) -> Packing:
    return Packing.dense(np.zeros(derived.nbytes if derived else HEADER_BYTES, np.uint8))
