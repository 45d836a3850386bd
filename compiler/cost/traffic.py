"""The memory that a group of TOSA ops reads, writes and keeps alive, when the group runs as one kernel."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from iree.compiler import ir

from tosakit.compiler.cost.arithmetic import has_bias
from tosakit.compiler.cost.schedule import Schedule, behind_regions, behind_views
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.traits import ALIASES, CONTROL, PRODUCTS
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base.errors import UsageError

Bytes = int | Fraction
Width = float | str | None  # the bytes of one element as the user gives them: a number, a name, or its own

# These hand tensors on, or name memory that exists anyway.
_HAND_ON = {*CONTROL, "tosa.variable_read", "func.call"}
_NO_TRAFFIC = {*ALIASES, *_HAND_ON}
_READS_ONLY_ITS_RESULT = ("tosa.gather", "tosa.slice")
_HIDING_SCORE = -1e4  # BERT's; others add -1e9, the lowest float or -inf


@dataclass(frozen=True)
class Precision:
    """Bytes for each weight and each activation, in place of their own. None keeps their own."""

    weight: Bytes | None = None
    activation: Bytes | None = None

    @classmethod
    def of(cls, *widths: Width) -> Precision:
        for width in widths:
            if width is not None and not (isinstance(width, Real) and 0 < float(width) < math.inf):
                raise UsageError(f"the bytes of a weight or an activation must be a positive number, not {width!r}")
        return cls(*(None if width is None else Fraction(str(float(width))) for width in widths))

    def bytes_of(self, elements: int, dtype: DType, *, weight: bool = False) -> Bytes:
        """Indices, masks and integer accumulators keep their size at any precision."""
        wanted = self.weight if weight else self.activation
        is_data = dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)
        return elements * (wanted if wanted is not None and is_data else dtype.itemsize)


@dataclass(frozen=True)
class Traffic:
    weights_read: Bytes = 0
    activations_read: Bytes = 0
    written: Bytes = 0


def traffic_of(group: Sequence[Op], precision: Precision) -> Traffic:
    """Each tensor from outside is read once, and each that is used outside is written once."""
    members = set(group)
    reads: dict[Tensor, list[int]] = defaultdict(list)
    for op in group:
        for tensor, elements in _reads(op):
            if (maker := tensor.producer) not in members or maker.name in _NO_TRAFFIC or _updates_state(maker):
                reads[tensor].append(elements)
    read: dict[bool, Bytes] = {True: 0, False: 0}
    for tensor, parts in reads.items():
        elements = min(sum(parts), max(tensor.size, *parts))  # a gather may fetch one row many times
        is_mask = _is_mask(tensor)
        weight = _is_constant(tensor) and not is_mask
        read[weight] += (Precision() if is_mask else precision).bytes_of(elements, tensor.dtype, weight=weight)
    stored = [op.operands[0] for op in group if op.name == "tosa.variable_write" and not _is_idle_write(op)]
    stored += [op.operands[2] for op in group if _updates_state(op)]
    written = sum(precision.bytes_of(tensor.size, tensor.dtype) for tensor in (*outputs_of(group), *stored))
    return Traffic(read[True], read[False], written)


def outputs_of(group: Sequence[Op]) -> list[Tensor]:
    members = set(group)
    return [
        result
        for op in group
        if op.name not in _NO_TRAFFIC and not _updates_state(op)
        for result in op.results
        if any(user not in members or user.name in _NO_TRAFFIC for user in _consumers(result))
    ]


def parameter_bytes(ops: Iterable[Op], precision: Precision) -> Bytes:
    """The constants that the ops read. One that several layers share counts once."""
    sizes: dict[object, Bytes] = {}
    for op in ops:
        for tensor, _ in _reads(op):
            if (producer := tensor.producer) is not None and producer.name == "tosa.const" and not _is_mask(tensor):
                sizes[_identity_of(producer)] = precision.bytes_of(tensor.size, tensor.dtype, weight=True)
    return sum(sizes.values())


def _identity_of(const: Op) -> object:
    """MLIR stores equal constants once, but two biases that are both still zero are two parameters."""
    values, weight = const.mlir.attributes["values"], const.result
    if not isinstance(values, ir.DenseElementsAttr):
        return const
    if not values.is_splat:
        return values
    number = weight.numpy().flat[0]  # any but 0 and 1 stands in for a matrix on torch's meta device, which may be tied
    return (number, weight.size) if weight.rank > 1 and number not in (0, 1) else const


def peak_activation_bytes(schedule: Schedule, groups: Sequence[Sequence[Op]], precision: Precision) -> Bytes:
    """The most that is alive at once if the groups run in order and each tensor is freed after its last use."""
    return max(live_bytes(schedule, groups, precision))


def live_bytes(schedule: Schedule, groups: Sequence[Sequence[Op]], precision: Precision) -> list[Bytes]:
    """What is alive as the call starts, and as each group does."""
    position = {op: index for index, op in enumerate(schedule.times)}
    end = len(position)
    finish = {op: position[group[-1]] for group in groups for op in group}
    births = dict.fromkeys(schedule.entry.arguments, 0)
    for group in groups:
        handed_on = [result for op in group if op.name in _HAND_ON for result in op.results]
        births |= dict.fromkeys([*outputs_of(group), *handed_on], position[group[0]])

    def last_use(user: Op) -> int:
        if user.name == "tosa.yield":
            user = Op(user.mlir.parent)
        return finish.get(user, end if user.name == "func.return" else 0)

    changes: list[Bytes] = [0] * (end + 2)
    for tensor, birth in births.items():
        size = precision.bytes_of(tensor.size, tensor.dtype)
        changes[birth] += size
        changes[max([birth, *map(last_use, _consumers(tensor))]) + 1] -= size
    alive = list(itertools.accumulate(changes))
    return [alive[0], *(alive[position[group[0]]] for group in groups)]


def _updates_state(op: Op) -> bool:
    """Whether it is a scatter into a variable, such as a cache, that needs no copy of what the variable held."""
    if op.name != "tosa.scatter" or not (read := behind_views(op.operands[0]).producer):
        return False
    if read.name != "tosa.variable_read" or len(list(_consumers(read.result, through_state=False))) > 1:
        return False
    writes = (user for user in _consumers(op.result) if user.name == "tosa.variable_write")
    return any(write.attrs["name"] == read.attrs["name"] for write in writes)


def _is_idle_write(op: Op) -> bool:
    maker = behind_views(op.operands[0]).producer if op.name == "tosa.variable_write" else None
    return maker is not None and _updates_state(maker)


def _consumers(tensor: Tensor, *, through_state: bool = True) -> Iterator[Op]:
    """The users of a tensor, of its views, and of what it becomes when it is updated in place."""
    pending = [tensor]
    while pending:
        for user in (current := pending.pop()).users:
            if user.name in ALIASES or (through_state and _updates_state(user) and user.operands[0] == current):
                pending.append(user.result)
            else:
                yield user


def _is_constant(tensor: Tensor) -> bool:
    return (producer := tensor.producer) is not None and producer.name == "tosa.const"


def _is_mask(tensor: Tensor) -> bool:
    """A constant of bools, or one that is added to scores and holds only zeros and numbers that hide a score."""
    if tensor.constant is None or tensor.dtype.kind != "f":
        return tensor.constant is not None and tensor.dtype.kind == "b"
    if any(user.name != "tosa.add" for user in _consumers(tensor)):
        return False
    hides = tensor.constant <= _HIDING_SCORE
    return bool(hides.any() and (hides | (tensor.constant == 0)).all())


def _reads(op: Op) -> Iterator[tuple[Tensor, int]]:
    """Each tensor that the op fetches from memory, with the number of elements fetched."""
    if op.name in _NO_TRAFFIC or _is_idle_write(op):
        return
    for position, operand in enumerate(op.operands):
        if not isinstance(operand.mlir.type, ir.ShapedType) or (position == 0 and _updates_state(op)):
            continue
        tensor = behind_regions(operand)
        elements = op.result.size if position == 0 and op.name in _READS_ONLY_ITS_RESULT else operand.size
        if stored := compact.storage_of(tensor):
            yield from ((each, math.ceil(each.size * elements / operand.size)) for each in stored)
        elif not _is_constant(tensor) or _is_parameter(op, position):
            yield tensor, elements


def _is_parameter(op: Op, position: int) -> bool:
    """A scalar constant is part of the instruction, unless it is the weight or the bias of a very narrow layer."""
    if op.name in PRODUCTS:
        return position < 2 or (position == 2 and has_bias(op))
    if op.operands[position].size > 1 or (op.name, position) == ("tosa.gather", 0):
        return True
    product = behind_views(op.operands[1 - position]).producer if op.name == "tosa.add" else None
    return product is not None and product.name == "tosa.matmul" and product.origin == op.origin
