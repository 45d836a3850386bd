"""The graph on the page: which blocks fold, and what a real browser draws."""

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.browser import read_in_browser
from tests.building import build
from tests.environment import DIGITS, SAMPLES
from tosakit.passes import rule, tosa
from tosakit.report import graph, html
from tosakit.report.document import Document
from tosakit.report.graph.repeats import repeats_of

HOSTILE = '</script><img src=x onerror=ran=1>"名'

# Added to a page, this uses the first graph as a reader would and leaves what it saw in the title.
READER = """<script type="module">
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const look = () => all(".canvas").map((canvas) => {
  const boxes = all(".node rect", canvas).map((rect) => rect.getBoundingClientRect());
  const frame = canvas.firstChild.getBoundingClientRect();
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const within = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  return {
    boxes: all(".node", canvas).map((node) => all("text", node).map((text) => text.textContent).filter(Boolean)),
    fills: all(".node rect", canvas).map((rect) => getComputedStyle(rect).fill),
    edges: all("path", canvas).length,
    tidy: boxes.every((a) => a.width && within(a, frame) && boxes.every((b) => a === b || !meet(a, b)))
      && all(".node", canvas).every((node, at) => all("text:not(:empty)", node).every(
        (text) => within(text.getBoundingClientRect(), boxes[at]))),
  };
});
const seen = { views: [] }, choice = document.querySelector("select");
for (const option of choice.options) {
  option.selected = true;
  choice.dispatchEvent(new Event("change"));
  seen.views.push(look());
}
document.querySelector(".fold")?.dispatchEvent(new Event("click"));
seen.unfolded = look();
const search = document.querySelector("[type=search]");
seen.searches = ["H.2 sigmoid", "gate", "conv"].map((words) => {
  search.value = words;
  search.dispatchEvent(new Event("input"));
  search.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
  const layer = document.querySelector(".current title")?.textContent.split("\\n")[0];
  return [document.querySelector("output").value, layer];
});
seen.terms = all(".glossary dt").map((term) => term.textContent);
seen.injected = all("img").length + (window.ran ?? 0) + performance.getEntriesByType("resource").length;
document.title = JSON.stringify(seen);
</script>"""


def residual(x, mask):
    for block in range(4):
        with tosa.Origin(f"h.{block}.gate", "GATE", 2 * block).location():
            y = tosa.sigmoid(x * mask)
        with tosa.Origin(f"h.{block}.add", "ADD", 2 * block + 1).location():
            x = x + y
    with tosa.Origin(HOSTILE, "HEAD", 8).location():
        return tosa.exp(x)


def test_the_graph_in_a_browser(tmp_path):
    module = build(residual, *np.zeros((2, 3), np.float32))
    squared = tosakit.optimize(module, rule("tosa.exp")(lambda op: op.operands[0] * op.operands[0]))
    for op in module.walk():
        op.tag(part="host" if op.origin.op == "HEAD" else "npu")
    seconds = {f"h.{block}.gate": 1 for block in range(4)} | {HOSTILE: 9}
    views = graph.changes("", {"square": (graph.nodes_of(module), graph.nodes_of(squared))}).views
    views |= graph.by_tag("parts", module).views | graph.by_amount("time", module, seconds, "{:g} s".format).views
    (path := tmp_path / "page.html").write_text(html.page(Document("", "", [graph.Graphs("", views)])), "utf-8")

    seen = read_in_browser(path, READER)
    (before, after), (parts,), (timed,) = seen["views"]
    kinds = ["input", "input", "GATE", "ADD", "3 more × the 2 above", "HEAD", "output"]
    assert ([box[0] for box in timed["boxes"]], timed["edges"]) == (kinds, 8)
    assert [box[1] for box in timed["boxes"][2:6]] == ["1 s", "h.0.add", "3 s", "9 s"]
    assert len(set(timed["fills"])) == 4
    assert [box for box in before["boxes"] if "changed" in box] == [["HEAD", "changed", HOSTILE, "exp", "f32[3]"]]
    assert [box[3] for box in after["boxes"] if "changed" in box] == ["mul"]
    assert parts["fills"][1] != parts["fills"][2] == parts["fills"][4] != parts["fills"][5]
    (unfolded,) = seen["unfolded"]
    assert (len(unfolded["boxes"]), unfolded["edges"]) == (12, 18)
    assert all(drawing["tidy"] for drawing in (before, after, parts, timed, unfolded))
    assert seen["searches"] == [["1 of 1", "h.2.gate"], ["2 of 4", "h.1.gate"], ["not found", None]]
    assert seen["terms"] == ["graph"]
    assert seen["injected"] == 0


def chain(kinds):
    return list(kinds), [[position - 1] if position else [] for position in range(len(kinds))]


@pytest.mark.parametrize(
    ("kinds", "repeats"),
    [
        ("xabcabcabcy", [(1, 3, 3)]),
        ("xaaaabaaaaby", [(1, 1, 4), (6, 1, 4)]),
        ("xababy", []),
        ("xabcabdy", []),
        ("x", []),
    ],
)
def test_repeated_blocks_are_found(kinds, repeats):
    assert repeats_of(*chain(kinds)) == repeats


def test_blocks_that_are_connected_differently_do_not_fold():
    kinds, sources = chain("xabcabcy")
    sources[6] = [4]
    assert repeats_of(kinds, sources) == []


def test_a_fold_never_ends_inside_a_residual_branch():
    kinds, sources = chain("x" + "abc" * 3 + "+y")
    sources[10].append(6)
    assert repeats_of(kinds, sources) == [(1, 3, 2)]


def test_the_flag_draws_the_pass_that_broke_the_model(tmp_path):
    flags = ["--plugin", SAMPLES / "wrong_rule.py", "--passes", "fold-pads,skip-relu", "--verify-each"]
    commands.tosakit("import", DIGITS, *flags, "--graph", tmp_path / "g.html", status=1)
    assert "<option>2. skip-relu</option>" in (page := (tmp_path / "g.html").read_text("utf-8"))
    assert page.count("<option>") == 1
    assert "must end in .html" in commands.refusal("import", DIGITS, "--graph", tmp_path / "model.tflite")
