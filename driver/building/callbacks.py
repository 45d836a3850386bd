"""Compiling a module some of whose ops a user's code runs: a device's parts, or custom ops."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from tosakit.building.parts import HOST, Cutter, Part
from tosakit.building.stages import stages_of, variables_in
from tosakit.compiler.cost.rows import grouped
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.chain import Chain, Link, Wiring
from tosakit.runtime.executable import Executable

Callbacks: TypeAlias = Mapping[str, Callable[..., Any]]


def chain(module: Module, callbacks: Callbacks, build: Callable[[Module], Executable]) -> Chain:
    """`build` compiles what lies between the callbacks."""
    if not isinstance(callbacks, Mapping) or not all(map(callable, callbacks.values())):
        raise UsageError(f"callbacks maps the names of devices and custom ops to functions, not {callbacks!r}")

    def link(part: Part) -> Link:
        ports = f"{part.name} on {part.target}", part.inputs, part.outputs
        if part.target != HOST:
            return Link(*ports, functools.partial(callbacks[part.target], part))
        executable = build(part.module)
        return Link(*ports, executable, executable.reset if part.module.variables else None)

    parts, wiring = parts_for(module, callbacks)
    return Chain(wiring, list(map(link, parts)), stateful=any(map(variables_in, module.walk())))


def parts_for(module: Module, callbacks: Collection[str]) -> tuple[list[Part], Wiring]:
    """Each runs on the host, or through the callback of that name."""
    _check(module, callbacks)
    cutter = Cutter(module.clone())

    def target(op: Op) -> str:
        return next((name for name in _runners(op) if name in callbacks), HOST)

    pieces, counts = [], Counter[str]()
    for stage in stages_of(cutter.ops, lambda op: target(op) != HOST, whole_layers=False):
        for ops in _runs(stage.ops, target) if stage.offloaded else [stage.ops]:
            runner = target(ops[0]) if stage.offloaded else HOST
            is_device = runner == ops[0].tags.get("device")
            pieces.append((str(ops[0].tags["part"]) if is_device else f"{runner}{counts[runner]}", runner, ops))
            counts[runner] += 1
    return cutter.cut(pieces)


def _runners(op: Op) -> list[str]:
    """The names under which a callback could claim it."""
    names = [op.tags.get("device"), op.attrs["operator_name"] if op.name == "tosa.custom" else None]
    return [str(name) for name in names if name is not None]


def _runs(ops: list[Op], target: Callable[[Op], str]) -> list[list[Op]]:
    """A device's part is one call, and so is each custom op. Only neighbours are joined, so the order holds."""
    keys, count = {}, 0
    for before, op in zip([None, *ops], ops, strict=False):
        is_device = target(op) == op.tags.get("device")
        count += before is None or not is_device or target(before) != target(op)
        keys[op] = count
    return grouped(ops, keys.__getitem__)


def _check(module: Module, callbacks: Collection[str]) -> None:
    known = {name for op in module.walk() for name in _runners(op)}
    for name in callbacks:
        if name not in known or name == HOST:
            offered = f"it has {', '.join(map(repr, sorted(known)))}" if known else "partition it first"
            raise UsageError(f"the model has no parts for a device {name!r}, and no such custom op; {offered}")
    for outer in module.walk():
        for op in ops_within(outer):
            if set(_runners(op)) & set(callbacks) and not set(_runners(outer)) & set(callbacks):
                raise UnsupportedError(f"{op} is inside a loop or a conditional, where no callback can run; unroll it")
