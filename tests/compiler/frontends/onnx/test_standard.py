"""ONNX's own node tests. They are interpreted, since a thousand compilations would take too long."""

import re
import warnings

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import onnx
from tests.environment import ROOT
from tests.passes.interpreter import interpret
from tosakit.compiler.frontends.onnx.registry import built_in
from tosakit.compiler.tosa.ops.checks import is_check

# The interpreter divides by a reciprocal, which tips one of DynamicQuantizeLinear's ties.
LEFT_OUT = re.compile("expanded|bernoulli|training_dropout|random|dynamicquantizelinear$")


def with_constants(model, inputs):
    """The tests pass shapes and axes as inputs, where a real model has constants."""
    fixed = [place for place, x in enumerate(inputs) if place and x.size <= 16]
    for place in reversed(fixed):
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs[place], model.graph.input.pop(place).name))
    return model, [x for place, x in enumerate(inputs) if place not in fixed]


def interpreted(model, inputs):
    module = tosakit.load(model, inputs)
    for op in filter(is_check, list(module.walk())):
        op.mlir.erase()
    if any(op.regions or op.name in ("tosa.custom", "tosa.resize") for op in module.walk()):
        return None
    (function,) = module.functions
    results = interpret(
        module, *(x.view(argument.dtype) for x, argument in zip(inputs, function.arguments, strict=True))
    )
    is_cut = function.signature.cuts
    return None if is_cut else [y.view(spec.dtype) for y, spec in zip(results, function.signature.outputs, strict=True)]


@pytest.mark.slow
def test_no_node_test_is_wrong():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if not LEFT_OUT.search(case.name)]
    right = 0
    for case in cases:
        inputs, expected = case.data_sets[0]
        if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 for x in (*inputs, *expected)):
            continue
        try:
            results = interpreted(*with_constants(case.model, list(map(np.asarray, inputs))))
        except tosakit.Error:
            continue
        for got, wanted in zip(results, expected, strict=True) if results else ():
            extent = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            share = max(1e-5, np.finfo(got.dtype).eps) if got.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                got, wanted, case.rtol * bool(share), share * extent, err_msg=case.name, strict=True
            )
        right += bool(results)
    assert right >= 1050


def test_the_manual_lists_each_op_of_onnx_runtimes():
    page = (ROOT / "docs/onnx.md").read_text()
    assert not [name for name in built_in() if "::" in name and f"`{name.partition('::')[2]}`" not in page]
