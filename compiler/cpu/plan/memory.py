"""Where each tensor of a launch lives, and which copies that makes needless."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Ring, round_up
from tosakit.compiler.cpu.fusion.statements import Check, Jump, Label, Move
from tosakit.compiler.cpu.plan.records import Instruction, Place, Region
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa import Tensor

_ALWAYS = -1  # a set of positions is the bits of an int


@dataclass(eq=False)
class _Buffer:
    """Tensors that share memory, with the instructions that read it, write it, and must leave it as it is."""

    tensors: list[Tensor]
    place: Place | None
    read: int = 0
    written: int = 0
    live: int = 0
    moves: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Lifetime:
    """Of a buffer in the arena: its bytes, and the first and the last instruction that need it."""

    size: int
    first: int
    last: int


class Layout(NamedTuple):
    """`program` lacks the moves that are not needed."""

    program: list[Instruction]
    places: dict[Tensor, Place]
    arena_bytes: int


class Overlap(NamedTuple):
    """A phase can write `target` over `source`, if it starts at least so many bytes `below` that, or `above` it."""

    source: Tensor
    target: Tensor
    below: int
    above: int

    def goes_up(self, layout: Layout) -> bool:
        """Whether the phase must therefore begin with its last row."""
        source, target = (layout.places[x] for x in (self.source, self.target))
        return source.region is target.region is Region.ARENA and 0 < target.at - source.at < bytes_of(self.source, 1)


# For two buffers, how far the first one's start must lie below the second one's, where that is less than its size.
_Gaps: TypeAlias = Mapping[tuple[Lifetime, Lifetime], int]


def bytes_of(tensor: Tensor, alignment: int = CACHE_LINE) -> int:
    return round_up(tensor.size * tensor.dtype.itemsize, alignment)


def ring_bytes(tensor: Tensor, ring: Ring, alignment: int) -> int:
    return round_up(ring.rows * ring.row_size * tensor.dtype.itemsize, alignment)


def assign_memory(
    program: Sequence[Instruction], fixed: Mapping[Tensor, Place], read_only: Collection[Tensor]
) -> Layout:
    """What is in a `fixed` place outlives the program. The largest go first, and reuse keeps the memory in cache."""
    buffers = _Buffers(program, fixed, read_only, CACHE_LINE)
    return buffers.layout(_fill_arena(sorted(buffers.in_arena, key=lambda life: -life.size), {}))


def pack_memory(
    program: Sequence[Instruction],
    fixed: Mapping[Tensor, Place],
    read_only: Collection[Tensor],
    alignment: int,
    overlaps: Mapping[int, Overlap],
) -> Layout:
    """The same in the least room, with rings and scratch in the arena. `overlaps` are by position in `program`."""
    buffers, gaps = _Buffers(program, fixed, read_only, alignment), {}
    for position, phase in ((position, each) for position, each in enumerate(program) if isinstance(each, Phase)):
        sizes = {x: ring_bytes(x, ring, alignment) for x, ring in phase.rings.items()}
        sizes |= {} if phase.scratch is None else {phase.scratch: bytes_of(phase.scratch, alignment)}
        buffers.lives |= {x: Lifetime(size, position, position) for x, size in sizes.items()}
    for position, overlap in overlaps.items():
        source, target = (buffers.lives.get(x) for x in (overlap.source, overlap.target))
        others = {*_reads(program[position]), *_writes(program[position])} - {overlap.source, overlap.target}
        have_no_alias = source is not target and {source, target}.isdisjoint(map(buffers.lives.get, others))
        if source and target and have_no_alias and source.last == position == target.first:
            gaps[target, source] = min(round_up(overlap.below, alignment), target.size)
            gaps[source, target] = min(round_up(overlap.above, alignment), source.size)
    keys: list[Callable[[Lifetime], tuple[int, ...]]] = [
        lambda life: (-life.size,),
        lambda life: (-life.size, -life.first),
        lambda life: (life.first, -life.size),
        lambda life: (-life.last, -life.size),
    ]
    layouts = (buffers.layout(_fill_arena(sorted(buffers.in_arena, key=key), gaps)) for key in keys)
    return min(layouts, key=lambda layout: layout.arena_bytes)


def lifetimes(
    program: Sequence[Instruction], fixed: Mapping[Tensor, Place], read_only: Collection[Tensor], alignment: int
) -> dict[Tensor, Lifetime]:
    """Of the tensors in the arena. Those that share a buffer share one."""
    return _Buffers(program, fixed, read_only, alignment).lives


class _Buffers:
    def __init__(
        self,
        program: Sequence[Instruction],
        fixed: Mapping[Tensor, Place],
        read_only: Collection[Tensor],
        alignment: int,
    ) -> None:
        buffers: dict[Tensor, _Buffer] = {}
        for position, instruction in enumerate(program):
            for tensor in (*_reads(instruction), *_writes(instruction)):
                buffer = buffers.setdefault(tensor, _Buffer([tensor], fixed.get(tensor)))
                buffer.read |= (tensor in _reads(instruction)) << position
                buffer.written |= (tensor in _writes(instruction)) << position
        dropped, loops = _share_buffers(program, buffers, read_only), _loops(program)
        self._program = [each for position, each in enumerate(program) if not dropped >> position & 1]
        self._places = {tensor: buffer.place for tensor, buffer in buffers.items() if buffer.place}
        self.lives: dict[Tensor, Lifetime] = {}
        for buffer in (buffer for buffer in dict.fromkeys(buffers.values()) if buffer.place is None):
            self.lives |= dict.fromkeys(buffer.tensors, _lifetime(buffer, loops, alignment))

    @property
    def in_arena(self) -> list[Lifetime]:
        return list(dict.fromkeys(self.lives.values()))

    def layout(self, offsets: Mapping[Lifetime, int]) -> Layout:
        places = {tensor: Place(Region.ARENA, offsets[life]) for tensor, life in self.lives.items()}
        size = max((offset + life.size for life, offset in offsets.items()), default=0)
        return Layout(self._program, self._places | places, size)


def _reads(instruction: Instruction) -> list[Tensor]:
    if isinstance(instruction, Jump | Check):
        return [] if instruction.unless is None else [instruction.unless]
    return instruction.inputs if isinstance(instruction, Phase) else []


def _writes(instruction: Instruction) -> list[Tensor]:
    return instruction.outputs if isinstance(instruction, Phase) else []


def _move_in(instruction: Instruction) -> Move | None:
    return instruction.stages[0] if isinstance(instruction, Phase) and isinstance(instruction.stages[0], Move) else None


def _loops(program: Sequence[Instruction]) -> list[tuple[int, int]]:
    labels = {each: position for position, each in enumerate(program) if isinstance(each, Label)}
    jumps = [(labels[each.target], position) for position, each in enumerate(program) if isinstance(each, Jump)]
    return [(top, end) for top, end in jumps if top < end]


def _share_buffers(
    program: Sequence[Instruction], buffers: dict[Tensor, _Buffer], read_only: Collection[Tensor]
) -> int:
    """Give both sides of a move one buffer, unless one is written while the other is needed. Returns those moves."""
    moves = {
        position: (move.inputs[0], move.output)
        for position, move in enumerate(map(_move_in, program))
        if move and move.moves_nothing and move.inputs
    }
    liveness, loops = _Liveness(program), _loops(program)
    for position, sides in moves.items():
        for tensor in sides:
            buffer = buffers[tensor]
            if not buffer.moves:
                buffer.live = _ALWAYS if tensor in read_only else liveness.of(buffer)
            buffer.moves[position] = sides

    def worth(position: int) -> tuple[int, int]:
        return sum(top < position < end for top, end in loops), bytes_of(moves[position][0])

    dropped = 0
    for position in sorted(moves, key=worth, reverse=True):
        a, b = (buffers[tensor] for tensor in moves[position])
        if a is b or (a.place and b.place):
            continue
        between = sum(1 << each for each in a.moves.keys() & b.moves.keys())
        if (a.written & (b.live | b.read | b.written) | b.written & (a.live | a.read)) & ~between:
            continue
        read, written = (a.read | b.read) & ~between, (a.written | b.written) & ~between
        both = _Buffer(a.tensors + b.tensors, a.place or b.place, read, written, a.live | b.live, a.moves | b.moves)
        both.moves = {each: sides for each, sides in both.moves.items() if not between >> each & 1}
        buffers.update(dict.fromkeys(both.tensors, both))
        dropped |= between
    return dropped


class _Liveness:
    def __init__(self, program: Sequence[Instruction]) -> None:
        self._end = len(program)
        self._before: dict[int, list[int]] = defaultdict(list)
        self._moves = sum(1 << position for position, each in enumerate(program) if _move_in(each))
        labels = {each: position for position, each in enumerate(program) if isinstance(each, Label)}
        for position, each in enumerate(program):
            if isinstance(each, Jump):
                self._before[labels[each.target]].append(position)
            if not isinstance(each, Jump) or each.unless is not None:
                self._before[position + 1].append(position)
        # A call that fails keeps its state, so a check is a way out too.
        self._exits = [self._end, *(position for position, each in enumerate(program) if isinstance(each, Check))]

    def of(self, buffer: _Buffer) -> int:
        """The instructions after which the buffer's contents are still needed."""
        fills = buffer.written & (self._moves | -buffer.written)  # moves and the first write; others only add parts
        uses = buffer.read | buffer.written & ~fills
        pending = [position for position in range(uses.bit_length()) if uses >> position & 1]
        if buffer.place:
            pending += self._exits if buffer.place.region is Region.STATE else [self._end]
        live = 0
        while pending:
            for position in self._before[pending.pop()]:
                if not live >> position & 1:
                    live |= 1 << position
                    if not fills >> position & 1:
                        pending.append(position)
        return live


def _lifetime(buffer: _Buffer, loops: Sequence[tuple[int, int]], alignment: int) -> Lifetime:
    touched = buffer.read | buffer.written
    first, last = (touched & -touched).bit_length() - 1, touched.bit_length() - 1
    for top, end in loops:  # inner ones end first
        if first <= end and last >= top and not top < first <= last < end:
            first, last = min(first, top), max(last, end)
    return Lifetime(bytes_of(buffer.tensors[0], alignment), first, last)


def _fill_arena(lives: Sequence[Lifetime], gaps: _Gaps) -> dict[Lifetime, int]:
    """Each in turn, at the lowest offset that is free for its time."""
    offsets: dict[Lifetime, int] = {}
    for life in lives:
        taken = (
            (at - gaps.get((life, other), life.size), at + gaps.get((other, life), other.size))
            for other, at in offsets.items()
            if other.first <= life.last and other.last >= life.first
        )
        offset = 0
        for below, above in sorted(taken):
            if below >= offset:
                break
            offset = max(offset, above)
        offsets[life] = offset
    return offsets
