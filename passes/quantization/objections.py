"""What calibration shows that no grid can hold."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor
from tosakit.passes.quantization.calibration import Seen
from tosakit.passes.quantization.layer import Layer, is_float, value_of
from tosakit.passes.quantization.network import UNBOUNDED, Network
from tosakit.passes.quantization.softmax import MASKS_FROM, Softmax
from tosakit.passes.quantization.stores import Store
from tosakit.passes.quantization.tables import Table

UNSEEN = "no item of the calibration data reached it"
ONLY_ZEROS = "it follows an input that is zero in all the calibration data"
_UNSEEN_STATE = "it follows state that a signature writes which the calibration data did not reach"
_GROWING = "it follows state that keeps growing, which no range can hold"
_TOO_STEEP = "it is too steep for a table on the range of its input"
LARGEST = 1e8


def objection(layer: Layer, network: Network, seen: Seen) -> str | None:
    tensors = [x for x in (*layer.activations, layer.output) if is_float(x)]
    known = [each for x in tensors if (each := seen.range_of(x))]
    if len(known) < len(tensors):
        return UNSEEN
    if not all(each.peak < LARGEST for each in known) or _has_extreme_constant(layer):
        return UNBOUNDED
    if not layer.is_product and any(_is_masked(x, network, seen) for x in tensors):
        return UNBOUNDED
    return _TOO_STEEP if isinstance(layer, Table) and not layer.suits(known[0].rows) else None


def _is_masked(x: Tensor, network: Network, seen: Seen) -> bool:
    """Whether a softmax reads it, and a mask that came in as an input has put some scores far below the rest."""
    known = seen.range_of(x) if any(isinstance(each, Softmax) for each in network.readers(x)) else None
    return known is not None and known.low.min() < min(MASKS_FROM / 2, -10 * known.high.max())


def _has_extreme_constant(layer: Layer) -> bool:
    """This finds a mask also where it hid nothing in the calibration data."""
    if isinstance(layer, Softmax) or layer.keeps_grid:
        return False
    constants = [value_of(x) for op in layer.ops for x in op.operands if is_float(x) and compact.is_constant(x)]
    lowest = -LARGEST if layer.is_product else MASKS_FROM
    return not all(lowest < value.min() and value.max() < LARGEST for value in constants)


def beyond_calibration(
    arguments: Sequence[Tensor], stores: Sequence[Store], network: Network, seen: Seen
) -> dict[Tensor, str]:
    """The tensors that can leave the range in which they were seen, up to the next op that bounds them."""
    reasons = {x: ONLY_ZEROS for x in arguments if x.users and (known := seen.own(x)) and not known.peak}
    for store in (store for store in stores if store.variable):
        known_reads = [known for x in store.reads if (known := seen.own(x))]
        is_growing = any(known.is_growing for known in known_reads) and _has_arithmetic(store.cycle())
        if is_growing or store.accumulates():
            reasons |= dict.fromkeys(store.reads, _GROWING)
        elif known_reads and not all(x.constant is not None or seen.range_of(x) for x in store.sources):
            reasons |= dict.fromkeys(store.reads, _UNSEEN_STATE)
    reads_after = {write: store.reads for store in stores for write in store.writes}
    pending = list(reasons)
    while pending:
        x = pending.pop()
        for user in x.users:
            stored = [y for at, each in enumerate(user.operands) if each == x for y in reads_after.get((user, at), ())]
            for y in stored or ([] if _is_bounded(user, x, network) else user.results):
                if y not in reasons:
                    reasons[y] = reasons[x]
                    pending.append(y)
    return reasons


def _has_arithmetic(ops: set[Op]) -> bool:
    return any(op.name in ("tosa.add", "tosa.sub") for op in ops)


def _is_bounded(op: Op, x: Tensor, network: Network) -> bool:
    """Whether the result stays within bounds, however large the operand `x` gets."""
    if op.name in ("tosa.gather", "tosa.scatter"):
        return x not in op.operands[::2]
    if all(y.dtype.kind == "b" for y in op.results):
        return True
    if op.name == "tosa.clamp":
        return math.isfinite(op.attrs["max_val"] - op.attrs["min_val"])
    return op.name in ("tosa.cos", "tosa.erf", "tosa.sigmoid", "tosa.sin", "tosa.tanh") or op in network.normalizing
