"""C libraries for other systems, through LLVM's linker for each, against the functions that the system has."""

import subprocess

import pytest
from iree.compiler.tools.binaries import find_tool

import tosakit
from tests import models
from tests.commands import refusal
from tests.environment import DIGITS, require_tool
from tosakit.compiler.cpu.targets import systems
from tosakit.runtime.base import host

PTHREADS = [
    f"pthread_{name}"
    for name in ("atfork", "create", "join", "mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast")
]
KERNEL32 = ["CreateThread", "WaitForSingleObject", "CloseHandle", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"]
KERNEL32 += ["SleepConditionVariableSRW", "WakeAllConditionVariable", "__chkstk"]
QUICK = ("macos-aarch64+dotprod", "windows-x86-64-v3")
PUBLIC = ("net_init", "net_invoke", "net_shutdown")


def lld(folder, flavor, *arguments):
    done = subprocess.run([find_tool("iree-lld"), "-flavor", flavor, *arguments], cwd=folder, capture_output=True)
    assert done.returncode == 0 and not done.stderr, done.stderr.decode()


def link_for_android(folder, target):
    """A library for an app: with no relocation in its code, and pages of 16 kB."""
    known = [
        *PTHREADS,
        "getauxval",
        *(f"__aeabi_{name}" for name in ("unwind_cpp_pr0", "uidiv", "uidivmod", "uldivmod")),
    ]
    flags = ["-shared", "-z", "defs", "-z", "text", "-z", "max-page-size=16384", *(f"-u{name}" for name in PUBLIC)]
    lld(folder, "gnu", *flags, *(f"--defsym={name}=net_init" for name in known), "libnet.a", "-o", "linked")


def link_for_apple(folder, target):
    architecture = target.architecture.replace("aarch64", "arm64")
    platform = target.name.partition("-aarch64")[0].partition("-x86")[0]
    symbols = ", ".join(["dyld_stub_binder", *(f"_{name}" for name in (*PTHREADS, "sysctlbyname"))])
    targets = f"targets: [{architecture}-{platform}]"
    stub = f"tbd-version: 4\n{targets}\ninstall-name: /usr/lib/libSystem.B.dylib\n"
    (folder / "libSystem.tbd").write_text(
        f"--- !tapi-tbd\n{stub}exports:\n  - {targets}\n    symbols: [{symbols}]\n...\n"
    )
    flags = ["-dylib", "-arch", architecture, "-platform_version", platform, "15.0", "15.0"]
    wanted = [each for name in PUBLIC for each in ("-u", f"_{name}")]
    lld(folder, "darwin", *flags, *wanted, "libnet.a", "libSystem.tbd", "-o", "linked")


def link_for_windows(folder, target):
    machine = f"/machine:{'x64' if target.architecture == 'x86_64' else 'arm64'}"
    (folder / "kernel32.def").write_text("\n".join(["LIBRARY kernel32.dll", "EXPORTS", *KERNEL32]))
    lld(folder, "link", machine, "/def:kernel32.def", "/out:kernel32.lib")
    flags = ["/dll", "/noentry", "/alternatename:_fltused=net_init", *(f"/export:{name}" for name in PUBLIC)]
    lld(folder, "link", machine, *flags, "libnet.a", "kernel32.lib", "/out:linked")


LINKERS = {
    "android": (link_for_android, b"\x7fELF"),
    "apple": (link_for_apple, b"\xcf\xfa\xed\xfe"),
    "windows": (link_for_windows, b"MZ"),
}


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(each, id=each.name, marks=[] if each.name in QUICK else pytest.mark.slow)
        for each in systems.RECORDS
    ],
)
def test_a_threaded_library_links(target, tmp_path):
    if target.architecture == "x86_64" != host.architecture():
        pytest.skip("a library for x86-64 is made on x86-64")
    (model := tmp_path / "model.tflite").write_bytes(models.convolutions())
    options = {"name": "net", "target": target.name, "threads": 2, "winograd": False, "self_test": False}
    assert tosakit.export(model, tmp_path, emit="c", **options).facts["threads"] == 2
    link, magic = LINKERS[systems.system_of(target)]
    link(tmp_path, target)
    linked = (tmp_path / "linked").read_bytes()
    assert linked.startswith(magic) and len(linked) > 32 * 32 * 9 * 4
    assert "run its self-test" in refusal("verify", model, "--executable", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "triplet", "qemu", "core"),
    [
        ("armv7", "arm-linux-gnueabihf", "qemu-arm", "cortex-a15,neon=off"),
        ("riscv64+v", "riscv64-linux-gnu", "qemu-riscv64", "sifive-u54"),
    ],
)
def test_a_cpu_without_vectors_gets_an_error(target, triplet, qemu, core, tmp_path):
    tosakit.export(DIGITS, tmp_path, emit="c", name="net", target=target, threads=1)
    command = [require_tool(f"{triplet}-gcc"), "net_selftest.c", "libnet.a", "-lm", "-o", "program"]
    subprocess.run(command, cwd=tmp_path, check=True)
    command = [require_tool(qemu), "-L", f"/usr/{triplet}", "-cpu", core, tmp_path / "program"]
    assert "this CPU lacks one of" in subprocess.run(command, capture_output=True, text=True).stdout
