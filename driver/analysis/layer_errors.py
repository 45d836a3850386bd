"""Where one form of a model drifts from another, layer by layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.analysis.accuracy import decibels, translated
from tosakit.analysis.profile import Build
from tosakit.compiler.tosa import Op, Origin, Tensor
from tosakit.compiler.tosa.core import traits
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import compact
from tosakit.inputs.data.datasets import Sample
from tosakit.inputs.models.sources import Source
from tosakit.measuring.timing import restarting
from tosakit.passes.matching import only_user
from tosakit.passes.quantization.observing import exposing
from tosakit.report import units
from tosakit.report.document import Bars, Block, Column, Table
from tosakit.runtime.executable import results_of

_STEPS = (*traits.VIEWS, "tosa.add", "tosa.cast", "tosa.clamp", "tosa.mul", "tosa.rescale", "tosa.sub")
_WORST_SHOWN = 5


@dataclass(frozen=True)
class LayerError:
    """`snr_db` counts all the error up to this layer. `share` is its part of what all layers add to their inputs'."""

    layer: str
    op: str
    snr_db: float
    share: float


def layer_errors(baseline: Build, other: Build, samples: Sequence[Sample]) -> tuple[LayerError, ...]:
    """For the source ops that both builds have. There are none unless they come from one model."""
    symbol = samples[0].signature.function
    ends = [_ends(build, symbol) for build in (baseline, other)]
    origins = [o for o, x in ends[0].items() if o in ends[1] and _layout(x) == _layout(ends[1][o])]
    if not origins:
        return ()
    pairs = {origin: _Pair(ends[1][origin]) for origin in origins}
    samples = [sample for sample in samples if sample.signature.function == symbol]
    runs = (
        _values(build, [end[origin] for origin in origins], samples)
        for build, end in zip((baseline, other), ends, strict=True)
    )
    for expected, got in zip(*runs, strict=True):
        for pair, wanted, found in zip(pairs.values(), expected, got, strict=True):
            pair.add(wanted, found)
    powers = {origin: pair.powers() for origin, pair in pairs.items()}
    noise = {
        ends[0][origin]: float(np.nan_to_num(error / signal if signal else 0, posinf=0))
        for origin, (signal, error) in powers.items()
    }
    added = [max(ratio - _inherited(x, noise), 0) for x, ratio in noise.items()]
    return tuple(
        LayerError(origin.layer, origin.op, decibels(*powers[origin]), part / (sum(added) or 1))
        for origin, part in zip(origins, added, strict=True)
    )


def _ends(build: Build, symbol: str) -> dict[Origin, Tensor]:
    """Each source op's result, after the steps that a pass may have folded into it, such as a batch norm or a ReLU."""
    ends: dict[Origin, Tensor] = {}
    ops = (op for function in build.optimized.functions if function.symbol == symbol for op in function.ops)
    known = (op for op in ops if len(op.results) == 1 and op.origin.index >= 0)
    work = [op for op in known if not _is_step(op) and not compact.is_constant(op.result)]
    layers = {op.origin for op in work}
    for op in work:
        chain = [op.result]
        while (user := only_user(chain[-1])) and _is_step(user):
            if user.name == "tosa.mul" and user.origin != op.origin and user.origin in layers:
                break  # the next layer scales its own input
            chain.append(user.result)
        if reals := [x for x in chain if x.dtype.kind == "f" or x.dtype in (np.int8, np.int16)]:
            ends[op.origin] = reals[-1]
    return ends


def _is_step(op: Op) -> bool:
    return op.name in _STEPS and sum(not compact.is_constant(x) for x in op.operands) == 1


def _layout(x: Tensor) -> list[int]:
    return [size for size in x.shape if size > 1]


def _values(build: Build, tensors: Sequence[Tensor], samples: Sequence[Sample]) -> Iterator[list[Array]]:
    """For each sample, the real numbers of the tensors. One that has no single scale stays integers."""
    module, exposed = exposing(build.optimized, set(tensors))
    symbol = samples[0].signature.function
    executable = build.recipe.build(Source.of(module))
    entry, run = executable.signatures[symbol], restarting(results_of, executable.reset)
    grids = [(x.scale, x.zero_point) for x in tensors]
    for sample in samples:
        results = run(entry, translated(sample.arrays, sample.signature.plain.inputs, entry.inputs))
        arrays = dict(zip(exposed[symbol][::-1], results[::-1], strict=False))
        yield [
            arrays[x] if scale is None else (arrays[x].astype(np.float32) - zero_point) * scale
            for x, (scale, zero_point) in zip(tensors, grids, strict=True)
        ]


class _Pair:
    """The sums that give the error between two tensors, also where each channel's scale has to be fitted."""

    def __init__(self, x: Tensor) -> None:
        self._is_fitted = x.dtype.kind != "f" and x.scale is None
        self._sums = np.zeros((7, x.shape[-1] if x.rank else 1))

    def add(self, expected: Array, got: Array) -> None:
        y, x = (array.reshape(-1, self._sums.shape[1]).astype(np.float64) for array in (expected, got))
        is_finite = np.abs(y) < 1e30  # a mask's would drown all else
        y, x = np.where(is_finite, y, 0), np.where(is_finite, x, 0)
        self._sums += [term.sum(0) for term in (np.ones_like(x), x, y, x * x, x * y, y * y, np.square(x - y))]

    def powers(self) -> tuple[float, float]:
        """Of the signal and of the error."""
        count, x, y, xx, xy, yy, error = self._sums
        if self._is_fitted:
            explained = np.square(xy - x * y / count) / np.maximum(xx - x * x / count, 1e-9)
            error = np.maximum(yy - y * y / count - explained, 0)
        return float(yy.sum()), float(error.sum())


def _inherited(x: Tensor, noise: dict[Tensor, float]) -> float:
    """The largest ratio of noise to signal among the nearest measured tensors before `x`."""
    pending, seen, worst = [x], {x}, 0.0
    while pending:
        maker = pending.pop().producer
        for operand in maker.operands if maker else ():
            if operand in noise:
                worst = max(worst, noise[operand])
            elif operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return worst


def decibel_text(value: float) -> str:
    return "exact" if value == np.inf else f"{value:.1f} dB"


def tables(name: str, errors: Sequence[LayerError]) -> list[Block]:
    """The layers that add the most, and for the page, all of them in order."""
    columns = [Column("layer"), Column("op"), Column("SNR so far", decibel_text), Column("share", units.percent)]
    rows = [[short_name(each.layer), each.op, each.snr_db, each.share] for each in errors]
    worst = [rows[at] for at in np.argsort([-each.share for each in errors])[:_WORST_SHOWN] if errors[at].share]
    return [
        Table(f"Layers that add the most error: {name}", columns, worst),
        Table(f"Error by layer: {name}", columns, rows, details=True),
    ]


def chart(errors: Mapping[str, Sequence[LayerError]]) -> Bars:
    series: dict[str, dict[str, float]] = {name: {} for name in errors}
    for name, layers in errors.items():
        for each in layers:
            label = short_name(each.layer)
            series[name][label] = series[name].get(label, 0) + each.share
    return Bars("Where the error arises", series, units.percent)
