"""A Cortex-M's library in firmware: what it needs, what it promises, and the builds that it drops into."""

import os
import re
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import models
from tests.commands import as_json, refusal
from tests.commands import tosakit as command
from tests.compiler.backend.c.programs import STRICT, emit, run, succeeds
from tests.environment import DIGITS, SAMPLES, require_tool
from tosakit.compiler.backend.c.boards import BOARDS

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_board(core, *sources, float_abi="hard"):
    flags = [f"-mcpu={core}", "-mthumb", f"-mfloat-abi={float_abi}", *STRICT, "-Wl,--fatal-warnings", "-Iout"]
    startup = ["-nostartfiles", "--specs=rdimon.specs", "-T", "out/emulator/board.ld", "out/emulator/startup.c"]
    succeeds("arm-none-eabi-gcc", *flags, *startup, *sources, "-lm", "-o", "program")
    return run("qemu-system-arm", *BOARDS[core].qemu_flags, "program")


@pytest.mark.parametrize(("core", "float_abi"), [("cortex-m55", "hard"), ("cortex-m0plus", "soft")])
def test_a_library_is_freestanding_and_keeps_to_its_memory_and_its_stack(core, float_abi):
    written = emit(DIGITS, "net", "--target", core, "--no-self-test")
    succeeds("arm-none-eabi-ld", "-r", "--whole-archive", "out/libnet.a", "-o", "all.o")
    assert all(name.startswith("__aeabi_") for name in succeeds("arm-none-eabi-nm", "-uj", "all.o").split())
    text, data, bss = map(int, succeeds("arm-none-eabi-size", "all.o").splitlines()[1].split()[:3])
    assert data == bss == 0 and 0 < text - written["flash_bytes"] < 1500  # the description is never linked
    Path("main.c").write_text(
        r"""#include <stdio.h>
        #include <string.h>
        #include "net.h"
        static _Alignas(NET_MEMORY_ALIGNMENT) unsigned char room[64 + NET_MEMORY_BYTES + 64];
        static float x[NET_INPUT0_COUNT], y[NET_OUTPUT0_COUNT];
        int main(void) {
          volatile unsigned char *top, *deepest;
          memset(room, 0xA5, sizeof room);
          for (int i = 0; i < NET_INPUT0_COUNT; i++) x[i] = 0.1f * (i % 7);
          __asm__ volatile("cpsid i; mov %0, sp" : "=r"(top));
          for (deepest = top; deepest > top - 4096;) *--deepest = 0xA5;
          int status = net_init(room + 64) || net_invoke(room + 64, x, y);
          while (*deepest == 0xA5) deepest++;
          for (int i = 0; i < 64; i++) status |= room[i] != 0xA5 || room[sizeof room - 1 - i] != 0xA5;
          printf("%d %d %d", status, (int)(top - deepest), NET_STACK_BYTES);
          return 0;
        }"""
    )
    status, used, bound = map(int, on_board(core, "main.c", "out/libnet.a", float_abi=float_abi).stdout.split())
    assert status == 0 and used <= bound == written["stack_bytes"] < used + 200


def test_budgets_are_held_against_what_cost_shows(tmp_path):
    Path("m.tflite").write_bytes(models.convolutions())
    cost, compiling = as_json("cost", "m.tflite", "--target", "cortex-m4"), ("compile", "m.tflite", "--emit", "c")
    compiling += ("--target", "cortex-m4", "--no-self-test", "-o", "out")
    peak = max(cost["rows"], key=lambda row: row["ram"])
    assert 0 < cost["flash_bytes"] - sum(row["flash"] for row in cost["rows"]) < 4000
    message = refusal(*compiling, "--ram", cost["ram_bytes"] - 1)
    assert f"needs {cost['ram_bytes']:,} bytes of RAM" in message and repr(peak["layer"]) in message
    assert "bytes of flash, and has 1,536" in refusal(*compiling, "--flash", "1.5K") and not Path("out").exists()
    assert "Flash: " in command(*compiling, "--ram", cost["ram_bytes"], "--flash", "1MiB").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--emit", "c", "--ram", "64K"], "for a microcontroller"),
        (["--emit", "c", "--target", "cortex-m0plus", "--float-abi", "hard"], "has no FPU"),
        (["--emit", "c", "--target", "cortex-m4", "--ram", "0"], "positive number of bytes"),
        (["--emit", "c", "--target", "cortex-m4", "--flash", "lots"], "such as 20000"),
        (["--emit", "c", "--callback", "npu"], "partition it first"),
        (["--target", "cortex-m4"], "use --emit c"),
    ],
)
def test_what_makes_no_sense_is_refused(flags, cause):
    assert cause in refusal("compile", DIGITS, *flags)


def test_verify_and_bench_run_a_stateful_model_in_qemu():
    require_tool("qemu-system-arm")
    emit(models.accumulator(), "net", "--target", "cortex-m33", "--no-self-test")
    result = tosakit.verify("net.tflite", executable="out")
    assert (result.verdict, result.calls) == ("match", 3)
    products = tosakit.cost(DIGITS).multiply_adds
    assert products < as_json("bench", DIGITS, "--target", "cortex-m4")["instructions"] < 10 * products


@pytest.mark.slow
def test_cmake_builds_the_self_test_for_the_emulated_board_and_runs_it():
    emit(DIGITS, "net", "--target", "cortex-m7")
    succeeds("cmake", "-S", "out", "-B", "built", f"-DCMAKE_TOOLCHAIN_FILE={Path.cwd()}/out/emulator/toolchain.cmake")
    succeeds("cmake", "--build", "built")
    assert "net matches LiteRT" in succeeds("ctest", "--test-dir", "built", "-V")


def test_the_zephyr_module_imports_each_library_and_checks_the_board():
    """Against the two functions of Zephyr's that it calls."""

    def configured(*settings):
        return run("cmake", *(f"-DCONFIG_{name}=y" for name in settings), "-P", "zephyr.cmake")

    emit(models.accumulator(), "net", "--target", "cortex-m4", "--no-self-test")
    Path("zephyr.cmake").write_text(
        'function(zephyr_library_import name path)\n  file(SIZE "${path}" size)\n  message(${name})\nendfunction()\n'
        'function(zephyr_include_directories path)\n  file(SIZE "${path}/net.h" size)\nendfunction()\n'
        "include(out/zephyr/CMakeLists.txt)\n"
    )
    assert configured("CPU_CORTEX_M4", "FPU", "FP_HARDABI").stderr == "tosakit_net\n"
    assert "is for the Cortex-M4" in configured("CPU_CORTEX_M33", "FPU", "FP_HARDABI").stderr
    assert "needs CONFIG_FPU=y" in configured("CPU_CORTEX_M4").stderr


@pytest.mark.slow
def test_the_keyword_sample_hears_words_on_the_emulated_board():
    if not (model := Path(os.environ.get("TOSAKIT_CORPUS", ""), "models/mlperf_kws_int8.tflite")).is_file():
        pytest.skip("TOSAKIT_CORPUS has no keyword model")
    sound, pause = b"", np.random.default_rng(0).integers(-20, 20, 16000, np.int16).tobytes()
    for word in ("yes", "left"):
        succeeds("flite", "-voice", "slt", "-t", word, "-o", "word.wav")
        with wave.open("word.wav") as file:
            sound += pause + file.readframes(file.getnframes())
    succeeds(sys.executable, SAMPLES / "keywords/make_frontend.py", "cortex-m55", "out")
    emit(model, "words", "--target", "cortex-m55", "--no-self-test")
    settings = f"-DCMAKE_TOOLCHAIN_FILE={Path.cwd()}/out/emulator/toolchain.cmake", f"-DMODELS={Path.cwd()}/out"
    succeeds("cmake", "-S", SAMPLES / "keywords", "-B", "built", *settings)
    succeeds("cmake", "--build", "built")
    qemu = [require_tool("qemu-system-arm"), *BOARDS["cortex-m55"].qemu_flags, "built/spot"]
    heard = subprocess.run(qemu, input=sound + pause, capture_output=True, check=True).stdout.decode()
    assert re.findall(r"(\w+) at", heard) == ["yes", "left"]


@pytest.mark.slow
def test_the_ethos_u_sample_hands_vela_s_stream_to_the_driver():
    """The stand-in for Arm's driver runs the part's own library, on the places that Vela chose for its tensors."""
    quantized = tosakit.quantize(DIGITS, "int8", np.load(SAMPLES / "digits_held_out.npz")["images"][:20, None])
    vela, split = require_tool("vela"), tosakit.partition(quantized, "ethos-u55-128")
    split.export("parts")
    [part] = [part for part in split.parts if part.target != "host"]
    succeeds(
        vela, "parts/npu0.tosa", "--accelerator-config", part.target, "--output-format", "raw", "--output-dir", "."
    )
    emit(Path("parts/partitioned.mlirbc"), "net", "--target", "cortex-m55", "--callback", part.target)
    tosakit.export(part.module, "out", emit="c", name="npu", target="cortex-m55", self_test=False)
    shutil.copytree(SAMPLES / "ethos_u", "out", dirs_exist_ok=True)
    Path("streams.c").write_text(succeeds(sys.executable, "out/embed_streams.py", "net", "."))
    stream = np.load("npu0_vela.npz")
    Path("out/ethosu_driver.h").write_text(
        f"""#include <string.h>
        #include "npu.h"
        struct ethosu_driver;
        #define ethosu_reserve_driver() NULL
        #define ethosu_release_driver(driver) (void)driver
        static int ethosu_invoke(void *driver, const char *commands, int size, uint64_t *at, size_t *sizes, int n) {{
          static _Alignas(16) char memory[NPU_MEMORY_BYTES];
          static NPU_OUTPUT0_TYPE y[NPU_OUTPUT0_COUNT];
          int8_t *scratch = (int8_t *)(uintptr_t)at[1];
          if (driver || commands[0] != 'C' || size != {stream["cmd_data"].nbytes} || !sizes[0] || n != 3) return -1;
          int status = npu_init(memory) || npu_invoke(memory, scratch + {stream["input_offset"][0]}, y);
          memcpy(scratch + {stream["output_offset"][0]}, y, sizeof y);
          return status;
        }}
        """
    )
    done = on_board("cortex-m55", "out/net_selftest.c", "streams.c", "out/stream.c", "out/libnet.a", "out/libnpu.a")
    assert "net matches" in done.stdout
