"""Splitting a model between an accelerator and its host."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tosakit.building import legalize
from tosakit.building.legalize import Drift, Rewrite
from tosakit.building.parts import HOST, Cutter, Part
from tosakit.building.stages import Stage, stages_of, variables_in
from tosakit.compiler.cost import support
from tosakit.compiler.cost.device import Device, DeviceLike
from tosakit.compiler.tosa import Op, Origin
from tosakit.compiler.tosa.core.cut import behind
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.ops.checks import is_check
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.models.sources import Source
from tosakit.passes import Pass
from tosakit.passes.accelerators import split_int16_state
from tosakit.passes.engine.approximations import Approximation
from tosakit.pipeline.optimize import Plugins, catalog_with, optimize
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.terminal import printable, table
from tosakit.runtime.chain import State

_INDEX, _WHOLE, _SCHEMA = "partition.json", "partitioned.mlirbc", "tosakit.partition"


class Partition(Module):
    """A module that is legalized for a device, with each op tagged by its part. It compiles as any other does.

    `parts` are in the order in which they run. `approximations` has the layers that are no longer bit-exact, and
    `drift` how far that moved each output. `rejected` has a reason for each source op that stays on the host.
    """

    def __init__(
        self, module: Module, device: Device, approximations: Sequence[Approximation], drift: Sequence[Drift]
    ) -> None:
        super().__init__(module.mlir)
        self.device, self.approximations, self.drift = device, list(approximations), list(drift)
        cutter = Cutter(self)
        stages, self.rejected = place(cutter, device)
        counts, pieces = Counter[bool](), []
        for stage in stages:
            name = f"{'npu' if stage.offloaded else HOST}{counts[stage.offloaded]}"
            counts[stage.offloaded] += 1
            pieces.append((name, device.name if stage.offloaded else HOST, stage.ops))
            for op in stage.ops:
                op.tag(part=name, device=device.name if stage.offloaded else None)
        self.parts, self._wiring = cutter.cut(pieces)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a `.tosa` for each of the device's parts, a `.mlirbc` for each other one, and `partition.json`."""
        modules = {_WHOLE: self, **{_file_of(part): part.module for part in self.parts}}
        try:
            stale = replaceable(folder, [*modules, _INDEX])
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".tosakit-") as draft:
                for name, module in modules.items():
                    module.save(Path(draft, name))
                index = {"schema": _SCHEMA, "version": 1, **self.to_dict()}
                Path(draft, _INDEX).write_text(json.dumps(index, indent=2) + "\n")
                for path in stale:
                    path.unlink()
                for name in (*modules, _INDEX):
                    os.replace(Path(draft, name), Path(folder, name))
        except OSError as error:
            raise FileError(f"cannot write into {os.fspath(folder)}: {error.strerror or error}") from None

    def to_dict(self) -> dict[str, Any]:
        wiring = self._wiring
        ports = {
            side: [spec.to_dict() | {"tensor": name} for spec, name in zip(specs, names, strict=True)]
            for side, specs, names in (
                ("inputs", wiring.signature.plain.inputs, wiring.inputs),
                ("outputs", wiring.signature.plain.outputs, wiring.outputs),
            )
        }
        return {
            "device": self.device.name,
            **ports,
            "state": list(map(_state_record, wiring.state)),
            "parts": list(map(_part_record, self.parts)),
            "rejected": [legalize.place_of(origin) | {"reason": reason} for origin, reason in self.rejected.items()],
            **legalize.numerics_record(self.approximations, self.drift),
        }

    def summary(self) -> str:
        """The parts, what stays on the host and why, and what became of the numbers."""
        rows = [
            (part.name, part.target, len(part.layers), *(_listed(specs) for specs in (part.inputs, part.outputs)))
            for part in self.parts
        ]
        blocks = [table(["part", "runs on", "layers", "takes", "gives"], rows, "<<><<")]
        if self.rejected:
            reasons = (printable(f"  {origin}: {reason}") for origin, reason in self.rejected.items())
            blocks.append("\n".join(["On the host:", *reasons]))
        return "\n\n".join([*blocks, legalize.numerics_text(self.approximations, self.drift)])


def partition(
    source: Any, device: DeviceLike, *, example_inputs: Any = None, plugins: Plugins = (), dataset: Any = None
) -> Partition:
    """Legalize a module, or any source that `load` takes, for a device, and split it into as few parts as can be.

    `device` is a built-in name, a TOML file or a `Device`, whose passes may come from `plugins`. If a layer loses
    its exact arithmetic, the effect on the outputs is measured on `dataset`, or else on seeded noise.
    """
    described = Device.load(device)
    steps = legalize.steps_of(described, catalog_with(plugins))
    data = None if dataset is None else DataSet.of(dataset)
    return partition_module(Source.of(source, example_inputs).load(), described, steps, optimize, data)


def partition_module(
    module: Module, device: Device, steps: Sequence[Pass], rewrite: Rewrite, dataset: DataSet | None
) -> Partition:
    legal, inexact = legalize_parts(module, device, steps, rewrite)
    result = Partition(legal, device, inexact, legalize.measure_drift(module, legal, dataset) if inexact else [])
    if all(part.target == HOST for part in result.parts):
        floats = any(op.results and op.results[0].dtype.kind == "f" for op in legal.walk())
        hint = "; `tosakit quantize` makes an integer model" if floats and "float32" not in device.types else ""
        warnings.warn(f"no layer of the model can run on {device.name}{hint}", stacklevel=3)
    return result


def legalize_parts(
    module: Module, device: Device, steps: Sequence[Pass], rewrite: Rewrite
) -> tuple[Module, list[Approximation]]:
    Cutter.require_one_signature(module)
    # State passes between parts as plain tensors, which may be int16.
    wanted = [step for step in steps if step.name != split_int16_state.name]
    return legalize.legalize(module, wanted, lambda legal: set(place(Cutter(legal.clone()), device)[1]), rewrite)


def place(cutter: Cutter, device: Device) -> tuple[list[Stage], dict[Origin, str]]:
    """The stages, and why each source op that the device does not get is on the host."""
    checking = support.only_for_checks(cutter.ops)  # a device cannot fail a call
    reasons = {op: reason for op in cutter.ops if op not in checking and (reason := _objection(op, device, cutter))}
    stages = stages_of(
        cutter.ops, lambda op: op not in reasons and op not in checking, whole_layers=True, apart=checking
    )
    rejected: dict[Origin, str] = {}
    for op, reason in reasons.items():
        rejected.setdefault(op.origin, reason)
    return stages, rejected


def _objection(op: Op, device: Device, cutter: Cutter) -> str | None:
    if any(map(is_check, ops_within(op))):
        return "it can fail the call, which only the host can"
    if variables_in(op):
        return "its state is used inside a loop or a conditional"
    weights = behind(x for x in op.operands if x.producer in cutter.weights)
    return next(filter(None, (support.objection(each, device) for each in (*ops_within(op), *weights))), None)


def replaceable(folder: str | os.PathLike[str], names: Sequence[str] = ()) -> list[Path]:
    """The files of an earlier partition there. Any other that is in the way, or could pass for a part, is refused."""
    path = Path(folder)
    if not path.exists():
        return []
    if not path.is_dir():
        raise FileError(f"cannot write into {path}: it is a file, and a partition needs a folder")
    try:
        index = json.loads((path / _INDEX).read_bytes())
        ours = {_INDEX, _WHOLE, *(part["file"] for part in index["parts"])} if index["schema"] == _SCHEMA else set()
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    present = sorted(path.iterdir())
    for file in present:
        if file.name not in ours and (file.suffix.lower() == ".tosa" or file.name in (_INDEX, _WHOLE, *names)):
            raise FileError(f"{path} holds {file.name}, which is not of an earlier partition; choose another folder")
    return [file for file in present if file.name in ours]


def _file_of(part: Part) -> str:
    return part.name + (".mlirbc" if part.target == HOST else ".tosa")


def _listed(specs: Sequence[Any]) -> str:
    kinds = [f"{spec.dtype.name}{list(spec.shape)}" for spec in specs]
    return ", ".join(kinds[:2]) + f", +{len(kinds) - 2}" * (len(kinds) > 2)


def _part_record(part: Part) -> Mapping[str, Any]:
    sides = {side: [spec.to_dict() for spec in getattr(part, side)] for side in ("inputs", "outputs")}
    return {"name": part.name, "target": part.target, "file": _file_of(part), **sides, "layers": part.layers}


def _state_record(state: State) -> Mapping[str, Any]:
    values = state.initial.ravel()
    initial = values[0].item() if (values == values[0]).all() else values.tolist()
    kind = {"shape": list(state.initial.shape), "dtype": state.initial.dtype.name}
    return {"name": state.name, **kind, "initial": initial, "next": state.next}
