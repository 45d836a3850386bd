"""Pipelines as users write them, and what the command line shows of them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.environment import DIGITS, SAMPLES
from tests.passes.harness import floats, ints, optimize
from tosakit.cli import main
from tosakit.compiler.tosa.core.module import Module
from tosakit.passes import rule, tosa
from tosakit.pipeline.optimize import is_builtin
from tosakit.pipeline.spec import DEFAULT_PIPELINE
from tosakit.runtime.base.errors import MismatchError

SCALE = '''
from tosakit.passes import rule, tosa

@rule("tosa.exp")
def scale(op, *, by=2.0, twice=False, label="", axes=None):
    """Scale, for want of an exponential."""
    return op.operands[0] * by
'''


@pytest.fixture
def module():
    return build(tosa.exp, floats(4))


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "my rules.py"
    path.write_text(SCALE)
    return path


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("passes", "names"),
    [
        ("none", []),
        ("", []),
        ("default", list(DEFAULT_PIPELINE)),
        (" simplify , cse,", ["simplify", "cse"]),
        (["fold_pads", "none", "simplify+fold-pads"], ["fold-pads", "simplify+fold-pads"]),
        ("canonicalize{top-down=false},func.func(cse)", ["canonicalize{top-down=false}", "func.func(cse)"]),
        ("scale{by=1e+2,twice label='a b' axes=[1]}", ["scale{by=100.0 twice=true label='a b' axes='[1]'}"]),
    ],
)
def test_ways_to_write_a_pipeline(module, plugin, passes, names):
    result, reports = optimize(module, passes, plugins=[plugin])
    assert [report.name for report in reports] == names
    assert result is not module


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fold-reshape", "did you mean fold-reshapes"),
        ("a b", "no pass called 'a b'"),
        ("simplify{", "brackets"),
        ("cse),func.func(cse", "brackets"),
        ("simplify{fast=1}", "no option 'fast'; it takes none"),
        ("matmul-to-conv2d{max_batch=many}", "of type int, not 'many'"),
        ("canonicalize{no-such=1}", "check its options"),
        ("simplify+cse", "only rules"),
        (3, "3 is not a pass"),
    ],
)
def test_a_bad_pipeline(module, passes, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.optimize(module, passes)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the plugin"),
        ("def broken(:\n", r"not valid Python.*\n.*rules.py:1"),
        ("\nimport no_such_package\n", r"ModuleNotFoundError.*\n.*rules.py:2: import no_such_package"),
        (SCALE.replace("def scale", "def simplify"), "two passes are called simplify"),
        (SCALE.replace("def scale", "def default"), "the name of a pipeline"),
    ],
)
def test_a_bad_plugin(module, tmp_path, source, message):
    if source:
        (tmp_path / "rules.py").write_text(source)
    with pytest.raises(tosakit.Error, match=message):
        tosakit.optimize(module, plugins=[tmp_path / "rules.py"])


def test_an_edited_plugin_is_read_again(module, plugin):
    assert "2.0" in str(tosakit.optimize(module, "scale", plugins=plugin))
    plugin.write_text("\ufeff" + SCALE.replace("2.0", "3.0"), "utf-8", newline="\r\n")
    assert "3.0" in str(tosakit.optimize(module, "scale", plugins=plugin))


def test_an_installed_package_offers_passes_that_are_never_cached(module, tmp_path, monkeypatch):
    (tmp_path / "installed_rules.py").write_text(SCALE)
    (info := tmp_path / "installed_rules-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tosakit.passes]\nmine = installed_rules\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert optimize(module, "scale")[1][0].hits == 1
    assert is_builtin("default,cse")
    assert not is_builtin("default,scale")


def test_verify_each_holds_integers_to_the_bit():
    @rule("tosa.clamp")
    def off_by_one(op):
        return tosa.clamp(op.operands[0], 1) if op.attrs["min_val"] == 0 else None

    x = ints(64)
    with pytest.raises(MismatchError, match=r"off-by-one .* off by up to 1,"):
        tosakit.optimize(build(lambda x: tosa.clamp(x, 0), x), [off_by_one], verify_each=x)


def test_verify_each_sees_the_state_of_a_model():
    module = Module()
    total = module.variable("total", np.zeros(1, np.float32))
    with module.function("main", []) as function:
        total.write(y := total.read() + 1)
        function.returns([y])
    with pytest.raises(MismatchError, match="off by up to 2,"):
        tosakit.optimize(module, rule("tosa.variable_write")(lambda op: []), verify_each=True)


def test_verify_each_names_the_wrong_sample_and_writes_nothing(cli, tmp_path):
    plugins = ["--plugin", SAMPLES / "wrong_rule.py", "--passes", "fold-pads,skip-relu,simplify"]
    status, _, errors = cli("compile", DIGITS, *plugins, "--verify-each", "-o", tmp_path / "out.vmfb")
    assert status == 1
    assert re.search(r"the pass skip-relu \(.*wrong_rule.py:\d+\) changes the numbers.* off by up to [\d.]+", errors)
    assert not list(tmp_path.iterdir())


def test_verify_each_uses_the_command_s_input(cli, tmp_path):
    """Dropping a ReLU changes nothing for an input that is positive."""
    build(lambda x: tosa.max_pool2d(tosa.clamp(x, 0), 1), x := np.ones((1, 2, 2, 1), np.float32)).save(
        tmp_path / "m.mlir"
    )
    flags = [
        "--plugin",
        SAMPLES / "wrong_rule.py",
        "--passes",
        "skip-relu",
        "--verify-each",
        "--input",
        tmp_path / "x.npy",
    ]
    for sign, status in ((1, 0), (-1, 1)):
        np.save(tmp_path / "x.npy", sign * x)
        assert cli("run", tmp_path / "m.mlir", *flags)[0] == status


@pytest.mark.slow
def test_the_pipeline_sample():
    done = subprocess.run([sys.executable, SAMPLES / "pipeline.py"], capture_output=True, text=True, check=True)
    assert "pool-first: hits 1" in done.stdout
    assert "The digit is a 6" in done.stdout
    assert re.search("prune-largest-layer .* changes the numbers", done.stdout)
    assert len((SAMPLES / "my_rule.py").read_text().splitlines()) <= 10


def test_stats_explain_diff_and_dump(cli, tmp_path):
    watching = ["--stats", "--explain", "fold-pads", "--diff", "--dump-ir", tmp_path / "ir"]
    status, out, errors = cli("import", DIGITS, "--passes", "matmul-to-conv2d,fold-pads", *watching)
    assert status == 0
    assert out.startswith("module")
    assert re.search(r"matmul-to-conv2d +2 .*\+2 conv2d, -2 matmul", errors)
    assert re.search(r"its input is not a pad\n +tosa.conv2d of CONV_2D in layer", errors)
    assert re.search(r"\n-.* tosa.matmul ", errors)
    assert not re.search(r"\n[-+].* tosa.exp ", errors), "renumbered values are not changes"
    assert "=== fold-pads\nno change" in errors
    dumps = sorted((tmp_path / "ir").iterdir())
    assert [path.name for path in dumps] == ["00-input.mlir", "01-matmul-to-conv2d.mlir", "02-fold-pads.mlir"]
    assert ["tosa.matmul" in path.read_text() for path in dumps] == [True, False, False]
    assert dumps[0].stat().st_size < len(out) / 2


def test_flags_that_would_do_nothing_say_so(cli, plugin):
    status, _, errors = cli("import", DIGITS, "--explain", "simplify")
    assert (status, "add it to --passes" in errors) == (2, True)
    status, _, errors = cli("import", DIGITS, "--plugin", plugin)
    assert (status, "--passes default,scale" in errors) == (0, True)


def test_the_list_of_passes(cli, plugin):
    assert re.search(r"\nscale .*my rules.py +Scale, for want", cli("passes", "--plugin", plugin)[1])
    assert "matmul-to-conv2d{max_batch=16}" in cli("passes", "matmul-to-conv2d")[1]
    rows = json.loads(cli("passes", "--json")[1])["passes"]
    assert all(row["summary"] for row in rows)
    assert {row["name"] for row in rows if row["default"]} == {item.partition("{")[0] for item in DEFAULT_PIPELINE}
    assert cli("passes", "no-such")[0] == 2
