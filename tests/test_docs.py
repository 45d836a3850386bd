"""The manual's `sh` and `python` blocks run as written: each page in order, in a folder with a copy of samples/."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.environment import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# One process for the page, so that its Python blocks share their names. Tracebacks give the page's own lines.
RUNNER = """
import json, subprocess, sys
page, blocks = json.load(sys.stdin)
names = {"__name__": "__main__"}
sys.path.insert(0, "")
for language, line, code in blocks:
    print(f"--- {page}:{line}", file=sys.stderr, flush=True)
    if language == "sh":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, stdin=subprocess.DEVNULL)
    else:
        exec(compile("\\n" * line + code, page, "exec"), names)
"""


def blocks_of(text):
    return [
        (found[2], text.count("\n", 0, found.start()) + 1, re.sub(f"(?m)^{found[1]}", "", found[3]))
        for found in FENCE.finditer(text)
        if found[2] in ("sh", "python")
    ]


def leads_somewhere(path, anchor):
    if not anchor or not path.exists():
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")))
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_blocks(page, folder):
    shutil.copytree(SAMPLES, folder / "samples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = json.dumps([str(page), blocks_of(page.read_text(encoding="utf-8"))])
    command = [sys.executable, "-c", RUNNER]
    return subprocess.run(command, input=script, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else pytest.mark.slow)
        for page in PAGES
        if blocks_of(page.read_text(encoding="utf-8"))
    ],
)
def test_blocks_run(page, tmp_path):
    done = run_blocks(page, tmp_path)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"


@pytest.mark.parametrize("block", ["```sh\nfalse | cat\ntrue\n```", "```python\nassert x == 2\n```"])
def test_a_failing_block_fails_its_page(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n```text\nnot run\n```\n\n{block}\n")
    done = run_blocks(page, tmp_path)
    assert done.returncode != 0
    assert f"{page}:9" in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if not leads_somewhere(page.parent / (link[0] or page.name), link[1])] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
