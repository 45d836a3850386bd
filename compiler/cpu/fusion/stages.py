"""Dividing the ops of a block into stages, and the ops that are left to IREE."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Expression, data_operands, is_elementwise, is_supported
from tosakit.compiler.cpu.codegen.views import ALIASES, View, is_view
from tosakit.compiler.cpu.fusion import control
from tosakit.compiler.cpu.fusion.anchors import Anchor, find_anchor, is_row_reduction
from tosakit.compiler.cpu.fusion.statements import Move, Statement, reads_of
from tosakit.compiler.cpu.kernels import cortex_m, custom
from tosakit.compiler.cpu.kernels.elementwise import Map, copy_of
from tosakit.compiler.cpu.kernels.padded import length_behind
from tosakit.compiler.cpu.kernels.reduction import Reduction
from tosakit.compiler.cpu.kernels.scatter import Scatter, ScatterReduce
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.tosa import Block, Op, Tensor
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops.checks import is_check

# Bounds the registers, the arguments and the compile time of one stage.
_MAX_FUSED_OPS = 48
_MAX_STAGE_INPUTS = 12


def fuse(
    block: Block, results: Sequence[Tensor | None] | None, variables: Mapping[str, Tensor], options: Options
) -> list[Statement]:
    """Every statement that the block needs, in an order in which they can run.

    What the block returns is moved to `results`. Without them its terminator is left to IREE, as is any access to
    a variable that is not among `variables`.
    """
    return _Fusion(block, results, variables, options).statements()


def has_effects(op: Op) -> bool:
    is_tosa = op.name.startswith("tosa.") and op.name != "tosa.yield"
    is_special = op.name.startswith("tosa.variable") or is_check(op)
    return not is_tosa or is_special or bool(op.regions) or not op.results


def _can_move(*tensors: Tensor) -> bool:
    return is_supported(*tensors) and all(x.size for x in tensors)


@dataclass
class _Epilogue:
    anchor: Anchor
    ops: list[Op]


class _Fusion:
    def __init__(
        self, block: Block, results: Sequence[Tensor | None] | None, variables: Mapping[str, Tensor], options: Options
    ) -> None:
        self._results, self._variables, self._options = results, variables, options
        self._ops = block.ops
        self._order = {op: position for position, op in enumerate(self._ops)}
        self._claimed: set[Op] = set()
        self._epilogues: dict[Op, _Epilogue] = {}
        # Where a value is wanted, if that is inside a concatenation or a padded tensor.
        self._destinations: dict[Tensor, View] = {}

    def statements(self) -> list[Statement]:
        # The last anchor chooses first, so that a residual add goes to the branch that finishes last.
        for op in reversed(self._ops):
            if op not in self._claimed and (anchor := find_anchor(op)):
                epilogue = _Epilogue(anchor, self._grow_forwards(anchor))
                self._epilogues[[*anchor.ops, *epilogue.ops][-1]] = epilogue
                self._claimed.update(anchor.ops, epilogue.ops)
        wanted: set[Tensor] = set()
        statements: list[Statement] = []
        for op in reversed(self._ops):
            if has_effects(op) or any(result in wanted for result in op.results):
                found = self._effects_of(op, wanted) if has_effects(op) else self._stages_for(op, wanted)
                for statement in [op] if found is None else found:
                    wanted.update(reads_of(statement))
                    statements.append(statement)
        return statements[::-1]

    def _effects_of(self, op: Op, wanted: set[Tensor]) -> Sequence[Statement] | None:
        options = self._options
        if op == self._ops[-1]:
            if self._results is None:
                return None
            moved = [(x, target) for x, target in zip(op.operands, self._results, strict=True) if target is not None]
            return [Move(*pair, options) for pair in moved[::-1]] if _can_move(*(x for x, _ in moved)) else None
        if op.name.startswith("tosa.variable") and op.attrs["name"] in self._variables:
            variable = self._variables[op.attrs["name"]]
            if op.operands:
                return [Move(op.operands[0], variable, options, [op])]
            return [Move(variable, op.result, options, [op])] if op.result in wanted else []
        if not _can_move(*op.operands, *op.results):
            return None
        if is_check(op):
            return [control.check(op, options)]
        build = {"tosa.while_loop": control.loop, "tosa.cond_if": control.conditional}.get(op.name)
        flow = build and build(op, partial(fuse, variables=self._variables, options=options), options)
        return [flow] if flow else None

    def _stages_for(self, op: Op, wanted: set[Tensor]) -> list[Stage] | None:
        if op in self._epilogues:
            stage = self._anchored(self._epilogues[op], op.result)
        elif op.name in ("tosa.concat", "tosa.pad") and is_supported(op.result):
            return self._assemble(op, wanted)
        elif op.name == "tosa.scatter" and is_supported(op.result):
            return [Scatter(op, self._options), Move(op.operands[0], op.result, self._options)]
        elif operator_of(op.mlir) == "tosakit.scatter_reduce" and is_supported(op.result):
            return [ScatterReduce(op, self._options), Move(op.operands[0], op.result, self._options)]
        elif is_elementwise(op) or is_row_reduction(op):
            stage = self._map(op)
        elif is_view(op) and op.name not in ALIASES and is_supported(op.result):
            stage = copy_of(op.result, View.whole(op.result), self._options, [op])
        else:
            return custom.stages_for(op, self._options)
        if destination := self._destinations.get(op.result):
            own, stage.destination = stage.destination, destination
            if not stage.fits(stage.domain):
                stage.destination = own
                copy = Map([], op.result, Expression.reading(own.reshape(destination.shape) or own), self._options)
                copy.destination = destination
                return [copy, stage]
        return [stage]

    def _is_free(self, op: Op | None) -> bool:
        return op in self._order and op not in self._claimed

    def _grow_forwards(self, anchor: Anchor) -> list[Op]:
        """The longest chain that ends in a single value, as narrow as any along the way."""
        seed = anchor.ops[-1].result
        ops: list[Op] = []
        best, narrowest = 0, seed.dtype.itemsize
        pending, expression = set(seed.users), Expression([], seed, anchor.shape, seed)
        while pending and len(ops) < _MAX_FUSED_OPS and all(self._is_free(op) for op in pending):
            op = min(pending, key=self._order.__getitem__)
            if not (op.name in ALIASES or is_elementwise(op)) or op.result.size != seed.size:
                break
            if op.name == "tosa.select" and length_behind(View.of(op.operands[0]).base):
                break  # it writes every row, and the anchor then need not
            expression.extend(op)
            if not expression.fits(anchor.shape) or len(expression.inputs) > _MAX_STAGE_INPUTS // 2:
                break
            ops.append(op)
            pending.remove(op)
            dtype = op.result.dtype
            if not pending and op.name not in ALIASES and dtype.kind != "b" and dtype.itemsize <= narrowest:
                best, narrowest = len(ops), dtype.itemsize
            pending.update(op.result.users)
        return ops[:best]

    def _grow_backwards(
        self, ops: list[Op], shape: Shape, seed: Tensor | None = None, *, rows: bool = False
    ) -> list[Op]:
        """`ops`, and the elementwise ops that feed them alone. With `rows`, reductions of the last axis too."""
        members, size = set(ops), math.prod(shape)
        queue = [-self._order[op] for op in ops]
        heapq.heapify(queue)
        seen, inputs = set(ops), set[Tensor]()
        while queue:
            op = self._ops[-heapq.heappop(queue)]
            if op not in members:
                is_full = len(members) >= _MAX_FUSED_OPS or len(inputs) >= _MAX_STAGE_INPUTS
                if is_full or not all(user in members for user in op.result.users):
                    continue
                if not self._can_join(op, shape, size, rows):
                    continue
                members.add(op)
                inputs.discard(op.result)
            for operand in data_operands(op)[: 1 if op.name == "tosa.avg_pool2d" else None]:
                producer = operand.producer
                if operand.constant is None and producer not in members:
                    inputs.add(operand)
                if producer and operand != seed and producer not in seen and self._is_free(producer):
                    seen.add(producer)
                    heapq.heappush(queue, -self._order[producer])
        return sorted(members, key=self._order.__getitem__)

    def _can_join(self, op: Op, shape: Shape, size: int, rows: bool) -> bool:
        if is_row_reduction(op):
            source = op.operands[0]
            return rows and source.size == size and source.shape[-1:] == shape[-1:] and self._stays_by_row(op, shape)
        if op.name in ALIASES:
            producer = View.dense(op.result).base.producer
            is_worthwhile = (
                producer and self._is_free(producer) and (is_elementwise(producer) or is_row_reduction(producer))
            )
            return bool(is_worthwhile) and (op.result.size == size or (rows and self._stays_by_row(op, shape)))
        if not is_elementwise(op):
            return False
        if op.result.size != size:
            return rows and self._stays_by_row(op, shape) and Expression([op], op.result, shape).fits(shape)
        return Expression([op], op.result, shape).fits(shape)

    def _stays_by_row(self, op: Op, shape: Shape) -> bool:
        """Whether the op has one value for each row, which its users spread along that same row."""
        if not shape or op.result.size * shape[-1] != math.prod(shape) or op.result.shape[-1:] != (1,):
            return False
        if op.name in ALIASES and op.operands[0].shape[-1:] != (1,):
            return False
        return all(user.name in ALIASES or user.result.shape[:-1] == op.result.shape[:-1] for user in op.result.users)

    def _anchored(self, epilogue: _Epilogue, result: Tensor) -> Stage:
        anchor, seed = epilogue.anchor, epilogue.anchor.ops[-1].result
        ops = self._grow_backwards(epilogue.ops, anchor.shape, seed)
        if anchor.build:
            expression = Expression(ops, result, anchor.shape, seed, anchor.range)
            return cortex_m.specialised(anchor.build([*anchor.ops, *ops], result, expression, self._options))
        before = self._grow_backwards(anchor.ops[:1], anchor.reduces)[:-1]
        operand = Expression(before, anchor.ops[0].operands[0], anchor.reduces)
        seed_range = anchor.range
        if anchor.ops[0].name == "tosa.reduce_sum" and seed.dtype.kind == "i":
            low, high = (int(bound) * anchor.reduces[1] for bound in operand.root.range)
            seed_range = (low, high) if low >= -(1 << 31) and high < 1 << 31 else seed_range
        expression = Expression(ops, result, anchor.shape, seed, seed_range)
        return Reduction([*anchor.ops, *before, *ops], result, expression, self._options, operand)

    def _map(self, op: Op) -> Stage:
        shape = (op.operands[0] if is_row_reduction(op) else op.result).shape or (1,)
        ops = self._grow_backwards([op], shape, rows=True)
        return Map(ops, op.result, Expression(ops, op.result, shape), self._options)

    def _assemble(self, op: Op, wanted: set[Tensor]) -> list[Stage] | None:
        """Each part is written in its place: by its own stage where nothing else needs it, or else by a copy."""
        parts = _parts(op)
        if parts is None:
            return None
        stages: list[Stage] = []
        if update := _as_update(op.result, parts):
            old, changes = update
            stages = [copy_of(part, destination, self._options, [op]) for part, destination in changes]
            return [*stages, Move(old, op.result, self._options)]
        for part, destination in parts:
            base = View.dense(part).base
            if self._can_redirect(op, part, base) and sum(View.dense(other).base == base for other, _ in parts) == 1:
                self._destinations[base] = destination
                wanted.add(base)
            else:
                stages.append(copy_of(part, destination, self._options, [] if stages else [op]))
        return stages

    def _can_redirect(self, op: Op, part: Tensor, base: Tensor) -> bool:
        while len(part.users) == 1 and part != base and (alias := part.producer):
            part = alias.operands[0]
        producer = part.producer
        if len(part.users) != 1 or producer not in self._order or producer is None:
            return False
        return producer in self._epilogues or is_elementwise(producer)


def _as_update(result: Tensor, parts: list[tuple[Tensor, View]]) -> tuple[Tensor, list[tuple[Tensor, View]]] | None:
    """If most of the result is one tensor's elements in their old places: that tensor, and the other parts."""

    def unmoved_base(part: Tensor, destination: View) -> Tensor | None:
        view = View.of(part)
        axes = zip(view.shape, view.strides, destination.strides, strict=True)
        stays = view.offset == destination.offset and all(size == 1 or a == b for size, a, b in axes)
        return view.base if stays and view.base.size == result.size and view.constant is None else None

    bases = [unmoved_base(*part) for part in parts]
    old = next((base for base in bases if base is not None), None)
    changes = [part for part, base in zip(parts, bases, strict=True) if base != old]
    return (old, changes) if old is not None and 4 * sum(x.size for x, _ in changes) <= result.size else None


def _parts(op: Op) -> list[tuple[Tensor, View]] | None:
    """The boxes that make up the result of a concat or a pad."""
    whole, operands = View.whole(op.result), op.operands
    rank = len(whole.shape)
    if op.name == "tosa.concat":
        axis = op.attrs["axis"]
        starts = np.cumsum([0, *(part.shape[axis] for part in operands)]).tolist()
        corners = [[start * (i == axis) for i in range(rank)] for start in starts]
        return [(part, whole.slice(corner, part.shape)) for part, corner in zip(operands, corners, strict=False)]
    source, amounts, fill = operands[0], operands[1].constant, operands[2].constant
    if amounts is None or fill is None or amounts.min() < 0:
        return None
    parts = []
    for axis, (before, _) in enumerate(amounts.reshape(-1, 2).tolist()):
        size = source.shape[axis]
        for start, count in ((0, before), (before + size, whole.shape[axis] - before - size)):
            if count:
                box = whole.slice(
                    [start * (i == axis) for i in range(rank)], (*whole.shape[:axis], count, *whole.shape[axis + 1 :])
                )
                parts.append((Tensor(np.broadcast_to(fill.reshape(()), box.shape)), box))
        whole = whole.slice(
            [before * (i == axis) for i in range(rank)], (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        )
    return [*parts, (source, whole)]
