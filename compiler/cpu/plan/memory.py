"""Where each tensor of a launch lives, and which copies that makes needless."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, round_up
from tosakit.compiler.cpu.fusion.steps import Check, Jump, Label, Move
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


def bytes_of(tensor: Tensor) -> int:
    return round_up(tensor.size * tensor.dtype.itemsize, CACHE_LINE)


def assign_memory(
    program: Sequence[Instruction], fixed: Mapping[Tensor, Place], read_only: Collection[Tensor]
) -> tuple[list[Instruction], dict[Tensor, Place], int]:
    """The program without the moves that are not needed, each tensor's place, and the size of the arena.

    What is in a `fixed` place outlives the program.
    """
    buffers: dict[Tensor, _Buffer] = {}
    for position, instruction in enumerate(program):
        for tensor in (*_reads(instruction), *_writes(instruction)):
            buffer = buffers.setdefault(tensor, _Buffer([tensor], fixed.get(tensor)))
            buffer.read |= (tensor in _reads(instruction)) << position
            buffer.written |= (tensor in _writes(instruction)) << position
    dropped = _share_buffers(program, buffers, read_only)
    distinct = list(dict.fromkeys(buffers.values()))
    arena_bytes = _fill_arena([buffer for buffer in distinct if buffer.place is None], _loops(program))
    places = {tensor: buffer.place for tensor, buffer in buffers.items() if buffer.place}
    return [each for position, each in enumerate(program) if not dropped >> position & 1], places, arena_bytes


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


def _fill_arena(buffers: Sequence[_Buffer], loops: Sequence[tuple[int, int]]) -> int:
    """The largest first, each at the lowest offset that is free for its time. Reuse keeps the memory in cache."""
    taken: list[tuple[int, int, int, int]] = []  # start and end in memory, then in time
    for buffer in sorted(buffers, key=lambda buffer: -bytes_of(buffer.tensors[0])):
        touched = buffer.read | buffer.written
        first, last = (touched & -touched).bit_length() - 1, touched.bit_length() - 1
        for top, end in loops:  # inner ones end first
            if first <= end and last >= top and not top < first <= last < end:
                first, last = min(first, top), max(last, end)
        size, offset = bytes_of(buffer.tensors[0]), 0
        for start, stop in sorted(block[:2] for block in taken if block[2] <= last and block[3] >= first):
            if start >= offset + size:
                break
            offset = max(offset, stop)
        taken.append((offset, offset + size, first, last))
        buffer.place = Place(Region.ARENA, offset)
    return max((block[1] for block in taken), default=0)
