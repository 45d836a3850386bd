"""Copying an instance's state out and back.

A snapshot is a fingerprint of the model, each variable that is kept whole, and then the part of each cache that is in
use. The counters are among the former, so a snapshot says how long it must be.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.entries import module_text
from tosakit.compiler.backend.c.instance import Instance
from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, Index, Pointer, Value
from tosakit.compiler.tosa.core.filled import Filled

_FINGERPRINT_BYTES = 4


class Snapshots:
    def __init__(self, name: str, lowered: LoweredModule, filled: Mapping[str, Filled]) -> None:
        self._lowered, self._variables = lowered, lowered.plan.variables
        self._target = lowered.plan.options.target
        kept = self._variables.keys()
        self._caches = {name: part for name, part in filled.items() if name in kept and part.counter in kept}
        self._starts: dict[str, int] = {}  # in a snapshot, of the variables that are kept whole
        self._fixed_bytes = _FINGERPRINT_BYTES
        for variable in (variable for variable in kept if variable not in self._caches):
            self._starts[variable] = self._fixed_bytes
            self._fixed_bytes += self._bytes(variable)
        self.public = [f"{name}_{function}" for function in ("snapshot_bytes", "snapshot", "restore")]

    @property
    def most_bytes(self) -> int:
        return self._fixed_bytes + sum(map(self._bytes, self._caches))

    def assembly(self, seal: int) -> str:
        size, (measure, save, restore) = self._target.new_code().index(0).type, self.public
        fingerprint = self._fingerprint(seal)
        return module_text(
            {
                f"{size} @{measure}(ptr %memory)": self._measure(seal),
                f"i32 @{save}(ptr %memory, ptr %buffer, {size} %bytes)": self._save(seal, fingerprint),
                f"i32 @{restore}(ptr %memory, ptr %buffer, {size} %bytes)": self._restore(seal, fingerprint),
            }
        )

    def _fingerprint(self, seal: int) -> int:
        """The same layers with other weights would go on from this state without a sign of the mistake."""
        total = seal & 0xFFFFFFFF
        for packing in self._lowered.weights.placed.values():
            total = zlib.crc32(np.ascontiguousarray(packing.source).data, total)
        return total

    def _measure(self, seal: int) -> Code:
        code, instance = self._begin(seal)
        size = code.variable(code.index(0))
        with instance.when_ready():
            size.store(self._size(code, lambda counter: self._in_memory(instance, counter)))
        code.returns(size.load())
        return code

    def _save(self, seal: int, fingerprint: int) -> Code:
        code, instance = self._begin(seal)
        buffer, room = Pointer(code, "%buffer", I8), Value(code, "%bytes", code.index_type)
        with instance.when_ready():
            fits = room.compare("uge", self._size(code, lambda counter: self._in_memory(instance, counter)))
            with instance.unless_failing(code.address(buffer).convert(BOOL) & fits, codes.BAD_SNAPSHOT):
                _copy(buffer, code.variable(code.constant(fingerprint, I32)), _FINGERPRINT_BYTES)
                self._transfer(instance, buffer, _copy)
        code.returns(instance.status.load())
        return code

    def _restore(self, seal: int, fingerprint: int) -> Code:
        code, instance = self._begin(seal)
        buffer, size = Pointer(code, "%buffer", I8), Value(code, "%bytes", code.index_type)
        has_counters = code.address(buffer).convert(BOOL) & size.compare("uge", self._fixed_bytes)
        with instance.when_initialised(), instance.unless_failing(has_counters, codes.BAD_SNAPSHOT):
            is_whole = size.equals(self._size(code, lambda counter: buffer + self._starts[counter]))
            with instance.unless_failing(is_whole & _int32_at(buffer).equals(fingerprint), codes.BAD_SNAPSHOT):
                self._transfer(instance, buffer, lambda saved, live, count: _copy(live, saved, count))
                instance.mark(is_sound=True)
        code.returns(instance.status.load())
        return code

    def _begin(self, seal: int) -> tuple[Code, Instance]:
        code = self._target.new_code()
        return code, Instance(code, seal, self._target.alignment)

    def _bytes(self, variable: str) -> int:
        tensor, _ = self._variables[variable]
        return tensor.size * tensor.dtype.itemsize

    def _in_memory(self, instance: Instance, variable: str) -> Pointer:
        return instance.memory.cast(I8) + self._lowered.header_bytes + self._variables[variable][1].at

    def _runs(self, cache: str, counter: Pointer) -> tuple[int, Value]:
        """How many stretches of a cache are in use, and the bytes of each."""
        shape, axis = self._variables[cache][0].shape, self._caches[cache].axis
        used = counter.code.index(_int32_at(counter).at_least(0).at_most(shape[axis]))
        return math.prod(shape[:axis]), used * (self._bytes(cache) // math.prod(shape[: axis + 1]))

    def _size(self, code: Code, counter_at: Callable[[str], Pointer]) -> Value:
        runs = (self._runs(cache, counter_at(part.counter)) for cache, part in self._caches.items())
        return sum((size * count for count, size in runs), code.index(self._fixed_bytes))

    def _transfer(self, instance: Instance, buffer: Pointer, copy: Callable[[Pointer, Pointer, Index], None]) -> None:
        """`copy` takes a place in the snapshot, one in the memory, and a count of bytes."""
        for variable, start in self._starts.items():
            copy(buffer + start, self._in_memory(instance, variable), self._bytes(variable))
        saved = buffer + self._fixed_bytes
        for cache, part in self._caches.items():
            count, size = self._runs(cache, self._in_memory(instance, part.counter))
            for run in buffer.code.loop(0, count):
                copy(saved + size * run, self._in_memory(instance, cache) + run * (self._bytes(cache) // count), size)
            saved += size * count


def _copy(target: Pointer, source: Pointer, count: Index) -> None:
    code, size = target.code, target.code.index(count)
    code.external(f"llvm.memcpy.p0.p0.{size.type}", target, source, size, code.constant(False, BOOL))


def _int32_at(place: Pointer) -> Value:
    """A snapshot need not be aligned."""
    return place.cast(I8).load(4).bitcast(I32)
