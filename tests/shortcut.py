"""Our kernels without the IREE module around them, which takes most of a second to compile.

Python calls those kernels directly in any case, and IREE only loads them. Here the same objects go through the same
linker into a shared library. A module that leaves anything to IREE is compiled as always, and so is every module of a
test that is marked `through_iree`, as one must be that hands a .vmfb to another process.
"""

import ctypes
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from iree.compiler.tools.binaries import find_tool

from tosakit.building import cache
from tosakit.compiler.backend.iree import emitter, entries, invocation
from tosakit.compiler.cpu.llvm import native, worker
from tosakit.runtime import direct, executable
from tosakit.runtime.abi import launch
from tosakit.runtime.base import host
from tosakit.runtime.memory import aligned_bytes
from tosakit.runtime.session import Session

MARK = b"only for tests/shortcut.py; mark the test"
HEADER = struct.Struct("<48sqq")  # the mark, the position of the setup, and the size of the weights that follow
EXPORTS = "".join(
    f"declare void @{name}(ptr)\ndefine void @call_{name}(ptr %record) {{ call void @{name}(ptr %record) ret void }}\n"
    for name in (entries.SET_UP, entries.BIND)
)


def take(patch):
    """Until `patch` is undone."""
    emit, run, toolchain, setups = emitter.emit, invocation.Job.run, cache._toolchain, {}

    def noting_the_setup(module, lowered, reset):
        setups[id(lowered.weights)] = lowered.setup
        emit(module, lowered, reset)

    def linked_if_possible(job):
        return (job._weights and _link(job, setups.pop(id(job._weights[0])))) or run(job)

    patch.setattr(emitter, "emit", noting_the_setup)
    patch.setattr(invocation.Job, "run", linked_if_possible)
    patch.setattr(native.Assembler, "_ask", lambda _, request: worker.object_of(*request))
    patch.setattr(cache, "_toolchain", lambda: toolchain() + "shortcut")


def session(vmfb, *arguments):
    """A fixture may outlive the test that compiled it, so this stays in place."""
    return (_Linked if vmfb[: len(MARK)].tobytes() == MARK else Session)(vmfb, *arguments)


def _link(job, setup):
    manifest, (weights, _), folder = job._manifest, job._weights, job._folder
    is_whole = {each.function for each in manifest.signatures} <= manifest.kernels.starts.keys()
    if not is_whole or manifest.architecture != host.architecture() or weights.size > 1 << 24:
        return None
    exports = worker.object_of(EXPORTS, job._assembler._target.triple, "", "", "", "pic")
    for number, code in enumerate([*job._assembler.objects(), exports]):
        (folder / f"{number}.o").write_bytes(code)
    command = [find_tool("iree-lld"), "-flavor", "gnu", "-shared", "--no-undefined", *folder.glob("*.o"), "-o", "-"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:  # it calls IREE's libm
        return None
    with open(folder / "output.vmfb", "w+b") as file:
        file.write(HEADER.pack(MARK, setup, weights.size))
        weights.write(file)
        file.write(done.stdout)
        file.seek(0)
        manifest.append_to(file)
    return folder / "output.vmfb"


class _Linked(Session):
    def __init__(self, vmfb, manifest, device, pool):
        _, setup, size = HEADER.unpack_from(vmfb)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernels.so")).write_bytes(vmfb[HEADER.size + size :])
            library = ctypes.CDLL(str(path))
        memory, addresses = aligned_bytes(manifest.kernels.memory_bytes), np.zeros(6, np.int64)
        memory[:] = 0xFF  # IREE's is not zeroed either
        record = (ctypes.c_int64 * (launch.FIRST_TENSOR + 1))()
        record[launch.WEIGHTS], record[launch.MEMORY] = vmfb.ctypes.data + HEADER.size, memory.ctypes.data
        record[launch.POSITION], record[launch.FIRST_TENSOR] = setup, addresses.ctypes.data
        for name in (entries.SET_UP, entries.BIND):
            library[f"call_{name}"](record)
        run, serve, *places = addresses[:4].tolist()
        self._manifest, self._bind = manifest, lambda _: addresses
        self._direct = direct.Kernels(run, *places, manifest.kernels, (vmfb, memory))
        if pool:
            self._header()[launch.SHARED_MAILBOX] = pool.address
            self._direct.share_with(pool, serve)


executable.Session = session
