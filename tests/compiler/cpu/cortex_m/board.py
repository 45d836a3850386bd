"""Running a module on an emulated Cortex-M."""

import tempfile

import tosakit
from tests.environment import require_tool
from tosakit.analysis.linked import LinkedLibrary


def on_board(module, core, **options):
    """The library, as a function that returns a list."""
    require_tool("arm-none-eabi-gcc"), require_tool("qemu-system-arm")
    with tempfile.TemporaryDirectory() as folder:
        written = tosakit.export(module, folder, emit="c", target=f"cortex-{core}", self_test=False, **options)
        return LinkedLibrary(written.files[0], None)


def check_on_board(network, core, **options):
    library = on_board(network.module(), core, passes="none", **options)
    network.check(library(*network.feeds))
    return library
