"""`compile --emit js`: the ES module as a program in Node uses it, and `verify` and `bench` on its folder."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import models
from tests.building import build
from tests.commands import as_json, refusal
from tests.environment import DIGIT, DIGITS, require_tool
from tosakit.compiler import tosa
from tosakit.compiler.tosa import lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import TensorSpec

pytestmark = pytest.mark.through_iree  # so LLVM runs in its own process, and keeps a target's options to itself

ODD_NAME = '*/ "`${1}`\u2028</script>'
PRELUDE = """
import fs from "node:fs";
import { load } from "./net.js";
const net = await load(), f32 = (...x) => Float32Array.from(x), i32 = (...x) => Int32Array.from(x);
const failure = async (f) => { try { await f(); } catch (error) { return `${error.name}: ${error.message}`; } };
const plain = (_, x) => (ArrayBuffer.isView(x) ? Array.from(x, Number) : x);
console.log(JSON.stringify(await (async () => { %s })(), plain));
"""


def in_node(folder, body):
    """What the body of an async function returns."""
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "main.js").write_text(PRELUDE % body, encoding="utf-8")
    done = subprocess.run([require_tool("node"), folder / "main.js"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a #1 é")
    written = as_json("compile", DIGITS, "--emit", "js", "--name", "net", "-o", folder)
    assert written["target"] == "wasm32"
    assert sorted(path.name for path in folder.iterdir()) == ["net.d.ts", "net.js", "net.wasm"]
    return folder


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """Signatures with state and checks, with lengths, with several sizes, and with other types."""
    module = tosakit.Module()
    total = module.variable("total", np.int32([1]))
    with module.function("add", [TensorSpec("x", (1,), "int32")]) as function:
        total.write(summed := total.read() + function.arguments[0])
        function.returns([checks.require(summed < 10, summed, f"{ODD_NAME} is full")])
    shape = {"x": (sizes.named("rows", 3), sizes.named("columns", 4))}
    with module.function("table", [TensorSpec("x", (3, 4), "float32")], shape) as function:
        [x] = function.arguments
        function.returns([x * 2, tosa.reduce_sum(x, 1), lengths.nonzero(x > 4)])
    for size in (5, 2):
        with module.function("negated", [TensorSpec("x", (size,), "float32")]) as function:
            function.returns([-function.arguments[0]])
    specs = [TensorSpec(ODD_NAME, (2,), "int64"), TensorSpec("q", (2,), "int8", 0.5, -3), TensorSpec("b", (2,), "bool")]
    with module.function(ODD_NAME, specs) as function:
        wide, quantized, flags = function.arguments
        function.returns([wide + wide, tosa.select(flags, quantized, np.int8(0)), wide > 0])
    tosakit.export(module, folder := tmp_path_factory.mktemp("several"), emit="js", name="net")
    return folder


def test_results_are_litert_s_and_the_caller_s_to_keep(digits):
    [expected] = models.litert(DIGITS.read_bytes())(image := np.load(DIGIT))
    body = f"""const [scores] = net.run(f32(...{image.ravel().tolist()}));
        net.run(new Float32Array(64));
        return [scores, scores.shape, net.inputs];"""
    scores, shape, inputs = in_node(digits, body)
    np.testing.assert_allclose(scores, expected[0], atol=1e-6)
    assert (shape, inputs) == ([1, 10], [{"name": "image", "dtype": "float32", "shape": [1, 8, 8, 1]}])


def test_the_file_is_standard_imports_nothing_and_loads_from_anywhere(digits):
    body = """const url = new URL("net.wasm", import.meta.url), bytes = fs.readFileSync(url), x = new Float32Array(64);
        const sources = [url, url.href, fs.realpathSync(url), bytes, Uint8Array.from(bytes).buffer];
        sources.push(new Response(bytes));
        const results = await Promise.all(sources.map(async (source) => `${(await load(source)).run(x)}`));
        return [WebAssembly.Module.imports(new WebAssembly.Module(bytes)), results.map((y) => y === `${net.run(x)}`),
            bytes.equals(fs.readFileSync(url)), await failure(() => load(new Response("", { status: 404 }))),
            await failure(() => load(bytes.subarray(0, 8)))];"""
    imports, agree, is_unchanged, missing, foreign = in_node(digits, body)
    assert (imports, agree, is_unchanged) == ([], [True] * 6, True)
    assert "404" in missing and "not written together" in foreign


def test_the_file_may_arrive_in_any_pieces_and_one_that_is_cut_short_is_refused(digits):
    body = """const bytes = fs.readFileSync(new URL("net.wasm", import.meta.url)), x = new Float32Array(64).fill(0.5);
        function* pieces(size) { for (let i = 0; i < bytes.length; i += size) yield bytes.subarray(i, i + size); }
        const agrees = async (size) => `${(await load(new Response(ReadableStream.from(pieces(size))))).run(x)}`;
        const starts = [bytes.indexOf("tosakit.data"), bytes.lastIndexOf("tosakit.data")];
        const ends = [bytes.length - 1, ...starts.flatMap((start) => [-4, -3, -2, 3, 14, 18].map((by) => start + by))];
        const failures = await Promise.all(ends.map((end) => failure(() => load(bytes.subarray(0, end)))));
        return [await Promise.all([3, 1000].map(agrees)), `${net.run(x)}`, failures];"""
    results, expected, failures = in_node(digits, body)
    assert results == [expected] * 2
    assert all(failures) and "cut short" in failures[0]


def test_a_wrong_array_gets_an_error_that_says_what_was_expected(digits):
    calls = [
        "",
        "Array(64).fill(0)",
        "new Float64Array(64)",
        "null",
        "new Float32Array(63)",
        "{ data: new Float32Array(64), shape: [1, 1, 8, 8] }",
        "{ data: new Float32Array(64), shape: [8] }",
    ]
    takes = "image: float32[1, 8, 8, 1]"
    wrong_type = 'TypeError: the input "image" is float32[1, 8, 8, 1], so it takes Float32Array, not '
    assert in_node(digits, f"return [{', '.join(f'await failure(() => net.run({each}))' for each in calls)}];") == [
        f"TypeError: 0 inputs were given; the model takes {takes}",
        *(wrong_type + name for name in ("Array", "Float64Array", "Null")),
        f"RangeError: the model takes {takes} (64 elements), not 63 elements",
        f"RangeError: the model takes {takes} (64 elements), not [1, 1, 8, 8]",
        'RangeError: the input "image" has 64 elements, so its shape cannot be [8]',
    ]


def test_after_a_failed_check_the_state_is_refused_until_it_is_reset_or_restored(several):
    body = """const add = (n, model = net) => model.run(i32(n))[0][0], other = await load();
        const log = [add(3), add(1, other)], saved = net.snapshot();
        log.push(await failure(() => add(7)), await failure(() => add(-9)), await failure(() => net.snapshot()));
        net.restore(saved), other.restore(saved);
        log.push(add(1), add(2, other), await failure(() => net.restore(saved.slice(1))), await failure(() => add(7)));
        net.reset();
        return [...log, add(0)];"""
    full = f"Error: {ODD_NAME} is full"
    broken = "Error: a failed call left the model's state half written; call reset() or restore() first"
    damaged = "Error: the snapshot is damaged, or of another model"
    assert in_node(several, body) == [4, 2, full, broken, broken, 5, 6, damaged, full, 1]


def test_lengths_come_from_the_shape_or_from_a_count_that_fits_only_one(several):
    body = """const { run } = net.signatures.table, shown = (ys) => ys.map((y) => [y.shape, y]);
        run(new Float32Array(12).fill(NaN));
        return [shown(run({ data: f32(1, 2, 3, 4, 5, 6), shape: [2, 3] })), shown(run(new Float32Array(9))).slice(1),
            await failure(() => run(new Float32Array(6))), await failure(() => run(new Float32Array(7))),
            [2, 5].map((size) => net.signatures.negated.run(new Float32Array(size).fill(1))[0])];"""
    shaped, counted, ambiguous, unfit, negated = in_node(several, body)
    assert shaped == [[[2, 3], [2, 4, 6, 8, 10, 12]], [[2], [6, 15]], [[2, 2], [1, 1, 1, 2]]]
    assert counted == [[[3], [0, 0, 0]], [[0, 2], []]]
    assert ambiguous == "RangeError: the inputs could be [2, 3] or [3, 2]; pass each as {data, shape}"
    assert "with rows from 1 to 3, with columns from 1 to 4, not 7 elements" in unfit
    assert negated == [[-1] * 2, [-1] * 5]


def test_other_types_have_their_arrays_and_names_stay_text(several):
    body = f"""const {{ run, inputs }} = net.signatures[{json.dumps(ODD_NAME)}];
        const wide = BigInt64Array.of(1n << 40n, -1n), flags = Uint8Array.of(0, 1);
        const ys = run(wide, Int8Array.of(-7, -8), flags), error = await failure(() => run(wide, f32(1, 2), flags));
        return [ys, ys.map((y) => y.constructor.name), inputs[0].name, error];"""
    results, classes, name, unquantized = in_node(several, body)
    assert results == [[1 << 41, -2], [0, -8], [1, 0]] and name == ODD_NAME
    assert classes == ["BigInt64Array", "Int8Array", "Uint8Array"]
    assert unquantized.endswith("takes Int8Array, not Float32Array; a real x becomes round(x / 0.5) + -3")
    types = (several / "net.d.ts").read_text()
    assert types.count("/**") == types.count("*/\n") == types.count("*/") - 1  # the last is in a string
    assert "run(input0: Input<BigInt64Array>, input1: Input<Int8Array>, input2: Input<Uint8Array>): [" in types


def test_verify_and_bench_take_the_folder_and_verify_finds_a_wrong_weight(digits, tmp_path):
    require_tool("node")
    folder = shutil.copytree(digits, tmp_path / "copy")
    (folder / "package.json").write_text('{"type": "commonjs"}')
    assert as_json("verify", DIGITS, "--executable", folder)["verdict"] == "match"
    latency = as_json("bench", folder, "--seconds", 0.05)["compiled"]
    assert latency["name"] == "tosakit in Node" and latency["median"] > 0 and latency["calls"] >= 10
    assert "already compiled" in refusal("bench", folder, "--threads", 2)
    wasm = bytearray((folder / "net.wasm").read_bytes())
    wasm[-40_000:-38_000] = bytes(2000)
    (folder / "net.wasm").write_bytes(wasm)
    assert tosakit.verify(DIGITS, executable=folder / "net.js").verdict == "differs"


def test_verify_carries_the_state(tmp_path):
    require_tool("node")
    (model := tmp_path / "sum.tflite").write_bytes(models.accumulator())
    tosakit.export(model, tmp_path, emit="js")
    result = tosakit.verify(model, executable=tmp_path)
    assert (result.verdict, result.calls) == ("match", 3)


def test_sparse_weights_take_little_room(tmp_path):
    x, weights = models.uniform(1, 256), models.uniform(256, 256) * (models.uniform(256, 256, seed=1) > 0.8)
    weights += 0  # no zero is negative
    tosakit.export(build(lambda x: x @ tosa.const(weights), x), tmp_path, emit="js", name="net")
    assert (tmp_path / "net.wasm").stat().st_size < weights.nbytes / 3
    np.testing.assert_allclose(in_node(tmp_path, f"return net.run(f32(...{x[0].tolist()}));"), x @ weights, atol=1e-5)


def test_what_cannot_be_emitted_is_refused_and_loses_no_file(tmp_path):
    def refused(*flags):
        return refusal("compile", DIGITS, "--emit", "js", "-o", tmp_path, *flags)

    assert "leave out --target" in refused("--target", "aarch64")
    assert "one thread" in refused("--threads", 2)
    assert "use --emit js" in refusal("compile", DIGITS, "--target", "wasm32", "-o", tmp_path / "x.vmfb")
    (tmp_path / "model.js").write_text("mine")
    assert "tosakit did not write it" in refused()
    assert {path.name: path.read_text() for path in Path(tmp_path).iterdir()} == {"model.js": "mine"}
