"""Run-time checks: what proves one needless, and that files keep it."""

import subprocess
from importlib import resources

import numpy as np
import pytest

import tosakit
from tests.compiler.formats.arm import reference_outputs
from tests.environment import require_tool
from tosakit.compiler.formats import conformance
from tosakit.compiler.tosa.ops import checks
from tosakit.passes import build, tosa

TABLE = np.float32([10, 11, 12, 13])


def lookup():
    return build(lambda i: tosa.take(TABLE, checks.positions(i, 4)), np.int32([0]))


@pytest.mark.parametrize(("start", "end", "step", "kept"), [(0, 4, 1, 0), (0, 5, 1, 1), (-1, 4, 1, 1), (0, 4, -1, 1)])
def test_the_counter_of_a_loop_needs_no_check_while_it_stays_in_range(start, end, step, kept):
    def total(x):
        def body(i, x):
            return [i + step, x + tosa.take(TABLE, checks.positions(i, 4))]

        return tosa.while_loop(lambda i, x: i < end, body, [tosa.const(start), x])[1]

    module = tosakit.optimize(build(total, np.float32(0)))
    assert sum(map(checks.is_check, module.walk())) == kept


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc", ".tosa"])
def test_a_saved_module_still_fails(suffix, tmp_path):
    if suffix == ".tosa":
        require_tool("tosa-opt")
    lookup().save(path := tmp_path / f"m{suffix}")
    executable = tosakit.compile(path)
    assert executable([3]) == 13
    with pytest.raises(tosakit.Error, match="an index is outside 0 to 3"):
        executable([4])


def test_other_back_ends_take_a_module_with_checks(tmp_path):
    assert not conformance.check(lookup()).violations
    assert reference_outputs(lookup(), [np.int32([2])], tmp_path)[0] == 12


@pytest.mark.through_iree
def test_stock_iree_fails_too(tmp_path):
    tosakit.compile(lookup()).save(tmp_path / "m.vmfb")
    command = [resources.files("iree._runtime_libs") / "iree-run-module", "--module=m.vmfb", "--function=main"]
    done = subprocess.run([*command, "--input=1xi32=4"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "an index is outside 0 to 3" in done.stderr
