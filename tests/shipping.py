"""Running a module as it is shipped to another machine: in Node, or as a C library under qemu."""

import tempfile

import tosakit
from tests.environment import require_tool
from tosakit.analysis import shipped
from tosakit.analysis.toolchains import TOOLCHAINS
from tosakit.compiler.cpu import target_for


def run_on(target, module, *arrays, **options):
    """The outputs, always as a list."""
    toolchain = TOOLCHAINS.get(target_for(target).architecture)
    for name in (f"{toolchain.triplet}-gcc", toolchain.qemu) if toolchain else ["node"]:
        require_tool(name)
    with tempfile.TemporaryDirectory() as folder:
        emit = "c" if toolchain else "js"
        tosakit.export(module, folder, emit=emit, target=target, passes="none", self_test=False, **options)
        return shipped.opened(folder, None, None)(*arrays)
