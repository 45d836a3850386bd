"""Evening out the channels of a tensor, which all have to share one grid.

The layers that write a weak channel multiply it by a gain, and those that read it divide their weights by the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from tosakit.passes import Tensor
from tosakit.passes.quantization.calibration import Seen
from tosakit.passes.quantization.grids import Array, DType
from tosakit.passes.quantization.layer import Layer
from tosakit.passes.quantization.network import Network
from tosakit.passes.quantization.products import Weighted
from tosakit.passes.quantization.statistics import Statistics

# A gain is this power of how far a channel falls short. At 1, each would clip on the first new extreme.
_STRENGTHS = (0.0, 0.25, 0.5, 0.75)
_MOST_SHORTFALL = 256
_SHORT_SIDE = 1 / 8
_UNEVEN = 1 / 4  # of the range, that the median channel needs


def gains_of(network: Network, observed: Seen, fixed: Collection[Tensor], dtype: DType) -> dict[Tensor, Array]:
    """For the tensors that gain from it. Those in `fixed` have to keep one scale."""
    gains: dict[Tensor, Array] = {}
    for group in _groups(network):
        makers = [network.makers.get(x) for x in group]
        readers = [layer for x in group for layer in network.readers(x)]
        if any(x in fixed for x in group) or not all(map(_can_take_gains, (*makers, *readers))):
            continue
        # What a clamp or a pool alone reads has no range of its own.
        ends = [x for x in group if not any(layer.keeps_grid for layer in network.onward(x))]
        seen = [each for x in ends if (each := observed.by_channel(x))]
        inputs = [(layer, observed.by_channel(layer.inputs[0])) for layer in readers if isinstance(layer, Weighted)]
        known = [(layer, each) for layer, each in inputs if each]
        if not seen or not known:
            continue
        most = min(_MOST_SHORTFALL, min(each.calls for each in seen) ** 2)  # few samples say little of a channel
        shortfall = 1 / np.maximum(np.max([_shares(each) for each in seen], 0), 1 / most)
        candidates = np.power.outer(shortfall, _STRENGTHS).T.astype(np.float32)
        noises = [_noises(layer, each, candidates, 2 * np.iinfo(dtype).max) for layer, each in known]
        if best := np.argmin(sum(noise / max(noise[0], 1e-300) for noise in noises)):
            gains |= dict.fromkeys(group, candidates[best])
    return gains


def is_uneven(seen: Statistics | None) -> bool:
    return seen is not None and bool(np.median(_shares(seen)) < _UNEVEN)


def _can_take_gains(layer: Layer | None) -> bool:
    """So can the quantize op that follows a float one."""
    if layer is None or layer.takes_gains:
        return True
    return layer.passes_gains and len(layer.activations) == len(layer.inputs)


def _groups(network: Network) -> Iterator[list[Tensor]]:
    """The tensors that must have the same gains."""
    met: set[Tensor] = set()
    for start in (layer.inputs[0] for layer in network.layers if isinstance(layer, Weighted)):
        if start in met:
            continue
        group = [start]
        met.add(start)
        for x in group:
            for layer in (network.makers.get(x), *network.readers(x)):
                if layer and layer.passes_gains:
                    fresh = [y for y in dict.fromkeys([layer.output, *layer.activations]) if y not in met]
                    met.update(fresh)
                    group += fresh
        yield group


def _shares(seen: Statistics) -> Array:
    """How much of the tensor's range each channel needs, on whichever side of zero it needs more.

    A short side has room to grow, as that below zero after a GELU, which every channel fills.
    """
    sides = zip(seen.likely_extremes(), (seen.low.min(), seen.high.max()), (-1, 1), strict=True)
    needs = [
        channels * sign / max(extreme * sign, _SHORT_SIDE * seen.peak)
        for channels, extreme, sign in sides
        if extreme * sign > 1e-30
    ]
    return np.asarray(np.max([np.zeros_like(seen.low), *needs], 0).clip(0, 1))


def _noises(layer: Weighted, seen: Statistics, candidates: Array, steps: int) -> Array:
    """The power that rounding the layer's input and weights adds to its output, for each row of gains."""
    weights, rows = layer.weights_oti(), seen.rows
    peaks, powers = np.abs(weights).max(1, keepdims=True), np.einsum("oti,oti->oi", weights, weights)[:, None]
    variances, firing = rows.var(0, dtype=np.float64), (rows != 0).mean(0)
    signal = (powers * layer.along_inputs(variances)).sum((1, 2))
    emphasis = 1 / (signal + signal.mean() / 16 + 1e-30)  # weak outputs are made strong by later layers

    def noise(gains: Array) -> float:
        step = (max((seen.high * gains).max(), 0) - min((seen.low * gains).min(), 0)) / steps
        of_input = (powers * layer.along_inputs(firing * np.square(step / gains))).sum((1, 2))
        weight_steps = (peaks / layer.along_inputs(gains)).max((1, 2)) / 127
        swing = (layer.along_inputs(variances * np.square(gains)) * np.ones((1, 1, 1))).sum((1, 2)) * weights.shape[1]
        return float(emphasis @ (of_input + np.square(weight_steps) * swing))

    return np.array([noise(gains) for gains in candidates])
