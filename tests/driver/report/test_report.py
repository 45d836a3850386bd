"""Reports in a terminal, as JSON and CSV, and in a real browser."""

import csv
import html
import io
import json
import re

import numpy as np
import pytest

import tosakit
from tests.browser import read_in_browser
from tests.building import build
from tests.environment import DIGITS
from tests.models import convolutions
from tosakit import cli
from tosakit.compiler import tosa
from tosakit.compiler.tosa import Origin
from tosakit.report.names import shortened

NAMES = ["</script><img src=x onerror=ran=1>", "=HYPERLINK(1)", 'red\x1b[31m\n"名前",']
SHOWN = [NAMES[0], NAMES[1], 'red\\x1b[31m\\n"名前",']

# Added to a page, this uses it as a reader would and leaves what it saw in the title.
READER = """<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const texts = (selector, root) => all(selector, root).map((node) => node.textContent);
const heading = all("th button").find((button) => button.textContent === "FLOPs");
const table = heading.closest("table");
const sorted = () => (heading.click(), all("tbody tr", table).map((row) => row.cells[0].textContent));
document.title = JSON.stringify({
  sections: texts("h2"),
  largestFirst: sorted(),
  smallestFirst: sorted(),
  dots: all("svg circle").map((dot) => {
    const [inner, outer] = [dot, dot.ownerSVGElement].map((node) => node.getBoundingClientRect());
    return inner.width > 0 && inner.left >= outer.left && inner.top >= outer.top && inner.bottom <= outer.bottom;
  }),
  bars: texts(".bars > span"),
  removed: texts(".diff .removed"),
  injected: all("img").length + (window.ran ?? 0),
  fetched: performance.getEntriesByType("resource").length + all("[src], [href]").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.fixture(scope="module")
def module():
    """Three layers of 9.6 k, 192 k and 12.8 k FLOPs, which sort differently as text."""

    def model(x):
        for index, (name, width) in enumerate(zip(NAMES, (600, 160, 40), strict=True)):
            with Origin(name, "DENSE", index).location():
                x = tosa.identity(x @ np.random.default_rng(0).random((x.shape[1], width), np.float32))
        return x

    return build(model, np.zeros((1, 8), np.float32))


def test_the_page_in_a_browser(module, tmp_path):
    tosakit.profile(module, threads=1).save(tmp_path / "page.html")
    seen = read_in_browser(tmp_path / "page.html", READER)
    assert {"Roofline", "Time by layer", "Dispatches", "What the passes changed in the IR"} <= set(seen["sections"])
    assert seen["largestFirst"] == [SHOWN[1], SHOWN[2], SHOWN[0]] == seen["smallestFirst"][::-1]
    assert seen["dots"] == [True] * 3
    assert sorted(seen["bars"]) == sorted(SHOWN)
    assert any("tosa.matmul" in line for line in seen["removed"])
    assert (seen["injected"], seen["fetched"], seen["overflows"]) == (0, 0, False)


@pytest.mark.parametrize("by", ["source", "layer"])
def test_names_stay_text_in_the_terminal_and_the_notebook(module, by):
    cost = tosakit.cost(module, by)
    assert all(name in str(cost) for name in SHOWN)
    assert all(line.isprintable() for line in str(cost).split("\n"))
    assert all(html.escape(name) in cost._repr_html_() for name in SHOWN)
    assert "<img" not in cost._repr_html_()


def test_names_stay_text_in_csv_and_whole_in_json(module):
    cost = tosakit.cost(module)
    records = list(csv.DictReader(io.StringIO(cost.to_csv())))
    assert [record["layer"] for record in records] == [SHOWN[0], f"'{SHOWN[1]}", SHOWN[2]]
    assert [int(record["flops"]) for record in records] == [9600, 192_000, 12_800]
    assert [row["layer"] for row in cost.to_dict()["rows"]] == NAMES


def test_the_command_prints_a_table_json_or_csv(capsys, tmp_path):
    def printed(*flags):
        assert cli.main(["cost", str(DIGITS), *flags]) == 0
        return capsys.readouterr().out

    assert re.search(r"digits/conv2/Relu +CONV_2D +594 k +18.6 kB +4.10 kB +8.19 kB", printed())
    report = json.loads(printed("--json", "--weight-bytes", "1", "--html", str(tmp_path / "cost.html")))
    assert (report["schema"], report["version"], report["by"]) == ("tosakit.cost", 1, "source")
    assert report["parameter_bytes"] == tosakit.cost(DIGITS).parameter_bytes / 4
    assert sum(int(record["flops"]) for record in csv.DictReader(io.StringIO(printed("--csv")))) == report["flops"]
    assert "<circle" in (tmp_path / "cost.html").read_text()


def test_the_command_gives_formulas_for_a_tflite(capsys, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(convolutions())
    assert cli.main(["cost", str(path), "--dims", "image=batch,_,_,_", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["flops"] == f"{tosakit.cost(path).flops}*batch"


def test_a_report_is_saved_only_as_a_page_or_csv(module, tmp_path):
    with pytest.raises(tosakit.Error, match=r"end the name with \.html or \.csv"):
        tosakit.cost(module).save(tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "pattern",
    [
        "MobilenetV1/MobilenetV1/Conv2d_{}_pointwise/BatchNorm/FusedBatchNormV3/ReadVariableOp",
        "block_{}/a_scope_that_every_layer_has/another_one_like_it/and_a_third/Relu6",
        "    a_name_without_any_separator_that_runs_on_and_on_and_on_to_{}",
    ],
)
def test_shortened_names_keep_what_tells_them_apart(pattern):
    short = shortened([pattern.format(number) for number in range(11, 18)], 40)
    assert all(len(text) <= 40 and f"_{number}" in text for number, text in enumerate(short.values(), 11))


def test_names_that_would_become_one_stay_whole():
    names = [f"{'a' * 30}{middle}{'b' * 30}" for middle in "xy"]
    assert list(shortened(names, 40).values()) == names
