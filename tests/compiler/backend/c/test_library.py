"""`compile --emit c`: the library in real C programs, here and under qemu."""

import ctypes
import mmap
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import models
from tests.building import build
from tests.commands import refusal
from tests.compiler.backend.c.programs import emit, link, run, succeeds
from tests.compiler.cpu.networks import deep, single_layers
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input
from tests.environment import DIGIT, DIGITS, ROOT, SAMPLES, eventually, require_tool
from tosakit.compiler import tosa
from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.cpu.codegen.elementwise import RULES
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.filled import Filled, declare_filled
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import host

QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded():
    whole = ["-Wl,--whole-archive", "out/libnet.a", "-Wl,--no-whole-archive"]
    succeeds("cc", "-shared", "-Wl,-z,text", *whole, "-lm", "-lpthread", "-o", "net.so")
    library = ctypes.CDLL(str(Path("net.so").absolute()))
    library.net_memory_bytes.restype = ctypes.c_size_t
    return library


def fenced(array, at_end):
    """A copy that lies against a page which cannot be touched. A sanitizer does not see into the library."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + pages):
        assert ctypes.CDLL(None).mprotect(pointer(memory[fence:]), mmap.PAGESIZE, 0) == 0
    copy = memory[mmap.PAGESIZE + (pages - array.nbytes) * at_end :][: array.nbytes].view(array.dtype)
    copy[:] = array.reshape(-1)
    return copy.reshape(array.shape)


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def instance(library, at_end=True):
    memory = fenced(np.full(library.net_memory_bytes(), 0xA5, np.uint8), at_end)
    assert library.net_init(pointer(memory)) == 0
    return memory


def pixels():
    return " ".join(map(str, np.load(DIGIT).ravel()))


def test_the_sample_builds_with_gcc_under_a_sanitizer_and_with_cmake():
    emit(DIGITS, "digits")
    program = link(SAMPLES / "c/classify.c", "-fsanitize=address,undefined", names=["digits"])
    assert succeeds(program, text=pixels()) == "6\n"
    for project, flags in ((SAMPLES / "c", [f"-DMODEL={Path('out').absolute()}"]), ("out", [])):
        shutil.rmtree("built", ignore_errors=True)
        succeeds("cmake", "-S", project, "-B", "built", *flags)
        succeeds("cmake", "--build", "built")
        if flags:
            assert succeeds("built/classify", text=pixels()) == "6\n"
    assert "digits matches LiteRT" in succeeds("built/digits_selftest")


def test_the_sample_runs_on_aarch64():
    emit(DIGITS, "digits", "--target", "aarch64")
    program = link(SAMPLES / "c/classify.c", names=["digits"], compiler="aarch64-linux-gnu-gcc")
    assert succeeds(*QEMU, "-cpu", "cortex-a53", program, text=pixels()) == "6\n"


@pytest.mark.parametrize(
    ("target", "compiler", "emulator", "too_old", "new_enough"),
    [
        ("aarch64+dotprod", "aarch64-linux-gnu-gcc", QEMU, "cortex-a53", "cortex-a76"),
        ("x86-64-v3", "cc", ["qemu-x86_64"], "Nehalem", "max"),
    ],
)
@pytest.mark.skipif(host.architecture() != "x86_64", reason="it links for x86-64 with cc")
def test_a_cpu_that_lacks_a_feature_gets_an_error(target, compiler, emulator, too_old, new_enough):
    emit(deep("int8", "c", 3).graph.to_bytes(), "net", "--target", target, "--threads", 2)
    program = link("out/net_selftest.c", compiler=compiler)
    refused = run(*emulator, "-cpu", too_old, program)
    assert refused.returncode == 1 and "this CPU lacks one of" in refused.stdout
    assert "net matches" in succeeds(*emulator, "-cpu", new_enough, program)


@pytest.mark.parametrize(("dtype", "flags"), [("float32", []), ("int8", []), ("uint8", ["--small"])])
def test_nothing_outside_the_stated_memory_and_the_tensors_is_touched(dtype, flags):
    network = single_layers(dtype, "c", 5)
    [signature] = emit(network.graph.to_bytes(), "net", "--no-self-test", "--threads", 2, *flags)["signatures"]
    library = loaded()
    for at_end in (True, False):
        memory, inputs = instance(library, at_end), [fenced(x, at_end) for x in network.graph.feeds]
        outputs = [fenced(np.zeros(y["shape"], y["dtype"]), at_end) for y in signature["outputs"]]
        assert library.net_invoke(*map(pointer, (memory, *inputs, *outputs))) == 0
        network.check(outputs)
    library.net_shutdown()


def test_a_shorter_batch_is_right_in_used_memory():
    sizes = {"dims": {"image": ("n", "_", "_", "_")}, "sizes": {"n": [3]}, "pad": ["n"]}
    emit(tosakit.load(DIGITS, **sizes), "net", "--no-self-test", "--threads", 1)
    library, images, scores = loaded(), np.load(DIGIT).repeat(3, 0), np.zeros((3, 10), np.float32)
    memory = fenced(np.ones(-(-library.net_memory_bytes() // 8), np.int64), at_end=False)
    assert library.net_init(pointer(memory)) == 0
    assert library.net_invoke(pointer(memory), pointer(images), 2, pointer(scores), None) == 0
    assert scores[:2].argmax(1).tolist() == [6, 6]


def test_somebody_elses_library_of_that_name_is_kept():
    Path("libz.a").write_bytes(b"!<arch>\n")
    assert "did not write it" in refusal("compile", DIGITS, "--emit", "c", "--name", "z", "-o", ".")
    assert Path("libz.a").read_bytes() == b"!<arch>\n"


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_instances_run_at_once_and_the_threads_can_be_shut_down():
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    def calls(sign):
        memory, given, y = instance(library), sign * x, np.empty_like(expected)
        for _ in range(100):
            assert library.net_invoke(*map(pointer, (memory, given, y))) == 0
            np.testing.assert_allclose(y, sign * expected, atol=1e-5)

    x = models.uniform(1, 24, 24, 32)
    [expected] = models.litert(models.convolutions())(x)
    assert emit(models.convolutions(), "net", "--threads", 3, "--no-self-test")["threads"] == 3
    library = loaded()
    for _ in range(2):
        before = threads()
        calls(1)
        helpers = threads() - before
        assert len(helpers) == 2
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(calls, [1, -1, 1]))
        library.net_shutdown()
        eventually(lambda: not helpers & threads())  # noqa: B023


def test_a_forked_child_starts_threads_of_its_own():
    emit(models.convolutions(), "net", "--threads", 3, "--no-self-test")
    Path("main.c").write_text(
        r"""#include <stdlib.h>
        #include <string.h>
        #include <sys/wait.h>
        #include <unistd.h>
        #include "net.h"
        static float x[NET_INPUT0_COUNT], y[NET_OUTPUT0_COUNT], again[NET_OUTPUT0_COUNT];
        int main(void) {
          void *memory = aligned_alloc(64, NET_MEMORY_BYTES);
          for (int i = 0; i < NET_INPUT0_COUNT; i++) x[i] = i % 7;
          int status = net_init(memory) || net_invoke(memory, x, y);
          usleep(100000); /* the helpers fall asleep, on a condition variable that the child inherits */
          if (!fork()) {
            alarm(20);
            for (int call = 0; call < 3; call++, usleep(50000)) status |= net_invoke(memory, x, again);
            net_shutdown();
            _exit(status || memcmp(y, again, sizeof y));
          }
          wait(&status);
          return status != 0;
        }"""
    )
    succeeds(link("main.c"))


@pytest.mark.parametrize(
    ("target", "tools", "note", "landing_pads"),
    [
        ("x86-64-v2", "", "IBT, SHSTK", {"endbr64"}),
        ("aarch64", "aarch64-linux-gnu-", "BTI, PAC", {"bti", "paciasp"}),
    ],
)
@pytest.mark.skipif(host.architecture() != "x86_64", reason="it reads x86-64 with the system's tools")
def test_every_object_has_the_note_of_branch_protection_and_every_entry_a_landing_pad(
    target, tools, note, landing_pads
):
    emit(models.convolutions(), "net", "--target", target, "--threads", 2, "--no-self-test")
    succeeds(f"{tools}ld", "-r", "--whole-archive", "out/libnet.a", "-o", "all.o")
    assert note in succeeds(f"{tools}readelf", "-n", "all.o")
    assert "mem" not in succeeds(f"{tools}nm", "--undefined-only", "all.o")  # the kernels keep their own attributes
    listing = succeeds(f"{tools}objdump", "-d", "--no-show-raw-insn", "all.o")
    first = dict(re.findall(r"<(net_\w+|help|after_fork|tosakit_work)>:\n\s*\w+:\s+(\w+)", listing))
    assert len(first) == 7 and set(first.values()) <= landing_pads


def test_the_self_test_of_a_large_image_is_small_and_passes():
    graph = Graph()
    graph.returns(graph.op("ABS", [graph.tensor(Input(models.uniform(1, 360, 640, 3)))]))
    emit(graph.to_bytes(), "net", "--threads", 1)
    assert Path("out/net_selftest.c").stat().st_size < 200_000
    assert "net matches" in succeeds(link("out/net_selftest.c"))


def test_after_a_failed_check_an_instance_with_state_refuses_calls_until_it_is_reset():
    module = tosakit.Module()
    total = module.variable("total", np.int32([0]))
    with module.function("main", [TensorSpec("x", (1,), np.dtype("int32"))]) as function:
        total.write(summed := total.read() + function.arguments[0])
        function.returns([checks.require(total.read() < 10, summed, "the layer 'count' is full")])

    def call(number):
        x = np.int32([number])
        return library.net_invoke(*map(pointer, (memory, x, y))), y.item()

    emit(module, "net", "--no-self-test")
    library, y = loaded(), np.int32([0])
    memory = instance(library)
    assert [call(4), call(7)[0], call(-5)[0]] == [(0, 4), codes.FIRST_FAILURE, codes.NEEDS_RESET]
    assert library.net_init(pointer(memory)) == 0 and call(3) == (0, 3)
    assert "the layer 'count' is full" in Path("out/net.h").read_text()


def test_a_snapshot_holds_the_used_part_of_a_cache_and_fits_no_other_model():
    def appender(gain):
        module = tosakit.Module()
        cache, count = module.variable("cache", np.zeros((2, 5, 3), np.float32)), module.variable("n", np.int32([0]))
        declare_filled(module, cache.name, Filled(1, count.name))
        with module.function("main", [TensorSpec("x", (2, 1, 3), np.dtype("float32"))]) as function:
            position, rows = count.read().reshape(1, 1), function.arguments[0] * np.float32([gain, 1, 1])
            cache.write(cached := tosa.scatter(cache.read(), tosa.tile(position, (2, 1)), rows))
            count.write(position.reshape(1) + 1)
            function.returns([cached])
        return module

    for gain, name in enumerate(["net", "other"], 1):
        tosakit.export(appender(gain), "out", emit="c", name=name, self_test=False)
    Path("main.c").write_text(
        r"""#include <stdio.h>
        #include "net.h"
        #include "other.h"
        static _Alignas(64) char a[NET_MEMORY_BYTES], b[NET_MEMORY_BYTES], c[OTHER_MEMORY_BYTES];
        static char room[NET_SNAPSHOT_MAX_BYTES + 1], *saved = room + 1;
        int main(void) {
          float x[] = {1, 2, 3, 4, 5, 6}, y[30];
          net_init(a), net_init(b), other_init(c), net_invoke(a, x, y), x[3] = 7, net_invoke(a, x, y);
          size_t n = net_snapshot_bytes(a);
          printf("%d %d ", (int)n, net_snapshot(a, saved, n - 1));
          printf("%d ", net_snapshot(a, saved, NET_SNAPSHOT_MAX_BYTES));
          printf("%d %d %d ", net_restore(b, saved, n - 4), net_restore(b, saved, 2), other_restore(c, saved, n));
          printf("%d ", net_restore(b, saved, n));
          x[3] = 8, net_invoke(b, x, y), printf("%g %g %g %g", y[15], y[18], y[21], y[24]);
        }"""
    )
    assert succeeds(link("main.c", names=["net", "other"])) == f"{4 + 4 + 2 * 2 * 3 * 4} 6 0 6 6 6 0 4 7 8 0"


def test_a_call_takes_its_lengths_and_reports_its_sizes():
    module, rows = tosakit.Module(), sizes.named("rows", 6)
    with module.function("main", [TensorSpec("x", (2, 6), np.dtype("float32"))], {"x": (2, rows)}) as function:
        [x] = function.arguments
        function.returns([tosa.reduce_sum(x, 1), tosa.reverse(x, 1)[:, 1:]])
    emit(module, "net")
    assert "net matches" in succeeds(link("out/net_selftest.c"))
    Path("main.c").write_text(
        r"""#include <stdio.h>
        #include "net.h"
        static _Alignas(64) char memory[NET_MEMORY_BYTES];
        int main(void) {
          float x[] = {1, 2, 3, 99, 99, 99, 4, 5, 6, 99, 99, 99}, sums[2], y[NET_OUTPUT1_COUNT];
          int32_t size, status = net_init(memory) || net_invoke(memory, x, 3, sums, y, &size);
          printf("%s %d %d %g %g %g ", NET_LENGTH0_NAME, status, size, sums[1], y[0], y[NET_OUTPUT1_COUNT / 2 + 1]);
          printf("%d ", net_invoke(memory, x, NET_LENGTH0_MAX, sums, y, NULL));
          printf("%d %d", net_invoke(memory, x, 7, sums, y, NULL), net_invoke(memory, x, -1, sums, y, NULL));
        }"""
    )
    assert succeeds(link("main.c")) == f"rows 0 2 15 2 4 0 {codes.BAD_LENGTH} {codes.BAD_LENGTH}"


def test_a_callback_runs_a_custom_op_between_our_kernels_and_can_fail_the_call():
    module = tosakit.Module()
    total = module.variable("total", np.float32([10, 20]))
    with module.function("main", [TensorSpec("x", (2,), np.dtype("float32"))]) as function:
        [y] = tosa.custom("Swap!", [function.arguments[0] + total.read()], [((2,), np.float32)])
        total.write(y)
        function.returns([y * 2])
    assert emit(module, "net", "--callback", "Swap!", "--no-self-test")["callbacks"] == ["net_run_swap_0"]
    Path("main.c").write_text(
        r"""#include <stdio.h>
        #include "net.h"
        static _Alignas(64) char own[NET_MEMORY_BYTES];
        int net_run_swap_0(void *memory, const float *x, float *y) {
          y[0] = x[1], y[1] = x[0];
          return memory != own || x[0] < 0;
        }
        int main(void) {
          float x[] = {1, 2}, bad[] = {-99, 0}, y[2];
          net_init(own), net_invoke(own, x, y), net_invoke(own, x, y);
          printf("%g %g, ", y[0], y[1]);
          puts(net_message(net_invoke(own, bad, y)));
        }"""
    )
    assert succeeds(link("main.c")) == "26 46, the function that runs Swap!0 on Swap! failed\n"


@pytest.mark.skipif(host.architecture() != "x86_64", reason="it was compiled for x86-64")
def test_a_saved_library_of_format_2_can_still_be_checked():
    require_tool("cc")
    library = ROOT / "tests/saved/library-format-2/libaccumulator.a"
    assert tosakit.verify(models.accumulator(), executable=library).verdict == "match"


def test_two_models_with_state_signatures_and_checks_link_into_one_cxx_program():
    emit(models.accumulator(), "sum")
    emit(build(lambda x: checks.require(x > 0, x, 'must be "positive"??/'), np.int32([1])), "sign", "--no-self-test")
    Path("main.cc").write_text(
        r"""#include <cstdio>
        #include "sum.h"
        #include "sign.h"
        alignas(64) static char a[SUM_MEMORY_BYTES], b[SUM_MEMORY_BYTES], c[SIGN_MEMORY_BYTES];
        int main() {
          float x[] = {1, 2, 3}, two[] = {2}, y[3];
          int32_t minus[] = {-1}, out[1];
          std::printf("%d %d %d\n", sum_invoke(a, x, y), sum_init(a + 4), sum_init(nullptr));
          sum_init(a), sum_init(b), sign_init(c);
          sum_invoke(a, x, y), sum_invoke(a, x, y), std::printf("%g ", y[0]);
          sum_invoke_scaled(b, two, y), std::printf("%g ", y[0]);
          sum_init(a), sum_invoke(a, x, y), std::printf("%g\n", y[0]);
          std::printf("%s\n%d\n", sign_message(sign_invoke(c, minus, out)), sum_invoke(c, x, y));
        }"""
    )
    output = succeeds(link("main.cc", "-std=c++11", names=["sum", "sign"], compiler="c++"))
    assert output.splitlines() == ["3 2 2", "12 20 11", 'must be "positive"??/', "3"]


def test_the_header_gives_true_types_and_quantization_and_names_stay_text():
    name, graph = '*/ "\\\n#error ??/ é %s {{ 1 }} \\x41', Graph()
    graph.returns(graph.op("ABS", [graph.tensor(Input(models.uniform(2, 3)), name)], layer=name + "!"))
    emit(graph.to_bytes(), "odd")
    emit(models.quantized_dense(), "q")
    Path("main.c").write_text(
        r"""#include <stdio.h>
        #include "odd.h"
        #include "q.h"
        int main(void) {
          int shape[Q_INPUT0_RANK] = Q_INPUT0_SHAPE;
          printf("%d %d %g %d %s", shape[1], (Q_OUTPUT0_TYPE)200, Q_INPUT0_SCALE, Q_INPUT0_ZERO_POINT, ODD_INPUT0_NAME);
        }"""
    )
    assert succeeds(link("main.c", "-std=c99", names=[])) == f"8 -56 0.5 -3 {name}"
    assert "odd matches" in succeeds(link("out/odd_selftest.c", "-std=c99", names=["odd"]))


def test_the_self_test_and_verify_find_a_library_with_a_wrong_weight():
    emit(DIGITS)
    assert tosakit.verify(DIGITS, executable="out").verdict == "match"
    archive = bytearray(Path("out/libnet.a").read_bytes())
    middle = (archive.index(b"weights.o/") + len(archive)) // 2
    archive[middle : middle + 2000] = bytes(2000)
    Path("out/libnet.a").write_bytes(archive)
    done = run(link("out/net_selftest.c"))
    assert done.returncode == 1 and "net differs from LiteRT" in done.stdout
    assert tosakit.verify(DIGITS, executable="out/libnet.a").verdict == "differs"


def test_verify_carries_the_state_of_a_library_under_qemu():
    require_tool("aarch64-linux-gnu-gcc")
    emit(models.accumulator(), "net", "--target", "aarch64")
    result = tosakit.verify("net.tflite", executable="out")
    assert (result.verdict, result.calls) == ("match", 3)


def test_what_cannot_be_emitted_is_refused_and_loses_no_file(monkeypatch):
    def refused(*flags, model=DIGITS):
        return refusal("compile", model, "--emit", "c", "-o", "out", *flags)

    assert "cannot start names in C" in refused("--name", "a-b")
    assert "own CPU kernels" in refused("--backend", "iree")
    build(abs, np.float32([1])).save("abs.mlir")
    with monkeypatch.context() as patch:
        patch.delitem(RULES, "tosa.abs")
        assert "no kernel for tosa.abs" in refused(model="abs.mlir")
    assert not Path("out").exists()
    Path("out").mkdir()
    for name in ("model.h", "CMakeLists.txt"):
        Path("out", name).write_text("mine")
    assert "tosakit did not write it" in refused()
    emit(DIGITS)
    assert [Path("out", name).read_text() for name in ("model.h", "CMakeLists.txt")] == ["mine", "mine"]
