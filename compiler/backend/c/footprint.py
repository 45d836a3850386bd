"""The flash, RAM and stack that a library takes on a microcontroller, in all and by layer."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.memory import byte_count

# The compiler's helpers for 64-bit division and for floats, memcpy and sqrtf are not ours to measure.
_HELPER_STACK_BYTES = 128
_REALIGNMENT_BYTES = 16
_ALLOCATED, _SYMBOL_TABLE = 2, 2  # a flag and a type of ELF's sections


@dataclass(frozen=True)
class Layer:
    """One kernel's call. `flash` is the code and the weights that no earlier one has, and `ram` all that is in use."""

    layer: str
    kernel: str
    flash: int
    ram: int
    stack: int


@dataclass(frozen=True)
class Footprint:
    """`ram` is an instance, the stack, and the inputs and outputs of the largest function."""

    flash: int
    ram: int
    stack: int
    layers: list[Layer]

    def require_within(self, ram: int | None, flash: int | None) -> None:
        for kind, budget, remedy in (("ram", ram, "give it smaller inputs"), ("flash", flash, "prune it")):
            if budget is not None and (needed := getattr(self, kind)) > budget:
                most = max(self.layers, key=lambda layer: getattr(layer, kind), default=None)
                where = "its peak is at" if kind == "ram" else f"{most and most.flash:,} of them are for"
                raise UnsupportedError(
                    f"the model needs {needed:,} bytes of {'RAM' if kind == 'ram' else kind}, and has {budget:,}"
                    + (f"; {where} {most.kernel} in layer {most.layer!r}" if most else "")
                    + f". `tosakit cost --target` lists every layer; quantize the model, or {remedy}"
                )


def footprint_of(
    lowered: LoweredModule, signatures: Sequence[Signature], objects: Sequence[bytes], listing: str
) -> Footprint:
    """`objects` are those that a program links, and `listing` is their assembly language."""
    stacks = stack_depths(listing)
    stack = max(stacks.values())
    tensors = max(sum(map(byte_count, (*each.inputs, *each.outputs))) for each in signatures)
    ram = lowered.memory_bytes + stack + tensors
    code = {symbol: size for contents in objects for symbol, size in _symbol_sizes(contents)}
    kernels = {callee.symbol for callee in lowered.library.callees}
    above_kernels = stack - max((stacks[symbol] for symbol in kernels), default=0)
    layers = [
        Layer(
            _layer_of(stage),
            stage.name,
            code.pop(symbol, 0) + weight_bytes,
            ram - lowered.plan.arena_bytes + min(phase.live_bytes, lowered.plan.arena_bytes),
            above_kernels + stacks[symbol],
        )
        for function in lowered.plan.functions
        for launch in function.launches
        for phase in launch.phases
        for stage, (symbol, weight_bytes) in zip(phase.stages, lowered.calls[phase], strict=True)
    ]
    flash = sum(
        size for contents in objects for _, _, flags, _, _, size, *_ in _sections(contents) if flags & _ALLOCATED
    )
    return Footprint(flash, ram, stack, layers)


def _layer_of(stage: Stage) -> str:
    return next((op.origin.layer for op in stage.ops if op.origin.layer), "")


def stack_depths(listing: str) -> dict[str, int]:
    """Of each function with all that it calls. Nothing of ours is recursive, or called through a pointer."""
    bodies = dict(re.findall(r"^([\w.]+):\n\t\.fnstart\n(.*?)^\t\.fnend", listing, re.MULTILINE | re.DOTALL))
    depths: dict[str, int] = {}
    for symbol in bodies:
        _depth(symbol, bodies, depths)
    return depths


def _depth(symbol: str, bodies: Mapping[str, str], depths: dict[str, int]) -> int:
    if symbol not in bodies:
        return _HELPER_STACK_BYTES
    if symbol not in depths:
        callees = re.findall(r"^\tb[a-z]{0,3}(?:\.w)?\t([A-Za-z_][\w.]{2,})$", bodies[symbol], re.MULTILINE)
        deepest = max((_depth(callee, bodies, depths) for callee in callees), default=0)
        depths[symbol] = _frame_bytes(bodies[symbol]) + deepest
    return depths[symbol]


def _frame_bytes(body: str) -> int:
    """By the directives for unwinding. Around a call, a large frame may also make room that they do not show."""
    lists = re.findall(r"^\t\.(v?)save\t\{(.*)\}", body, re.MULTILINE)
    saved = sum((8 if is_double else 4) * len(registers.split(",")) for is_double, registers in lists)
    declared, taken = (
        sum(map(int, re.findall(pattern, body, re.MULTILINE)))
        for pattern in (r"^\t\.pad\t#(\d+)", r"^\tsub(?:w|\.w)?\tsp, (?:sp, )?#(\d+)")
    )
    return saved + max(declared, taken) + _REALIGNMENT_BYTES * (".setfp" in body)


def _sections(elf: bytes) -> list[tuple[int, ...]]:
    """Of a 32-bit object: each one's name, type, flags, address, offset, size, link and so on."""
    (start,), (count,) = struct.unpack_from("<I", elf, 32), struct.unpack_from("<H", elf, 48)
    return list(struct.iter_unpack("<10I", elf[start : start + 40 * count]))


def _symbol_sizes(elf: bytes) -> Iterator[tuple[str, int]]:
    sections = _sections(elf)
    for _, kind, _, _, offset, size, link, *_ in sections:
        for name, _, length, _ in struct.iter_unpack("<4I", elf[offset : offset + size * (kind == _SYMBOL_TABLE)]):
            start = sections[link][4] + name
            if length:
                yield elf[start : elf.index(0, start)].decode(), length
