"""`tosakit check` says what Arm's validator says."""

import itertools
import json

import numpy as np
import pytest
from iree.compiler import ir

import tosakit
from tests.building import build
from tests.compiler.formats.arm import rejections
from tests.environment import DIGITS
from tosakit.cli import main
from tosakit.compiler import tosa
from tosakit.compiler.formats import profiles
from tosakit.compiler.formats.conformance import check
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core import shapes
from tosakit.compiler.tosa.core.emit import create, emit
from tosakit.compiler.tosa.core.module import Module, new_context
from tosakit.compiler.tosa.core.types import element_name
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import BuildError

DTYPES = [np.dtype(name) for name in ("bool", "int8", "int16", "int32", "int64", "float16", "float32", "float64")]
PROFILES = [profiles.INT, profiles.FP]
EXTENSIONS = [profiles.INT16, profiles.FFT, profiles.CONTROLFLOW, profiles.VARIABLE, profiles.DOUBLEROUND]
SHAPE = (1, 2, 2, 2)


def raw(name, count=1, shape=SHAPE, dtype=None, **attrs):
    """The op on exactly this type, where the builder would widen it."""
    return lambda x: emit(name, [x] * count, shape, np.dtype(dtype or x.dtype), **attrs)


def ones(x, *shape):
    return np.ones(shape, x.dtype if x.dtype.kind == "f" else np.int8)


CASES = {
    **{name: raw(name) for name in shapes.UNARY},
    **{name: raw(name, 2) for name in [*shapes.BINARY, "maximum", "minimum"]},
    **{name: raw(name, 2, dtype=bool) for name in ("equal", "greater", "greater_equal")},
    **{name: raw(name, 1, (1, 2, 2, 1), axis=3) for name in profiles.MODES if name.startswith("reduce")},
    **{f"cast to {dtype}": raw("cast", dtype=dtype) for dtype in DTYPES},
    "argmax": lambda x: tosa.argmax(x, 1),
    "arithmetic_right_shift": raw("arithmetic_right_shift", 2, round=False),
    "avg_pool2d": lambda x: tosa.avg_pool2d(x, 2),
    "clamp": raw("clamp", min_val=0, max_val=1),
    "concat": lambda x: tosa.concat([x, x], 0),
    "conv2d": lambda x: tosa.conv2d(x, ones(x, 2, 1, 1, 2)),
    "depthwise_conv2d": lambda x: tosa.depthwise_conv2d(x, ones(x, 1, 1, 2, 1)),
    "gather": lambda x: tosa.gather(x.reshape(1, 4, 2), [[1]]),
    "matmul": lambda x: x @ x,
    "max_pool2d": lambda x: tosa.max_pool2d(x, 2),
    "mul": lambda x: x * x,
    "negate": lambda x: -x,
    "pad": lambda x: tosa.pad(x, [(1, 0)] * 4),
    "rescale": lambda x: tosa.rescale(x, 1 << 30, 32, np.int8, rounding="DOUBLE_ROUND"),
    "resize": lambda x: tosa.resize(x, (3, 3), (2, 1, 2, 1), mode="BILINEAR"),
    "reverse": lambda x: tosa.reverse(x, 1),
    "rfft2d": lambda x: create("rfft2d", [x.reshape(2, 2, 2)], [((2, 2, 2), x.dtype)] * 2).result,
    "scatter": lambda x: tosa.scatter(x.reshape(1, 4, 2), [[0, 1, 2, 3]], x.reshape(1, 4, 2)),
    "select": lambda x: tosa.select(np.eye(2, dtype=bool), x, x),
    "slice": lambda x: x[:, :1],
    "table": lambda x: tosa.table(x, np.zeros(256 if x.dtype == np.int8 else 513)),
    "tile": lambda x: tosa.tile(x, [2] * 4),
    "transpose": lambda x: x.transpose(3, 2, 1, 0),
    "while_loop": lambda x: tosa.while_loop(lambda _: tosa.const(False), lambda y: [y], [x])[0],
}
BEYOND_THE_LEVEL = {
    "rank": lambda x: x.reshape(1, 1, 1, 1, 2, 2, 2),
    "stride": lambda x: tosa.transpose_conv2d(x, ones(x, 1, 1, 1, 2), stride=(8193, 1)),
    "kernel": lambda x: tosa.conv2d(x, ones(x, 1, 2, 1, 2), dilation=(5000, 1), pad=(5000, 0, 0, 0)),
    "scale": lambda x: tosa.resize(x, (301, 2), (300, 1, 1, 1), mode="BILINEAR"),
    "numerator": lambda x: tosa.resize(x, (2, 2), (4096, 4096, 1, 1), mode="BILINEAR"),
    "twice": lambda x: tosa.scatter(x.reshape(1, 4, 2), [[0, 1, 1, 3]], x.reshape(1, 4, 2)),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A file with a module for each op and type that MLIR takes, and our verdict on each."""
    texts, verdicts, context = [], {}, new_context()
    pairs = [*itertools.product(CASES.items(), DTYPES), *itertools.product(BEYOND_THE_LEVEL.items(), [DTYPES[6]])]
    for (name, body), dtype in pairs:
        module, label = Module(ir.Module.create(ir.Location.unknown(context))), f"{name} on {element_name(dtype)}"
        try:
            with module.function(label, [TensorSpec("x", SHAPE, dtype)]) as function, Origin(label).location() as at:
                function.operation.location = at
                function.returns([body(*function.arguments)])
            module.verify()
        except (BuildError, ValueError):  # no such op exists, even outside the profiles
            continue
        verdicts[label] = check(module)
        texts.append(module.mlir.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))
    assert {label.partition(" on ")[0] for label in verdicts} == {*CASES, *BEYOND_THE_LEVEL}
    path = tmp_path_factory.mktemp("cases") / "cases.mlir"
    path.write_text("\n// -----\n".join(texts))
    return path, verdicts


@pytest.mark.parametrize(
    "target",
    [PROFILES + EXTENSIONS, [profiles.INT], [profiles.FP, profiles.CONTROLFLOW]],
    ids="+".join,
)
@pytest.mark.slow
def test_every_op_and_type_gets_the_validator_s_verdict(cases, target):
    path, verdicts = cases
    errors = rejections(path, [n for n in target if n in PROFILES], [n for n in target if n in EXTENSIONS])

    def fits(result):
        return not result.violations and {*result.profiles, *result.extensions} <= set(target)

    ours, theirs = {label for label, result in verdicts.items() if not fits(result)}, dict(errors)
    theirs["while_loop on i64"] = "TOSA 1.0 has no i64, but the validator does not look at what a loop carries"
    differences = [f"{label}: {theirs.get(label, 'only Arm takes it')}" for label in sorted(ours ^ theirs.keys())]
    assert not differences, "\n".join(differences)


def test_violations_are_grouped_by_layer():
    def body(x):
        with Origin("top", "TOPK_V2", 0).location():
            (x,) = tosa.custom("sort", [x], [(x.shape, np.int64)])
        with Origin("shift", "ADD", 1).location():
            return x + 1 + 2

    found = [(v.origin.layer, v.op, v.count, v.reason) for v in check(build(body, np.zeros(3, np.float32))).violations]
    assert found == [
        ("top", "tosa.custom", 1, "'sort' is a custom op, which only its own back end runs"),
        ("shift", "tosa.add", 2, "no profile has it on i64"),
    ]


def test_a_region_may_not_use_an_outer_tensor(tmp_path):
    """MLIR's own passes make it so, by moving constants out."""
    module = build(lambda x: tosa.while_loop(lambda y: y < 9, lambda y: [y * 2], [x + 9]), np.float32(1))
    assert check(module).violations == []
    module = tosakit.optimize(module, "cse,canonicalize")
    assert [violation.reason for violation in check(module).violations] == ["its regions use a tensor from outside"]
    module.save(tmp_path / "loop.mlirbc")
    assert "isolated from above" in str(rejections(tmp_path / "loop.mlirbc", PROFILES, EXTENSIONS))
    assert check(tosakit.load(tmp_path / "loop.mlirbc")).violations == []


def test_the_command(tmp_path, capsys):
    assert main(["check", str(DIGITS)]) == 0
    assert capsys.readouterr().out == "TOSA 1.0, level 8K: conforms\nprofiles:   PRO-FP\nextensions: none\n"

    def body(x):
        with Origin("wide", "aten.exp", 0).location():
            return tosa.exp(x)

    build(body, np.zeros(2)).save(tmp_path / "f64.mlir")
    assert main(["check", str(tmp_path / "f64.mlir")]) == 2
    assert "wide   aten.exp   tosa.exp      1  no profile has it on f64" in capsys.readouterr().out
    assert main(["check", str(tmp_path / "f64.mlir"), "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert (report["schema"], report["conforms"]) == ("tosakit.check", False)
    assert report["violations"] == [
        {"layer": "wide", "source_op": "aten.exp", "op": "tosa.exp", "count": 1, "reason": "no profile has it on f64"}
    ]
