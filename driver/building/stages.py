"""Sorting a function's ops into as few stages as can be, which take turns on the host and off it."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tosakit.compiler.cost.rows import grouped
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.cut import reads_of
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.traits import ACCESSES, ALIASES
from tosakit.compiler.tosa.core.types import is_int48


@dataclass(frozen=True)
class Stage:
    offloaded: bool
    ops: list[Op]


def stages_of(
    ops: Sequence[Op], can_offload: Callable[[Op], bool], *, whole_layers: bool, apart: Container[Op] = ()
) -> list[Stage]:
    """With `whole_layers`, the ops of one source op stay together, and leave the host only if all of them can.

    Those that are `apart` do not count as their source op's.
    """
    leaders, needs = _units(ops, lambda op: whole_layers and op not in apart)
    sides: dict[Op, bool | None] = {}
    for unit in grouped(ops, leaders.__getitem__):
        able = all(map(can_offload, unit))
        sides[leaders[unit[0]]] = None if able and all(op.name in ALIASES for op in unit) else able

    def starting(offloaded: bool) -> list[Stage]:
        """Each unit takes the first turn of its side at which its inputs are ready, so no order has fewer turns."""
        turns: dict[Op, int] = {}
        for unit in graphlib.TopologicalSorter(needs).static_order():
            ready = max((turns[other] for other in needs[unit]), default=int(offloaded))
            turns[unit] = ready + (sides[unit] is not None and sides[unit] != ready % 2)
        ordered = sorted(ops, key=lambda op: turns[leaders[op]])
        return [Stage(turns[leaders[s[0]]] % 2 == 1, s) for s in grouped(ordered, lambda op: turns[leaders[op]])]

    return min(map(starting, (False, True)), key=lambda stages: (sum(s.offloaded for s in stages), len(stages)))


def variables_in(op: Op) -> list[str]:
    return [access.attrs["name"] for access in ops_within(op) if access.name in ACCESSES]


def _units(ops: Sequence[Op], stays_with_layer: Callable[[Op], bool]) -> tuple[dict[Op, Op], dict[Op, set[Op]]]:
    """What cannot be cut: for each op the one that leads its unit, and for each leader those that it needs."""
    units = {op: [op] for op in ops}

    def join(members: Iterable[Op]) -> None:
        largest, *others = sorted({id(units[op]): units[op] for op in members}.values(), key=len, reverse=True)
        for other in others:
            largest += other
            units.update(dict.fromkeys(other, largest))

    ties: dict[Hashable, list[Op]] = {}
    for op in ops:
        # No array holds an int48, so one cannot pass between parts.
        keys: list[Hashable] = [x for x in (*reads_of(op), *op.results) if is_int48(x.dtype) and x.producer in units]
        if stays_with_layer(op) and ((origin := op.origin).index >= 0 or origin.layer):
            keys.append(origin)
        for key in (*keys, *variables_in(op)):
            ties.setdefault(key, []).append(op)
    for members in ties.values():
        join(members)
    producers = {op: [producer for x in reads_of(op) if (producer := x.producer) in units] for op in ops}
    while True:
        leaders = {op: unit[0] for op, unit in units.items()}
        needs = _between(leaders, producers)
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            join(error.args[1])
        else:
            return leaders, needs


def _between(leaders: Mapping[Op, Op], producers: Mapping[Op, list[Op]]) -> dict[Op, set[Op]]:
    needs: dict[Op, set[Op]] = {leader: set() for leader in leaders.values()}
    for op, before in producers.items():
        needs[leaders[op]].update(leaders[other] for other in before if leaders[other] != leaders[op])
    return needs
