"""Every elementwise op and reduction on huge, tiny, signed-zero, infinite and NaN values, against NumPy's long doubles.

Each difference that this allows has a row in the manual's table, and each row allows something.
"""

import functools
import re
import subprocess

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.backend.extremes import BINARY, UNARY, WIDE, sweep
from tests.environment import ROOT, require_tool
from tosakit.compiler import tosa
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.c.library import compile_library
from tosakit.compiler.tosa.core import traits
from tosakit.runtime.base import host

MANUAL = ROOT / "docs" / "numerics.md"
FLOATS, INTEGERS = ("float16", "float32", "float64"), ("int8", "int16", "int32", "int64")
ROUTES = [("tuned", dtype) for dtype in FLOATS + INTEGERS] + [("folded", dtype) for dtype in FLOATS + INTEGERS]
ROUTES += [("iree", "float32")]
SLOW_ROUTES = [("iree", dtype) for dtype in FLOATS + INTEGERS if dtype != "float32"]


def module_of(groups):
    def body(*tensors):
        remaining = iter(tensors)
        operands = [[next(remaining) for _ in arrays] for arrays, _ in groups]
        return [case.build(*xs) for xs, (_, cases) in zip(operands, groups, strict=True) for case in cases.values()]

    return build(body, *(x for arrays, _ in groups for x in arrays))


def results(route, groups):
    if route == "folded":
        return [case.build(*map(tosa.const, xs)).numpy() for xs, cases in groups for case in cases.values()]
    return run(module_of(groups), *(x for arrays, _ in groups for x in arrays), backend=route)


def flushed(x, like=None):
    dtype = (x if like is None else like).dtype
    is_tiny = dtype in (np.float32, np.float64) and np.abs(x) < np.finfo(dtype).smallest_normal
    return np.where(is_tiny, np.copysign(0, x), x).astype(x.dtype)


def exact(case, arrays, like):
    return np.reshape(case.oracle(*(x.astype(WIDE) if x.dtype.kind == "f" else x for x in arrays)), like.shape)


def agrees(got, truth, units):
    if got.dtype.kind != "f":
        return got == truth
    wanted = truth.astype(got.dtype)
    last_place = np.spacing(np.minimum(np.abs(wanted), np.finfo(got.dtype).max / 1.5)).astype(WIDE)
    is_equal = (got == wanted) & (np.signbit(got) == np.signbit(wanted))
    return (
        is_equal | (np.isnan(got) & np.isnan(wanted)) | ((got != wanted) & (np.abs(got - truth) <= units * last_place))
    )


def denormals(name, case, arrays, got, truth):
    truths = [truth, exact(case, [flushed(x) for x in arrays], got)]
    if name == "floor_remainder":  # where the remainder on the way to it is a denormal
        truths.append(np.where(flushed(np.fmod(*arrays)) == 0, np.fmod(*arrays), truth))
    return np.any([agrees(flushed(got), flushed(each, got), case.units) for each in truths], 0)


def sign_of_zero(name, case, arrays, got, truth):
    return (flushed(got) == 0) & (flushed(truth, got) == 0) & bool(re.search("max|min|sum|erf", name))


def undefined(name, case, arrays, got, truth):
    return np.zeros(got.shape, bool) if case.where is None else ~case.where(*arrays)


def large_power(name, case, arrays, got, truth):
    if name != "pow":
        return False
    slack = np.finfo(got.dtype).eps * (2 + 2 * np.abs(np.log(np.abs(truth))))
    low, high = (flushed((np.abs(truth) * (1 + each)).astype(got.dtype)) for each in (-slack, slack))
    return (low <= np.abs(got)) & (np.abs(got) <= high) & (np.signbit(got) == np.signbit(truth))


ALLOWED = {
    "Powers far from 1": large_power,
    "Denormals": denormals,
    "Zeros of both signs": sign_of_zero,
    "What TOSA leaves undefined": undefined,
}


def operands_at(x, place):
    """Of a reduction, the distinct ones."""
    return x[place[0]] if x.ndim == 1 else np.unique(x[place[0]] if x.ndim == 2 else x[place[0], :, place[-1]])


@functools.cache
def outcome(route, dtype):
    """The faults that nothing allows, and the allowances that were needed."""
    groups, faults, needed = sweep(dtype), [], set()
    cases = [(name, case, arrays) for arrays, cases in groups for name, case in cases.items()]
    with np.errstate(all="ignore"):
        for (name, case, arrays), got in zip(cases, results(route, groups), strict=True):
            truth = exact(case, arrays, got)
            wrong = ~agrees(got, truth, case.units)
            for title, allows in ALLOWED.items():
                if allows is large_power and (route, dtype) == ("tuned", "float32"):
                    continue
                if (excused := wrong & allows(name, case, arrays, got, truth)).any():
                    needed.add(title)
                    wrong &= ~excused
            for place in np.argwhere(wrong)[:3]:
                operands, at = [operands_at(x, place) for x in arrays], tuple(place)
                faults.append(f"{name} of {operands} is {got[at]!s}, not {truth[at]:.17g} ({wrong.sum()} such)")
    return faults, needed


@pytest.mark.parametrize(
    ("route", "dtype"), ROUTES + [pytest.param(*each, marks=pytest.mark.slow) for each in SLOW_ROUTES]
)
def test_sweep(route, dtype):
    assert not (faults := outcome(route, dtype)[0]), "\n".join(faults)


def test_the_sweep_has_every_op():
    swept = {op.name for dtype in ("float32", "int32") for op in module_of(sweep(dtype)).walk()}
    assert {*traits.ELEMENTWISE, *traits.REDUCTIONS} - swept == {"tosa.rescale", "tosa.table"}  # see test_arithmetic.py


def rows_of(header):
    table = MANUAL.read_text().partition(header)[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_manual_lists_just_the_differences_that_are_needed():
    needed = set().union(*(outcome(*each)[1] for each in ROUTES))
    assert {row[0] for row in rows_of("| Difference |")} == needed == ALLOWED.keys()


def test_the_manual_gives_the_errors_that_are_allowed():
    listed = {name: int(units) for units, names in rows_of("| Units |") for name in re.findall("`(.*?)`", names)}
    assert listed == {name: case.units for name, case in (UNARY | BINARY).items() if case.units > 1}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-v2", "aarch64"] if host.architecture() == "x86_64" else ["aarch64"])
def test_kernels_call_no_library(target, tmp_path):
    """These targets have the fewest instructions, and LLVM calls a function for what a target lacks."""
    module = module_of([group for dtype in FLOATS for group in sweep(dtype)[:2]])
    library = compile_library(module, "net", BuildOptions(target=target, threads=1))
    paths = {tmp_path / member.name: member for member in library.members}
    for path, member in paths.items():
        with open(path, "wb") as file:
            member.write(file)
    wanted, defined = (
        set(subprocess.check_output([require_tool("nm"), kind, "-j", *paths], text=True).split())
        for kind in ("--undefined-only", "--defined-only")
    )
    assert wanted and wanted <= defined
