"""Reading what IREE will launch from its IR at two phases of compilation.

After `dispatch-creation` each dispatch still has a body of its own, with tensor types. After `stream`, equal
ones share an export, but the order, the fills and copies, and the allocations are final.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from tosakit.compiler.cost.sizes import Sizes
from tosakit.compiler.cost.traffic import Traffic
from tosakit.compiler.cpu.plan.accounting import Work
from tosakit.compiler.tosa import Block, Op, Origin

PHASES = ("dispatch-creation", "stream")
FLAGS = ("--mlir-print-debuginfo", "--mlir-elide-elementsattrs-if-larger=8")

_LOAD, _STORE = (f"iree_tensor_ext.dispatch.tensor.{name}" for name in ("load", "store"))
_ALIASES = ("flow.tensor.reshape", "flow.tensor.bitcast", "tensor.expand_shape", "tensor.collapse_shape")
_NOT_ARITHMETIC = re.compile(r"arith\.(constant|index_cast\w*)|linalg\.(fill|yield|index|copy|transpose|(un)?pack)")
_ARITHMETIC = re.compile(r"(arith|math|linalg|iree_linalg_ext)\.\w+")

# How strongly a launch is tied to an op: it is named after it, does its elementwise part, or does its reduction.
NAMED, ELEMENTWISE, REDUCES = range(3)


@dataclass(frozen=True)
class Launch:
    """A kernel, a fill or a copy. `ties` are keyed by the `Origin.index` of the ops that it came from."""

    name: str
    is_dispatch: bool
    traffic: Traffic
    ties: dict[int, int]
    output: str = ""
    computes: bool = False
    work: Work | None = None  # of a kernel of our own, several of which may share a dispatch
    block: int = 0  # launches of one block run equally often; -1 for one that holds its own loops
    phase: int | None = None  # its number in the plan


@dataclass
class Launches:
    items: list[Launch] = field(default_factory=list)
    dispatches: int = 0
    constant_bytes: int | None = 0  # None for those of the module as it is
    allocated_bytes: int = 0  # the most at one time, results included


def read_launches(dispatches: ir.Module, stream: ir.Module, symbol: str) -> Launches:
    launches = Launches()
    constants: dict[ir.Value, int] = {}
    bodies: dict[str, deque[Launch]] = defaultdict(deque)
    for op in _walk(dispatches, symbol):
        if op.name == "flow.dispatch.workgroups":
            bodies[str(op.mlir.location)].append(_generated_kernel(op, constants))
    launches.constant_bytes = sum(constants.values())

    sizes, allocated = Sizes(stream), 0
    for op in _walk(stream, symbol):
        view, found = op.mlir.opview, []
        if op.name == "stream.cmd.dispatch":
            launches.dispatches += 1
            name = op.mlir.attributes["entry_points"][0].value[-1]
            found = [replace(_next_body(bodies[str(op.mlir.location)]) or _builtin(op, sizes), name=name)]
        elif op.name == "stream.cmd.copy":
            found = [Launch("copy", False, Traffic(0, sizes.of(view.length), sizes.of(view.length)), _named(op))]
        elif op.name == "stream.cmd.fill":
            found = [Launch("fill", False, Traffic(0, 0, sizes.of(view.target_length)), _named(op))]
        elif op.name in ("stream.resource.alloca", "stream.resource.alloc"):
            allocated += sizes.of(view.storage_size)
            launches.allocated_bytes = max(launches.allocated_bytes, allocated)
        elif op.name == "stream.resource.dealloca":
            allocated -= sizes.of(view.operand_size)
        launches.items += (replace(launch, block=_basic_block(op)) for launch in found)
    return launches


def _next_body(same_place: deque[Launch]) -> Launch | None:
    """Dispatches of one location keep their order. IREE may repeat one, so the last stays."""
    return same_place.popleft() if len(same_place) > 1 else next(iter(same_place), None)


def _basic_block(op: Op) -> int:
    operation = op.mlir
    while operation.parent.name.startswith("stream."):
        operation = operation.parent
    return abs(hash(operation.block))


def _walk(module: ir.Module, symbol: str) -> Iterator[Op]:
    for block in Op(ir.SymbolTable(module.operation)[symbol]).regions:
        yield from block.walk()


def _generated_kernel(op: Op, constants: dict[ir.Value, int]) -> Launch:
    body, operands = op.regions[0], list(op.mlir.opview.arguments)
    ties, read, written = _named(op), {True: 0, False: 0}, 0
    for inner in body.ops:
        if inner.name == _LOAD:
            constant = _constant_behind(operands[inner.mlir.operands[0].arg_number])
            if constant is not None:
                constants[constant] = _bytes(constant)
            read[constant is not None] += _bytes_fetched(inner.mlir.result)
        elif inner.name == _STORE:
            written += _bytes(inner.mlir.operands[0])
        elif inner.name == "arith.constant" and isinstance(inner.mlir.result.type, ir.ShapedType):
            constants[inner.mlir.result] = _bytes(inner.mlir.result)
            read[True] += _bytes_fetched(inner.mlir.result)
    computes = False
    for inner, tie in _work(body):
        computes |= tie > NAMED
        for index in _named(inner):
            ties[index] = max(tie, ties.get(index, NAMED))
    return Launch("", True, Traffic(read[True], read[False], written), ties, _outputs(op), computes)


def _work(body: Block) -> Iterator[tuple[Op, int]]:
    for op in body.walk():
        if op.name == "linalg.generic":
            yield op, REDUCES if "reduction" in str(op.mlir.attributes["iterator_types"]) else NAMED
        elif _ARITHMETIC.fullmatch(op.name) and not _NOT_ARITHMETIC.fullmatch(op.name):
            on_indices = any(isinstance(value.type, ir.IndexType) for value in op.mlir.operands)
            yield op, REDUCES if "linalg" in op.name else NAMED if on_indices else ELEMENTWISE


def _builtin(op: Op, sizes: Sizes) -> Launch:
    """A dispatch that IREE adds late, such as a fill with a 64-bit value. Only its bindings tell its traffic."""
    accesses = [attribute.value for attribute in op.mlir.attributes["resource_accesses"]]
    lengths = [sizes.of(value) for value in op.mlir.opview.resource_lengths]
    read, written = (sum(n for n, access in zip(lengths, accesses, strict=True) if access & bit) for bit in (1, 2))
    return Launch("", True, Traffic(0, read, written), _named(op))


def _named(op: Op) -> dict[int, int]:
    return dict.fromkeys((index for index in _indices(op.mlir.location) if index >= 0), NAMED)


def _indices(location: ir.Location) -> Iterator[int]:
    if isinstance(location, ir.FusedLoc):
        for part in location.locations:
            yield from _indices(part)
    elif isinstance(location, ir.CallSiteLoc):
        yield from _indices(location.callee)
    else:
        yield Origin.of(location).index


def _constant_behind(value: ir.Value) -> ir.Value | None:
    while not isinstance(value.owner, ir.Block):
        op = value.owner.operation
        if op.name.endswith(".constant") or (op.name == "util.global.load" and "is_immutable" in op.attributes):
            return value
        if op.name not in _ALIASES:
            break
        value = op.operands[0]
    return None


def _bytes(value: ir.Value) -> int:
    return math.prod(value.type.shape) * _element_bytes(value)


def _element_bytes(value: ir.Value) -> int:
    bits = getattr(value.type.element_type, "width", 64)
    return 1 << max(bits - 1 >> 3, 0).bit_length()  # IREE stores whole bytes, rounded up to a power of two


def _bytes_fetched(value: ir.Value) -> int:
    """A tensor that is only indexed into, like an embedding table, is read no more often than it is indexed."""
    fetches = 0
    for use in value.uses:
        user = use.owner.operation
        if use.operand_number or user.name not in ("tensor.extract", "iree_linalg_ext.gather"):
            return _bytes(value)
        loop = user.parent.operation if user.name == "tensor.extract" else user
        fetches += math.prod(loop.results[0].type.shape) if "linalg" in loop.name else 1
    return min(_bytes(value), fetches * _element_bytes(value))


def _outputs(op: Op) -> str:
    return ", ".join(f"{value.type.element_type}{list(value.type.shape)}" for value in op.mlir.results)
