"""All that `tosakit compile --emit` does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.iree.targets import gpu_for
from tosakit.compiler.cpu import target_for
from tosakit.exporting.exported import Exported
from tosakit.exporting.javascript import write_javascript
from tosakit.exporting.library import write_library
from tosakit.exporting.vmfb import write_vmfb
from tosakit.inputs.models.sources import Source
from tosakit.pipeline.spec import Passes
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.files import check_path

_FORMS = ("vmfb", "c", "js")


def export(
    source: Any,
    folder: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    emit: str = "vmfb",
    name: str = "model",
    target: str = "host",
    passes: Passes = "default",
    backend: str = "tuned",
    threads: int | None = None,
    small: bool = False,
    self_test: bool = True,
    tune: float = 0.0,
    winograd: bool = True,
    float_abi: str | None = None,
    ram: int | None = None,
    flash: int | None = None,
    callbacks: Sequence[str] = (),
    **loading: Any,
) -> Exported:
    """Compile a module, or any source that `load` takes, into `folder`.

    `emit` chooses `NAME.vmfb`, a C library ("c"), or WebAssembly with its ES module ("js").
    `small` prefers less memory to speed, and `self_test=False` writes no test program beside a library.
    `float_abi` and the budgets `ram` and `flash`, in bytes, are for a Cortex-M. `callbacks` names the devices and
    custom ops for which a C library calls functions of yours. The other keywords are those of `compile` and `load`.
    """
    check_path(folder)
    recipe = Recipe.of(passes, BuildOptions(target, backend, threads, tune, winograd, small, float_abi, ram, flash))
    model, path = Source.of(source, example_inputs, **loading), Path(folder)
    if emit == "vmfb" and path.suffix != ".vmfb":
        path /= f"{name}.vmfb"
    return write(model, recipe, path, emit, name, self_test=self_test, callbacks=callbacks)


def write(
    source: Source, recipe: Recipe, path: Path, emit: str, name: str, *, self_test: bool, callbacks: Sequence[str] = ()
) -> Exported:
    """`path` is the file of a .vmfb, or else a folder."""
    if emit not in _FORMS:
        raise UsageError(f"tosakit cannot emit {emit!r}; choose from {', '.join(_FORMS)}")
    target = recipe.options.target
    if emit != "js" and not gpu_for(target) and emit not in (offered := target_for(target).outputs):
        raise UsageError(f"the target {target} has no {emit}; use --emit {' or '.join(offered)}")
    if callbacks and emit != "c":
        raise UsageError("only a C library can be written with callbacks; use --emit c")
    if emit == "vmfb":
        return write_vmfb(source, recipe, path)
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, and a library is written into a folder")
    if emit == "js":
        return write_javascript(source, recipe, name, path)
    return write_library(source, recipe, name, path, self_test, callbacks)
