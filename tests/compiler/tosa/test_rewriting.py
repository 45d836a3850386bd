"""The rewrite driver as the back end uses it. tests/passes/test_rules.py has what users see of it."""

import numpy as np
import pytest

from tests.building import build
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.rewriting import Pattern, rewrite_all
from tosakit.runtime.base.errors import PassError, UnsupportedError

X = np.zeros(4, np.float32)


def test_a_replacement_is_rewritten_through_any_number_of_steps():
    def count_down(op):
        steps = int(op.attrs["implementation_attrs"][9:-1])
        return tosa.custom("step", op.operands, [(X.shape, X.dtype)], left=steps - 1) if steps else op.operands

    module = build(lambda x: tosa.custom("step", [x], [(X.shape, X.dtype)], left=30), X)
    assert rewrite_all(module, [Pattern(count_down, ["tosakit.step"])]) == {"count-down": 31}
    assert [op.name for op in module.walk()] == ["func.return"]


def test_a_wide_expansion_is_not_taken_for_an_endless_one():
    def expand(op):
        x = op.operands[0]
        for _ in range(1200):
            x = tosa.floor(x)
        return x

    patterns = [Pattern(expand, ["tosa.exp"]), Pattern(lambda op: tosa.ceil(*op.operands), ["tosa.floor"], "up")]
    assert rewrite_all(build(tosa.exp, X), patterns) == {"expand": 1, "up": 1200}


def test_a_region_comes_before_its_op():
    order = []
    module = build(lambda x: tosa.while_loop(lambda y: y < 1, lambda y: [tosa.exp(y)], [x[0]]), X)
    rewrite_all(module, [Pattern(lambda op: order.append(op.name), ["tosa.while_loop", "tosa.exp"])])
    assert order == ["tosa.exp", "tosa.while_loop"]


def test_a_refusal_reaches_the_caller_and_a_wrong_answer_is_an_error():
    def refuse(op):
        raise UnsupportedError("not on this target")

    with pytest.raises(UnsupportedError, match="not on this target"):
        rewrite_all(build(tosa.exp, X), [Pattern(refuse, ["tosa.exp"])])
    with pytest.raises(PassError, match=r"f32\[2\] in place of f32\[4\]"):
        rewrite_all(build(tosa.exp, X), [Pattern(lambda op: op.operands[0][:2], ["tosa.exp"])])
