"""Calling a compiled model: its arguments, its results, its state, and its file."""

import copy
import dataclasses
import gc
import io
import json
import resource
import shutil
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import models
from tests.building import build
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input, Output
from tests.environment import unavailable
from tosakit.compiler import tosa
from tosakit.runtime import direct
from tosakit.runtime.abi.manifest import Manifest
from tosakit.runtime.base import host

A, N = models.uniform(2, 3), np.arange(6, dtype=np.int32).reshape(2, 3)
BIG, TABLE = models.uniform(100, 100, seed=1), models.uniform(100, 100, seed=2)


@pytest.fixture(scope="module", params=["with the extension", "without"])
def pair(request):
    """(a, n) -> (a + a, n + n, a > 0)"""
    if not direct._small_calls:
        unavailable("tosakit was installed without a C compiler")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "without":
            patch.setattr(direct, "_small_calls", None)
        executable = tosakit.compile(build(lambda a, n: [a + a, n + n, a > 0.0], A, N))
        executable(A, N)  # the first call binds it
    return executable


@pytest.fixture(scope="module")
def aliasing(tmp_path_factory):
    """A file whose large results are the input itself, a constant, and one sum twice."""

    def body(x):
        doubled = x + x
        return [x, tosa.const(TABLE), doubled, doubled]

    path = tmp_path_factory.mktemp("aliasing") / "m.vmfb"
    tosakit.compile(build(body, BIG), passes="none").save(path)
    return path


@pytest.fixture(scope="module")
def quantized():
    return tosakit.compile(models.quantized_dense())


@pytest.fixture(scope="module")
def stateful():
    return tosakit.compile(models.accumulator())


def test_a_call_keeps_no_reference_to_its_arrays(pair):
    given = A.copy(), np.asfortranarray(N)
    results = pair(*given)
    assert [sys.getrefcount(arrays[i]) for arrays in (given, results) for i in range(2)] == [2] * 4


def test_inputs_go_by_position_or_by_name(pair):
    for results in (pair(A, N), pair(A, x1=N), pair(x1=N, x0=A), pair({"x1": N, "x0": A})):
        assert type(results) is tuple
        for got, expected in zip(results, (A + A, N + N, A > 0), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(f"{x.dtype.kind}8"),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
    ids=["fortran", "strided", "reversed", "big-endian", "64-bit", "unaligned", "lists"],
)
def test_arrays_are_read_in_any_layout(pair, form):
    floats, integers, _ = pair(form(A), form(N))
    np.testing.assert_array_equal(floats, A + A, strict=True)
    np.testing.assert_array_equal(integers, N + N, strict=True)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((A,), {}, "'x1' is missing; the model takes x0: float32[2, 3]; x1: int32[2, 3]"),
        ((A, N, N), {}, "3 inputs were given"),
        ((A, N), {"x0": A}, "'x0' was given twice"),
        ((A,), {"y": N}, "'y' does not exist"),
        ((A.T, N), {}, "must be float32[2, 3], not float32[3, 2]"),
        ((A[0], N), {}, "must be float32[2, 3], not float32[3]"),
        ((N, A), {}, "must be float32[2, 3], not int32"),
        ((A, A), {}, "must be int32[2, 3], not float32"),
        ((A, N.astype(np.int64) << 32), {}, "cannot hold the value 4294967296"),
        ((np.full((2, 3), 1e300), N), {}, "cannot hold the value 1e+300"),
        ((A.astype(np.complex64), N), {}, "not complex64"),
        ((np.ma.masked_greater(A, 0), N), {}, "masked"),
        (("a.npy", N), {}, "must be an array of numbers, not str"),
        (([[1, 2, 3], [4]], N), {}, "is not an array"),
    ],
)
def test_what_could_be_misread_is_refused(pair, arrays, named, message):
    with pytest.raises(tosakit.Error) as caught:
        pair(*arrays, **named)
    assert message in str(caught.value)


def test_quantized_inputs_and_outputs_say_what_they_stand_for(quantized):
    [x], [y] = quantized.inputs, quantized.outputs
    assert (x.name, x.dtype, x.scale, x.zero_point) == ("levels", np.int8, 0.5, -3)
    assert (y.name, y.dtype, y.scale, y.zero_point) == ("scores", np.int8, 1.5, 7)
    levels = x.quantize([[0, 0.25, -0.25, 0.74, 1e9, -1e9, np.inf, 10]])
    np.testing.assert_array_equal(levels, np.int8([[-3, -2, -4, -2, 127, -128, 127, 17]]), strict=True)
    [expected] = models.litert(models.quantized_dense())(levels)
    np.testing.assert_array_equal(quantized(levels), expected, strict=True)
    np.testing.assert_array_equal(y.dequantize(expected), (expected.astype(np.float32) - 7) * 1.5)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_real_values_are_not_taken_for_quantized_ones(quantized, dtype):
    with pytest.raises(tosakit.Error, match=r"scale 0\.5 and zero point -3"):
        quantized(np.ones((1, 8), dtype))


def test_signatures_share_the_state_until_it_is_reset(stateful):
    stateful.reset()
    x, two = np.float32([1, 2, 3]), np.float32([2])
    first, second = stateful(x), stateful.signatures["add"](x=x)
    assert list(stateful.signatures) == ["add", "scaled"]
    assert (first.tolist(), second.tolist()) == ([11, 22, 33], [12, 24, 36])
    assert stateful.signatures["scaled"]({"scaled_factor:0": two}).tolist() == [24, 48, 72]
    assert copy.deepcopy(stateful)(x).tolist() == [11, 22, 33]
    stateful.reset()
    assert stateful.signatures["scaled"](two).tolist() == [20, 40, 60]


def test_calls_from_several_threads_take_turns(stateful):
    stateful.reset()
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: stateful(np.ones(3, np.float32))[0], range(400)))
    assert sorted(totals) == list(range(11, 411))


def test_each_thread_gets_its_own_results(aliasing):
    executable = tosakit.load_executable(aliasing)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: executable(BIG + i), range(60)))
    for i, (same, _, doubled, _) in enumerate(results):
        np.testing.assert_array_equal(same, BIG + i)
        np.testing.assert_array_equal(doubled, 2 * (BIG + i))


def test_results_are_the_callers_and_outlive_the_executable(aliasing):
    executable = tosakit.load_executable(aliasing)
    for position, result in enumerate(executable(BIG)):
        result[...] = position
    kept = executable(BIG)
    executable(-BIG)
    del executable
    gc.collect()
    tosakit.load_executable(aliasing)(BIG + 1)
    for got, expected in zip(kept, (BIG, TABLE, BIG + BIG, BIG + BIG), strict=True):
        np.testing.assert_array_equal(got, expected)
        got[...] = np.nan  # which must not reach the next


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(pair, aliasing, stateful):
    large, x = tosakit.load_executable(aliasing), np.ones(3, np.float32)

    def growth(calls):
        before = resident_bytes()
        for _ in range(calls):
            pair(A, N)
        for _ in range(calls // 100):
            large(BIG)
            stateful.reset()
            stateful(x)
        return resident_bytes() - before

    # A leak shows in every stretch, where loading and the allocator's own steps show in one or two.
    assert min(growth(25_000) for _ in range(4)) < 25_000


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_an_index_out_of_range_reads_nothing_outside_the_table(backend):
    graph, table = Graph(), models.uniform(5, 4)
    wild = np.int32([1, 5, -1, 1 << 20, 2**31 - 1, -(2**31)])
    indices = graph.tensor(Input(wild))
    graph.returns(
        graph.op("GATHER", [table, indices]),
        graph.op("EMBEDDING_LOOKUP", [indices, table]),
        graph.op("GATHER_ND", [table, graph.op("RESHAPE", [indices, [6, 1]], Output("int32"))]),
    )
    with pytest.raises(tosakit.Error, match="an index is outside 0 to 4"):  # and not a signal
        tosakit.compile(graph.to_bytes(), backend=backend)(wild)


def test_names_in_a_model_are_only_names(tmp_path):
    name = 'é"} { func.func @main\\22 \n%0 ${x} \x1b[2J'
    graph = Graph()
    x = graph.tensor(Input(A), name)
    graph.returns(graph.op("ABS", [x], layer=name + "!"))
    tosakit.load(graph.to_bytes()).save(tmp_path / "m.mlir")
    executable = tosakit.compile(tmp_path / "m.mlir")
    assert [spec.name for spec in executable.inputs + executable.outputs] == [name, name + "!"]
    np.testing.assert_array_equal(executable({name: A}), abs(A))


def test_running_a_saved_module_loads_no_compiler(aliasing):
    script = (
        "import sys, numpy, tosakit; kept = tosakit.load_executable(sys.argv[1])(numpy.ones((100, 100)));"
        "print(kept[2][0, 0], {'iree.compiler', 'ai_edge_litert', 'llvmlite', 'ml_dtypes'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, aliasing], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2.0 set()\n", "")


def test_a_reset_loads_nothing_again(stateful):
    stateful(np.ones(3, np.float32))
    session = stateful._program.session()
    stateful.reset()
    assert stateful(np.ones(3, np.float32)).tolist() == [11, 21, 31]
    assert stateful._program.session() is session


def test_a_large_file_is_mapped_and_outlives_its_name(aliasing, tmp_path, monkeypatch):
    monkeypatch.setattr("tosakit.runtime.executable._MAPPED_BYTES", 1000)
    path = shutil.copy(aliasing, tmp_path)
    executable = tosakit.load_executable(path)
    Path(path).unlink()
    assert not executable._program.vmfb.flags.writeable
    np.testing.assert_array_equal(executable(BIG)[1], TABLE)


@pytest.mark.parametrize("form", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]])
def test_large_arrays_are_read_in_any_layout(aliasing, form):
    np.testing.assert_array_equal(tosakit.load_executable(aliasing)(form(BIG))[2], BIG + BIG)


def relabelled(vmfb, **changes):
    file = io.BytesIO(vmfb)
    dataclasses.replace(Manifest.read(vmfb), **changes).append_to(file)
    return file.getvalue()


def of_a_later_format(vmfb):
    text = json.dumps({"format": 1000}).encode()
    return vmfb + text + struct.pack("<II8s", len(text), zlib.crc32(vmfb + text), b"tosakit")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda vmfb: b"", "is empty"),
        (lambda vmfb: vmfb[:-100], "cut short"),
        (lambda vmfb: vmfb[:999] + bytes([vmfb[999] ^ 1]) + vmfb[1000:], "checksum is wrong"),
        (lambda vmfb: models.quantized_dense(), "a TFLite model"),
        (lambda vmfb: relabelled(vmfb, iree_version="3.2.0"), "compiled by IREE 3.2.0"),
        (lambda vmfb: relabelled(vmfb, architecture="riscv64"), "is for riscv64"),
        (lambda vmfb: relabelled(vmfb, features=("wide",)), "needs a CPU with wide"),
        (of_a_later_format, "written by a newer tosakit"),
    ],
)
def test_a_file_that_cannot_run_here_is_refused(aliasing, tmp_path, monkeypatch, change, message):
    features = {**host.features(), "wide": False}
    monkeypatch.setattr(host, "features", lambda: features)
    (tmp_path / "m.vmfb").write_bytes(change(aliasing.read_bytes()))
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load_executable(tmp_path / "m.vmfb")


def test_a_module_for_another_machine_is_saved_but_not_run(tmp_path):
    target = "aarch64" if host.architecture() == "x86_64" else "x86-64-v2"
    executable = tosakit.compile(build(lambda a: a + a, A), target=target)
    executable.save(tmp_path / "m.vmfb")
    for attempt in (lambda: executable(A), lambda: tosakit.load_executable(tmp_path / "m.vmfb")):
        with pytest.raises(tosakit.Error, match="--target host"):
            attempt()
