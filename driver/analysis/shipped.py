"""The file that is shipped, opened so that `verify` can call it: here, or for another CPU under qemu."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.analysis.linked import LinkedLibrary, archive_at, build_library
from tosakit.analysis.node import InNode, wasm_at
from tosakit.analysis.toolchains import TOOLCHAINS
from tosakit.building.compile import Recipe
from tosakit.compiler.cpu import TARGETS
from tosakit.inputs.models.sources import Source
from tosakit.measuring.profiler import input_flag
from tosakit.runtime import sizes
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import RunError, UnsupportedError, UsageError
from tosakit.runtime.base.versions import version_of
from tosakit.runtime.executable import Executable, check_runnable, manifest_of, open_executable

_RUNNER_VARIABLE = "TOSAKIT_AARCH64_RUN_MODULE"


class Shipped:
    """One signature of something compiled, behind the calls that a reference has too."""

    def __init__(self, executable: Any, signature: str | None) -> None:
        entries = getattr(executable, "signatures", {})
        if signature is not None and entries and signature not in entries:
            raise UsageError(f"the executable has no signature {signature!r}; it has {list(entries)}")
        self._executable = executable
        self._entry = entries.get(signature, executable)
        self.sizes = sizes.sizes_of(self._entry)
        is_ours = isinstance(executable, Executable)
        self.stateful: bool = manifest_of(executable).stateful if is_ours else getattr(executable, "stateful", True)
        self.keeps_state = True

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        results = self._entry(*arrays)
        return list(results) if isinstance(results, tuple | list) else [results]

    def reset(self) -> None:
        if hasattr(self._executable, "reset"):
            self._executable.reset()


def built(source: Source, recipe: Recipe) -> Shipped:
    """For a target without IREE's runtime, that is its C library."""
    if recipe.options.target in TARGETS and recipe.options.cpu_target.outputs == ("c",):
        return Shipped(build_library(source, recipe), None)
    return opened(recipe.build(source), None, recipe.options.threads)


def opened(executable: Any, signature: str | None, threads: int | None) -> Shipped:
    """`executable` is a path, an `Executable`, or any callable that has `inputs` and `outputs`."""
    if wasm := wasm_at(executable):
        return Shipped(InNode(wasm, signature), None)
    if isinstance(executable, str | os.PathLike):
        if archive := archive_at(executable):
            return Shipped(LinkedLibrary(archive, signature), None)
        executable = open_executable(executable, threads)
    if isinstance(executable, Executable):
        manifest = manifest_of(executable)
        if manifest.device == "cpu" and manifest.architecture == "aarch64" != host.architecture():
            return _Emulated(executable, signature)
        check_runnable(executable)
    elif not callable(executable) or not hasattr(executable, "inputs") or not hasattr(executable, "outputs"):
        raise UsageError(f"executable is a path or what `compile` returns, not {type(executable).__name__}")
    return Shipped(executable, signature)


class _Emulated(Shipped):
    """Each call is a run of IREE's own `iree-run-module` for AArch64, so no state outlasts it."""

    def __init__(self, executable: Executable, signature: str | None) -> None:
        super().__init__(executable, signature)
        self.keeps_state = False
        emulator = TOOLCHAINS["aarch64"].emulator(manifest_of(executable).features)
        if not os.path.isfile(runner := os.environ.get(_RUNNER_VARIABLE, "")):
            raise UnsupportedError(
                "a .vmfb for AArch64 needs IREE's runtime for that CPU. Get it with:\n"
                "  pip install --no-deps --only-binary=:all: --platform manylinux_2_28_aarch64 --target aarch64 "
                f"iree-base-runtime=={version_of('iree-base-runtime')}\n"
                f"  export {_RUNNER_VARIABLE}=$PWD/aarch64/iree/_runtime_libs/iree-run-module"
            )
        self._command = [*emulator, os.path.abspath(runner), "--module=module.vmfb"]
        self._command += ["--device=local-task", f"--task_topology_group_count={executable.threads}"]

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        fit = sizes.pick(self.sizes, tuple(array.shape for array in arrays))
        with tempfile.TemporaryDirectory(prefix="tosakit-") as folder:
            return fit.cut(self._run(fit.signature.plain, fit.padded(arrays), Path(folder)))

    def _run(self, signature: Signature, arrays: Sequence[NDArray[Any]], folder: Path) -> list[NDArray[Any]]:
        self._executable.save(folder / "module.vmfb")
        command = [*self._command, f"--function={signature.function}"]
        command += [input_flag(array, folder / f"x{position}.bin") for position, array in enumerate(arrays)]
        command += [f"--output=@y{position}.bin" for position in range(len(signature.outputs))]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0][:300] or f"status {done.returncode}"
            remedy = "; install libc6-arm64-cross and libstdc++6-arm64-cross, or set QEMU_LD_PREFIX" * (".so" in cause)
            raise RunError(f"the module failed under qemu: {cause}{remedy}")
        outputs = enumerate(signature.outputs)
        return [np.fromfile(folder / f"y{position}.bin", y.dtype).reshape(y.shape) for position, y in outputs]
