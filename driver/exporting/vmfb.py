"""The whole way from a model to a .vmfb file."""

from __future__ import annotations

from pathlib import Path

from tosakit.building.compile import Recipe
from tosakit.exporting.exported import Exported
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base.files import make_folder
from tosakit.runtime.executable import manifest_of

_MOST_OPS_NAMED = 10


def write_vmfb(source: Source, recipe: Recipe, path: Path) -> Exported:
    executable = recipe.build(source)
    make_folder(path.parent)
    executable.save(path)
    manifest = manifest_of(executable)
    left = manifest.kernels.left_to_iree if manifest.kernels else []
    notes = [f"Left to IREE's kernels: {op}" for op in left[:_MOST_OPS_NAMED]]
    notes += [f"and {len(left) - _MOST_OPS_NAMED} more, which --json lists"] * (len(left) > _MOST_OPS_NAMED)
    functions = {signature.function: signature for signature in manifest.signatures}
    return Exported([path], functions, {"left_to_iree": left}, notes)
