"""The innermost loop of an int8 product: a few patches of the input against a few channels' weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I16, I32, Index, Pointer, Value
from tosakit.compiler.tosa.core.types import Array

WORD, VECTOR = 4, 16  # bytes

_BODY_INSTRUCTIONS = 96  # of an unrolled loop: its branch costs three cycles or more, and its copies cost flash
_LOOP_INSTRUCTIONS = 4
_MOST_WIDENED_BYTES = 4096


@dataclass(frozen=True)
class Tile(ABC):
    """`pixels` × `channels` sums of `depth` products each, which all stay in registers."""

    pixels: int
    channels: int
    depth: int

    step: ClassVar[int]  # the products of each sum that one step adds
    shapes: ClassVar[Sequence[tuple[int, int]]]  # that fit the registers

    @classmethod
    def candidates(cls, weights_ok: Array) -> list[Self]:
        return [cls(*shape, weights_ok.shape[1]) for shape in cls.shapes]

    def instructions(self, pixels: int, channels: int) -> float:
        """For a whole product, with a smaller tile for the pixels that are left over."""
        whole, rest = divmod(pixels, self.pixels)
        steps = ceil_div(self.depth, self.step)
        per_tile = steps * (self._step_instructions + _LOOP_INSTRUCTIONS / self._unrolled) + 2 * _LOOP_INSTRUCTIONS
        left_over = replace(self, pixels=rest).instructions(rest, channels) if rest else 0
        return whole * per_tile * ceil_div(channels, self.channels) + left_over

    @property
    def stored_depth(self) -> int:
        return round_up(self.depth, min(self.step, WORD))

    @property
    def layout(self) -> tuple[object, ...]:
        """Tiles with the same one can share their weights."""
        return type(self).__name__, self.channels

    def packed(self, weights_ok: Array) -> Array:
        """Each group of channels in the order in which it is read, and then what the last vector reads beyond it."""
        padding = (0, -len(weights_ok) % self.channels), (0, self.stored_depth - self.depth)
        groups = np.pad(weights_ok, padding).reshape(-1, self.channels, self.stored_depth)
        return np.concatenate([self._interleaved(groups).reshape(-1), np.zeros(VECTOR, I8)])

    def prepared(self, frame: Frame, patches: list[Pointer]) -> list[Pointer]:
        """The patches in the form that `sums` takes, which all the groups of channels then share."""
        return patches

    def sums(self, patches: Sequence[Pointer], weights: Pointer) -> list[Value]:
        """By pixel, then by channel."""
        code = weights.code
        totals = [code.constant(0, I32)] * (self.pixels * self.channels)
        for start, count in self._steps(weights, totals):
            self._add(totals, patches, weights + start * self.channels, start, count)
        return totals

    def _steps(self, weights: Pointer, carrying: list[Value]) -> Iterator[tuple[Index, int]]:
        for first, length in weights.code.spans(self.depth, self._unrolled * self.step, carrying):
            for offset in range(0, length, self.step):
                yield first + offset, min(self.step, length - offset)

    @property
    def _unrolled(self) -> int:
        return 1 << (max(_BODY_INSTRUCTIONS // self._step_instructions, 1).bit_length() - 1) if self.step > 1 else 4

    @property
    def _step_instructions(self) -> int:
        return self.pixels + self.channels + self.pixels * self.channels

    def _interleaved(self, groups: Array) -> Array:
        steps = [groups[:, :, start : start + self.step] for start in range(0, self.stored_depth, self.step)]
        return np.concatenate([step.reshape(len(groups), -1) for step in steps], 1)

    @abstractmethod
    def _add(self, totals: list[Value], patches: Sequence[Pointer], weights: Pointer, start: Index, count: int) -> None:
        """One step, from `start` in the patches. Only the last has a `count` below `step`."""


class PlainTile(Tile):
    step = 1
    shapes = ((1, 1), (1, 2), (2, 2))

    def _add(self, totals: list[Value], patches: Sequence[Pointer], weights: Pointer, start: Index, count: int) -> None:
        inputs = [(patch + start).load().convert(I32) for patch in patches]
        for c in range(self.channels):
            weight = (weights + c).load().convert(I32)
            for p, x in enumerate(inputs):
                totals[p * self.channels + c] += x * weight


class HeliumTile(Tile):
    """VMLADAVA adds 16 products to one of the six or seven even registers."""

    step = VECTOR
    shapes = ((1, 1), (1, 2), (1, 3), (1, 4), (1, 6), (2, 2), (2, 3), (3, 2), (4, 1))

    @property
    def _unrolled(self) -> int:
        """A low-overhead loop needs no unrolling, but starting one takes longer than a few steps."""
        return 4 if self.depth <= 5 * VECTOR else 2

    def _add(self, totals: list[Value], patches: Sequence[Pointer], weights: Pointer, start: Index, count: int) -> None:
        code = weights.code
        inputs = [_vector(patch + start, count) for patch in patches]
        flags = [code.constant(0, I32)] * 3  # signed, adding, and with no lanes exchanged
        for c in range(self.channels):
            vector = (weights + c * round_up(count, WORD)).load(VECTOR)
            for p, x in enumerate(inputs):
                at = p * self.channels + c
                totals[at] = code.intrinsic("arm.mve.vmldava.v16i8", [*flags, totals[at], x, vector], I32, 1)


def _vector(pointer: Pointer, count: int) -> Value:
    """The tail is predicated: its other lanes are zeros, and their memory is not touched."""
    if count == VECTOR:
        return pointer.load(VECTOR)
    code, kind = pointer.code, f"<{VECTOR} x i8>"
    mask = code.intrinsic("arm.mve.vctp8", [code.constant(count, I32)], BOOL, VECTOR)
    code.declarations.add(f"declare {kind} @llvm.masked.load.v16i8.p0(ptr, {mask.type}, {kind})")
    call = f"call {kind} @llvm.masked.load.v16i8.p0({pointer}, {mask}, {kind} zeroinitializer)"
    return Value(code, code.define(call, pure=False), I8, VECTOR)


@dataclass(frozen=True)
class DspTile(Tile):
    """SMLAD adds two products of 16 bits. Each half of a word of weights holds two channels' bytes, `a` and `b`.

    SXTB16 takes out the `a`s. With `is_mixed` a half is the number `256 * b + a`, and is multiplied as it is: the sum
    for `b` is what remains when that for `a` is taken off. This saves an instruction and a register.
    """

    is_mixed: bool = False

    step = WORD
    shapes = ((1, 2), (1, 4), (2, 2))  # with six totals, a pointer goes to the stack

    @classmethod
    def candidates(cls, weights_ok: Array) -> list[Self]:
        """A mixed half must fit 16 bits, and a sum for `b` 24."""
        seconds = np.abs(weights_ok[1::2].astype(I32))
        is_mixed = bool(seconds.max(initial=0) < 128 and 128 * seconds.sum(1).max(initial=0) < 1 << 23)
        tiles = [replace(tile, is_mixed=is_mixed) for tile in super().candidates(weights_ok)]
        return [tile for tile in tiles if tile.pixels == 1 or 2 * tile.pixels * tile.depth <= _MOST_WIDENED_BYTES]

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self.is_mixed

    @property
    def _step_instructions(self) -> int:
        inputs = 3 if self.pixels == 1 else 2 * self.pixels
        return inputs + self.channels * (3 - self.is_mixed + 2 * self.pixels)

    def _interleaved(self, groups: Array) -> Array:
        """A step takes a word's even bytes first, as SXTB16 gives them."""
        quads = groups.reshape(len(groups), self.channels // 2, 2, -1, 2, 2).transpose(2, 0, 3, 5, 1, 4).astype(I16)
        a, b = quads
        halves = 256 * b + (a if self.is_mixed else a & 255)
        return np.ascontiguousarray(halves, I16).view(I8)

    def prepared(self, frame: Frame, patches: list[Pointer]) -> list[Pointer]:
        """Several pixels are widened once and interleaved, so that one pointer reads them all."""
        if self.pixels == 1:
            return patches
        widened = frame.scratch(self.pixels * self.stored_depth // 2, I32)
        whole = self.depth // WORD

        def widen(quad: Index, count: int) -> None:
            for p, patch in enumerate(patches):
                for parity, pair in enumerate(_widened(load_bytes(patch + quad * WORD, count))):
                    (widened + (2 * quad + parity) * self.pixels + p).store(pair)

        for quad in frame.code.loop(0, whole):
            widen(quad, WORD)
        if self.depth % WORD:
            widen(whole, self.depth % WORD)
        return [widened.cast(I16)]

    def sums(self, patches: Sequence[Pointer], weights: Pointer) -> list[Value]:
        """Every register is spoken for, so LLVM is kept from adding pointers of its own and from loading early."""
        code, input_bytes = weights.code, 1 if self.pixels == 1 else 2 * self.pixels
        addresses = [code.index(code.address(pointer)) for pointer in (patches[0], weights)]
        state = [*addresses, *[code.constant(0, I32)] * (self.pixels * self.channels)]
        for _, length in code.spans(self.depth, self._unrolled * WORD, state):
            (x, w), totals = (code.pointer(address, I8) for address in state[:2]), state[2:]
            for start in range(0, length, WORD):
                self._add(totals, [x], w + start * self.channels, start, min(WORD, length - start))
            state[:] = [_pinned(state[0] + length * input_bytes), _pinned(state[1] + length * self.channels), *totals]
        totals = state[2:]
        if self.is_mixed:
            totals[1::2] = [(both - a) >> 8 for a, both in zip(totals[::2], totals[1::2], strict=True)]
        return totals

    def _add(self, totals: list[Value], patches: Sequence[Pointer], weights: Pointer, start: Index, count: int) -> None:
        code, [patch] = weights.code, patches
        own = _widened(load_bytes(patch + start, count)) if self.pixels == 1 else None
        widened = (patch + start * 2 * self.pixels).cast(I32)
        for parity in (0, 1):
            for c in range(0, self.channels, 2):
                word = (weights + (parity * self.channels + c) * 2).cast(I32).load()
                a, b = _widened(word)
                for p in range(self.pixels):
                    x = own[parity] if own else (widened + parity * self.pixels + p).load()
                    for at, pair in enumerate((a, word if self.is_mixed else b), p * self.channels + c):
                        totals[at] = code.intrinsic("arm.smlad", [x, pair, totals[at]], I32, 1)
        totals[:] = map(_pinned, totals)


def _pinned(value: Value) -> Value:
    """Through an empty statement of assembly, which costs nothing, hides the value, and that no load moves across."""
    return Value(
        value.code, value.code.define(f'call i32 asm sideeffect "", "=r,0,~{{memory}}"({value})', pure=False), I32
    )


def _widened(word: Value) -> list[Value]:
    """Its even bytes as two int16, and its odd ones."""
    return [word.code.intrinsic("arm.sxtb16", [each], I32, 1) for each in (word, word.call("fshr", word, 8))]


def load_bytes(pointer: Pointer, count: int) -> Value:
    """Up to four, at any address, as the low end of an int32."""
    code, kind = pointer.code, f"i{8 * count}"
    name = code.define(f"load {kind}, {pointer}, align 1", pure=False)
    return Value(code, name, I32) if count == WORD else code.value(f"zext {kind} {name} to i32", I32)


TILES: dict[str, type[Tile]] = {"": PlainTile, "dsp": DspTile, "helium": HeliumTile}
