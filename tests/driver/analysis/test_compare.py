"""`profile` and `compare`. No test here depends on how fast the machine is."""

import csv
import io
import json

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.environment import DIGITS
from tosakit import cli
from tosakit.compiler import tosa
from tosakit.measuring.profiler import Trace
from tosakit.passes import rule

WRONG_RULE = """
from tosakit.passes import rule

@rule("tosa.clamp")
def drop_clamp(op):
    return op.operands[0]
"""


@pytest.fixture(scope="module")
def comparison():
    return tosakit.compare(DIGITS, backend=["iree", "tuned"], threads=1, seconds=0.3)


def test_variants_are_checked_counted_and_timed(comparison):
    iree, tuned = comparison.variants
    assert comparison.ok
    assert [(v.name, v.verdict) for v in comparison.variants] == [("iree", "match"), ("tuned", "match")]
    assert iree.flops == tuned.flops == tosakit.cost(DIGITS, passes="default").flops
    assert iree.op_counts["tosa.conv2d"] == 4
    assert 0 < tuned.dispatches < iree.dispatches
    assert (iree.ratio, iree.speed) == (None, None)
    assert tuned.ratio_interval[0] <= tuned.ratio <= tuned.ratio_interval[1]
    assert min(tuned.seconds, tuned.compile_seconds, tuned.peak_activation_bytes, tuned.parameter_bytes) > 0


def test_a_profile_times_every_dispatch_within_the_call(comparison, tmp_path):
    comparison.save(tmp_path / "page.html")
    assert "Dispatches: tuned" in (tmp_path / "page.html").read_text(encoding="utf-8")
    for profile in comparison._profiles().values():
        working = [row for row in profile.rows if row.flops]
        assert all(row.seconds > 0 and row.roofline_share > 0 for row in working)
        assert sum(row.seconds for row in working) < profile.seconds
        largest = max(working, key=lambda row: row.flops)
        assert largest.layer.startswith("digits/conv2/Relu")
        assert largest.flops_per_second == largest.flops / largest.seconds


def test_a_profile_leaves_out_the_calls_that_were_disturbed():
    trace = Trace([9, 3, 50, 4], {"a": [4, 4, 1, 2, 1, 48, 2, 1]}, {"a": [0] * 8}).quietest()
    assert (trace.calls, trace.durations) == ([3], {"a": [1, 2]})


def test_a_comparison_as_text_json_and_csv(comparison):
    assert "tuned: matches LiteRT" in str(comparison)
    assert "95% interval" in str(comparison)
    variants = json.loads(json.dumps(comparison.to_dict()))["variants"]
    records = list(csv.DictReader(io.StringIO(comparison.to_csv())))
    assert [float(record["seconds"]) for record in records] == [variant["seconds"] for variant in variants]


def test_a_rule_that_changes_the_numbers_fails_the_command(tmp_path, capsys):
    (tmp_path / "rules.py").write_text(WRONG_RULE)
    flags = ["--plugin", str(tmp_path / "rules.py"), "--passes", "none", "--passes", "drop-clamp", "--seconds", "0.1"]
    assert cli.main(["compare", str(DIGITS), *flags, "--threads", "1", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["schema"], report["version"], report["ok"]) == ("tosakit.compare", 1, False)
    assert [variant["verdict"] for variant in report["variants"]] == ["match", "differs"]
    assert report["variants"][1]["identical"] is False


def test_equal_programs_show_no_measurable_difference(monkeypatch):
    from tosakit.measuring.timing import Timing

    def interleave(calls, seconds):
        return [Timing((1.0, 1.1, 0.9), 3), Timing((1.1, 1.0, 0.9), 3)]

    @rule("tosa.log")
    def never_fires(op):
        return None

    monkeypatch.setattr("tosakit.analysis.compare.interleave", interleave)
    module = build(lambda x: tosa.exp(x.reshape(24)), np.zeros((4, 6), np.float32))
    text = str(tosakit.compare(module, passes=["none", [never_fires]], threads=1))
    assert "the same bits as 'none'; no measurable difference from 'none'" in text
    assert "1 reshape, free" in text


def test_kernels_that_share_a_dispatch_are_timed_apart():
    weights = np.random.default_rng(0).uniform(-1, 1, (2, 256, 256)).astype(np.float32)
    profile = tosakit.profile(build(lambda x: x @ weights[0] @ weights[1], weights[0]), threads=2)
    assert [row.seconds > 0 for row in profile.rows if row.flops] == [True, True]
    assert "these 2 run in 1" in str(profile)
    assert 0.5 * profile.seconds < sum(row.seconds for row in profile.rows) < 1.05 * profile.seconds


def test_bench_profile_prints_the_rows_and_writes_the_page(tmp_path, capsys):
    flags = ["--profile", "--threads", "1", "--seconds", "0.1", "--html", str(tmp_path / "page.html")]
    assert cli.main(["bench", str(DIGITS), *flags]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("digits/conv2/Relu", "GFLOP/s", "GB/s", "of roofline", "Measured peaks"))
    assert "Time by layer" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"passes": ["none"]}, "nothing to compare"), ({"seconds": 0}, "positive"), ({"passes": ["none", "no"]}, "'no'")],
)
def test_a_mistaken_comparison_is_refused(options, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.compare(DIGITS, **options)
