"""The ES module in Chromium, which has relaxed SIMD: on the sample page, and in a worker."""

import functools
import http.server
import json
import queue
import shutil
import subprocess
import threading

import numpy as np
import pytest

import tosakit
from tests.browser import chromium
from tests.compiler.cpu.networks import single_layers
from tests.environment import DIGITS, SAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.through_iree]

# Each is a stroke, as points on a grid of 10 by 10.
DRAWINGS = {
    0: [(5, 1), (3, 2), (2, 5), (3, 8), (5, 9), (7, 8), (8, 5), (7, 2), (5, 1)],
    1: [(2, 1), (2, 5)],
    2: [(3, 2), (5, 1), (7, 2), (6, 5), (3, 9), (8, 9)],
    3: [(3, 2), (5, 1), (7, 2), (5, 4.5), (7.5, 7), (6, 9), (3, 8.5)],
    7: [(2, 1), (8, 1), (6, 5), (4, 9)],
}
DRAWER = """<script type="module">
const [canvas, answer, button] = ["canvas", "output", "button"].map((tag) => document.querySelector(tag));
while (answer.value.startsWith("Loading")) await new Promise((resume) => setTimeout(resume, 20));
const box = canvas.getBoundingClientRect(), answers = [];
for (const stroke of %s) {
  stroke.forEach(([x, y], i) => {
    const place = { clientX: box.x + (x * box.width) / 10, clientY: box.y + (y * box.height) / 10, buttons: 1 };
    canvas.dispatchEvent(new PointerEvent(i ? "pointermove" : "pointerdown", place));
  });
  answers.push(answer.value);
  button.click();
}
fetch("done", { method: "POST", body: JSON.stringify([...answers, answer.value]) });
</script>"""
WORKER = """
const compile = WebAssembly.compile, isRelaxed = [], results = [];
WebAssembly.compile = (bytes) => {
  isRelaxed.push(`,${bytes},`.includes(",253,133,2,1,1,1,")); // f32x4.relaxed_madd, and the nops after it
  return compile(bytes);
};
try {
  for (const [name, inputs] of Object.entries(%s)) {
    const model = await (await import(`./${name}.js`)).load(), type = name === "int8" ? Int8Array : Float32Array;
    results.push(model.run(...inputs.map((x) => type.from(x))).map((y) => [...y]));
  }
} finally {
  fetch("done", { method: "POST", body: JSON.stringify([isRelaxed, results]) });
}
"""


def posted_by_the_page(folder):
    posts = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posts.put(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        command = [*chromium(folder / "profile"), f"http://127.0.0.1:{server.server_port}/"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with subprocess.Popen(command) as browser:
            try:
                return json.loads(posts.get(timeout=300))
            finally:
                browser.terminate()
                server.shutdown()


def test_the_sample_page_names_drawn_digits(tmp_path):
    folder = shutil.copytree(SAMPLES / "web", tmp_path / "page")
    tosakit.export(DIGITS, folder, emit="js", name="digits")
    with open(folder / "index.html", "a") as page:
        page.write(DRAWER % json.dumps(list(DRAWINGS.values())))
    assert posted_by_the_page(folder) == [*(f"That looks like {digit}." for digit in DRAWINGS), "Draw in the square."]


def test_in_a_worker_relaxed_simd_is_used_and_integers_stay_exact(tmp_path):
    networks = {dtype: single_layers(dtype, "targets", 3) for dtype in ("int8", "float32")}
    written = [tosakit.export(each.module(), tmp_path, emit="js", name=dtype) for dtype, each in networks.items()]
    feeds = {dtype: [x.ravel().tolist() for x in each.feeds] for dtype, each in networks.items()}
    (tmp_path / "worker.js").write_text(WORKER % json.dumps(feeds))
    (tmp_path / "index.html").write_text('<script>new Worker("worker.js", { type: "module" })</script>')
    is_relaxed, results = posted_by_the_page(tmp_path)
    assert is_relaxed == [True, True]
    for network, export, outputs in zip(networks.values(), written, results, strict=True):
        specs = export.functions["main"].outputs
        network.check([np.array(y, spec.dtype).reshape(spec.shape) for y, spec in zip(outputs, specs, strict=True)])
