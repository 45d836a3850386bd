"""The cores and the CPU features that a process may use, from made-up /proc and /sys folders."""

import os
import subprocess

import pytest

from tosakit.compiler.cpu.targets import x86
from tosakit.runtime.base import host


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a machine with 64 cores. In their text, `{root}` is its root folder."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.format(root=tmp_path) + "\n")

    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in ("features", "_first_processor"):
        monkeypatch.setattr(host, name, getattr(host, name).__wrapped__)
    return write


def version_2(group, **quotas):
    files = {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": "9 1 0:2 / {root}/cg rw - cgroup2 cgroup2 rw"}
    folders = {"top": "cg", "pod": "cg/pod", "job": "cg/pod/job", "other": "cg/other"}
    return files | {f"{folders[name]}/cpu.max": f"{quota} 100000" for name, quota in quotas.items()}


def version_1(mounted, folder, quota):
    return {
        "proc/self/cgroup": "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/abc\n0::/",
        "proc/self/mountinfo": f"9 1 0:2 {mounted} {{root}}/cg ro shared:7 - cgroup cgroup rw,cpu,cpuacct",
        f"{folder}/cpu.cfs_quota_us": str(quota),
        f"{folder}/cpu.cfs_period_us": "100000",
    }


QUOTAS = {
    "no control groups": ({}, 64),
    "unlimited": (version_2("/pod/job", top="max", pod="max", job="max"), 64),
    "at the root": (version_2("/", top=200000), 2),
    "nested": (version_2("/pod/job", top="max", job=250000), 3),
    "a tighter parent": (version_2("/pod/job", pod=200000, job=800000), 2),
    "a neighbour's": (version_2("/pod/job", other=100000), 64),
    "less than a core": (version_2("/pod", pod=5000), 1),
    "version 1 in a container": (version_1("/docker/abc", "cg", 200000), 2),
    "version 1 on the host": (version_1("/", "cg/docker/abc", 400000), 4),
    "version 1 unlimited": (version_1("/", "cg/docker/abc", -1), 64),
}


@pytest.mark.parametrize("name", QUOTAS)
def test_threads_follow_the_tightest_quota(system, name):
    files, cores = QUOTAS[name]
    system(files)
    assert host.thread_count(None) == cores


def report(monkeypatch, text):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, text))


def test_a_feature_that_linux_has_switched_off_is_absent(system, monkeypatch):
    report(monkeypatch, "avx2 1\nfma 0\navx512f 1\navx512vnni 1")
    system({"proc/cpuinfo": "flags\t: avx2 fma bmi2"})
    assert {name for name, present in host.features().items() if present} == {"avx2", "bmi2"}
    assert host.features()["avx512f"] is False


@pytest.mark.parametrize("is_granted", [False, True])
def test_amx_is_chosen_only_if_linux_grants_it(system, monkeypatch, is_granted):
    report(monkeypatch, "")
    system({"proc/cpuinfo": "flags : avx2 avx512bw avx512_vnni amx_tile amx_int8"})
    monkeypatch.setattr(host, "_is_granted", lambda _: is_granted)
    features = frozenset(name for name, present in host.features().items() if present)
    record = x86.record("host", "host", features)
    assert (record.matrix_unit is not None) == ("amx-tile" in record.features) == is_granted


@pytest.mark.parametrize("failure", [PermissionError(), subprocess.CalledProcessError(-11, "iree-cpuinfo")])
@pytest.mark.parametrize(("files", "present"), [({}, set()), ({"proc/cpuinfo": "flags : pni avx2"}, {"sse3", "avx2"})])
def test_a_failed_report_vouches_for_nothing(system, monkeypatch, failure, files, present):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(subprocess, "run", fail)
    system(files)
    assert {name for name, is_present in host.features().items() if is_present} == present
    assert host.features()["avx512bw"] is False
