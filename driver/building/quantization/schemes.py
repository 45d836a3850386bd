"""What each scheme does to a module, and how good its result has to be."""

from __future__ import annotations

from collections.abc import Callable, Container

from tosakit.building.quantization.calls import Calls
from tosakit.building.quantization.search import Standard
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core import traits
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import Origin
from tosakit.passes import Pass
from tosakit.passes.accelerators import split_int16_state
from tosakit.passes.caches import narrow_caches
from tosakit.passes.quantization.calibration import Calibration
from tosakit.passes.quantization.choices import FLOAT, Choices, Switchboard
from tosakit.passes.quantization.grids import INT8, INT16, DType
from tosakit.passes.quantization.masks import masks_as_bools
from tosakit.passes.quantization.narrowing import narrow_int64
from tosakit.passes.quantization.norms import centre_before_scaling
from tosakit.passes.quantization.static import StaticPlan
from tosakit.passes.quantization.weights import Rounder, WeightsPlan
from tosakit.pipeline.optimize import optimize, run_steps
from tosakit.pipeline.spec import DEFAULT_PIPELINE
from tosakit.runtime.base import progress

# For each scheme, in dB: the floor that a result has to reach, and what a repair aims for.
LEVELS = {
    "int8": (15, 23),
    "int16": (20, 26),
    "int8-dynamic": (15, 23),
    "int4-dynamic": (14, 16),
    "int8-weights": (15, 23),
    "int4-weights": (14, 16),
    "float16-weights": (35, 43),
}
_MARGIN_DB = 1.5  # over a figure that the user asks for, so that other data meets it too
_MADE_UP_DB = 5  # a deep network does about that much worse on noise than on the data that it was trained for
STATIC: dict[str, DType] = {"int8": INT8, "int16": INT16}
# Compact weights cannot take in a batch norm. The passes left out would copy weights, which a context never frees.
_FOR_BATCH_NORMS = [step for step in DEFAULT_PIPELINE if step != "fold-constants" and "matmul-to-conv2d" not in step]

Reasons = list[tuple[Origin, str]]  # why ops stay float, in their order


def standard_of(scheme: str, min_snr_db: float | None, *, integer_io: bool, has_data: bool) -> Standard:
    """Noise from int4 is spread over all the layers, so it is always repaired up to the aim."""
    is_int4 = scheme.startswith("int4")
    last_resorts = ("float16-weights", FLOAT) if is_int4 and not has_data else (FLOAT,) * integer_io
    if min_snr_db is not None:
        return Standard(min_snr_db, min_snr_db + _MARGIN_DB, False, (FLOAT,) * integer_io)
    floor, aim = LEVELS[scheme]
    return Standard(floor if has_data else floor - _MADE_UP_DB, aim, not is_int4, last_resorts)


def prepared(module: Module, scheme: str, integer_io: bool) -> Module:
    """A float copy, in the forms that the scheme looks for."""
    if scheme in STATIC:
        module = optimize(module, "default")
        return optimize(module, [centre_before_scaling, masks_as_bools, "default"]) if integer_io else module
    has_convolutions = any(op.name in traits.CONVOLUTIONS for op in module.walk())
    return optimize(module, _FOR_BATCH_NORMS if has_convolutions else "none")


class Quantizer:
    """Quantizes copies of one module, and calibrates only once. Unless it `keeps_caches`, those become float16."""

    def __init__(
        self,
        scheme: str,
        calls: Calls | None,
        is_kept: Callable[[Op], bool],
        *,
        integer_io: bool,
        is_measured: bool,
        keeps_caches: bool,
    ) -> None:
        self._scheme, self._is_kept, self._integer_io = scheme, is_kept, integer_io
        self._keeps_caches = keeps_caches
        self._calibration = Calibration(calls.run) if calls and scheme in STATIC else None
        self._rounder = Rounder(calls.run if calls and scheme not in STATIC else None, is_measured=is_measured)

    def __call__(self, module: Module, choices: Choices) -> tuple[Module, Reasons]:
        """`module` is used up."""
        is_real = not isinstance(choices, Switchboard)
        if self._calibration is None:
            reasons = self._weights(module, self._scheme, choices, None)
            if is_real and not self._keeps_caches:
                narrow_caches(module, self._is_kept)
            return optimize(module, "merge-duplicates"), reasons
        dtype = STATIC[self._scheme]
        plan = StaticPlan(module, dtype, self._calibration, self._is_kept, choices, integer_io=self._integer_io)
        reasons = _listed(module, plan.floats)
        _apply(plan.as_pass(), module)
        self._weights(module, "int8-weights", choices, set(plan.floats), plan.rounding_inputs)
        conforming = [narrow_int64] * self._integer_io + [split_int16_state]
        return optimize(module, [*conforming, "default"]) if is_real else module, reasons

    def _weights(
        self, module: Module, scheme: str, choices: Choices, among: set[Op] | None, rounding_inputs: Container[Op] = ()
    ) -> Reasons:
        plan = WeightsPlan(module, scheme, self._rounder, self._is_kept, choices, among, rounding_inputs)
        reasons = _listed(module, plan.floats)
        _apply(plan.as_pass(), module)
        return reasons


def _listed(module: Module, reasons: dict[Op, str]) -> Reasons:
    ops = (op for op in (module.walk() if reasons else ()) if op in reasons and op.name not in traits.VIEWS)
    return [(Origin(op.origin.layer, op.origin.op or op.name), reasons[op]) for op in ops]


def _apply(step: Pass, module: Module) -> None:
    with progress.step("Quantizing"):
        list(run_steps(module, [step], explain=lambda _: False))
