"""Quantizing small graphs without compiling them: the NumPy interpreter does the calibration."""

import numpy as np

import tosakit
from tests.passes.interpreter import interpret
from tosakit.building.quantization.schemes import prepared
from tosakit.passes.quantization.calibration import Calibration
from tosakit.passes.quantization.choices import Choices
from tosakit.passes.quantization.static import StaticPlan
from tosakit.pipeline.optimize import run_steps


def interpreter_of(items):
    return lambda module: (("main", interpret(module, *arrays)) for arrays in items)


def quantized(module, items, *, integer_io=False):
    """The integer module as the scheme first makes it, and the reasons of what stays float."""
    module, calibration = prepared(module, "int8", integer_io), Calibration(interpreter_of(items))
    plan = StaticPlan(module, np.dtype(np.int8), calibration, lambda op: False, Choices(), integer_io=integer_io)
    reasons = {op.name.removeprefix("tosa."): reason for op, reason in plan.floats.items()}
    list(run_steps(module, [plan.as_pass()], explain=lambda _: False))
    return tosakit.optimize(module), reasons


def decibels(got, expected):
    got, expected = (np.asarray(x, np.float64) for x in (got, expected))
    return 10 * np.log10(np.square(expected).sum() / max(np.square(got - expected).sum(), 1e-300))


def has_floats(module):
    return any(x.dtype.kind == "f" for op in module.walk() for x in op.results)
