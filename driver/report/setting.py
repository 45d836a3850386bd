"""What a page's figures hold for."""

from __future__ import annotations

from tosakit.runtime.base import host
from tosakit.runtime.base.terminal import size
from tosakit.runtime.executable import Executable, manifest_of, size_of


def of_executable(executable: Executable) -> list[str]:
    target, count = manifest_of(executable).target, size_of(executable)
    return [host.processor_name(), f"target {target}", f"a module of {size(count)}"]
