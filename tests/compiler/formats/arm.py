"""Arm's validator and reference model, as oracles."""

import json
import os
import re
import subprocess

import numpy as np

from tests.environment import require_tool


def rejections(path, profiles, extensions):
    """The strict validator's errors, as (layer, message), for a target with just these profiles and extensions."""
    target = "specification_version=1.0 level=8k profiles=" + ",".join(profiles or ["PRO-INT"]).lower().replace(
        "-", "_"
    )
    if extensions:
        target += " extensions=" + ",".join(name.removeprefix("EXT-").lower() for name in extensions)
    command = [require_tool("tosa-opt"), path, f"--tosa-attach-target={target}", "-o", os.devnull]
    command += ["--tosa-validate=strict-op-spec-alignment", "--mlir-print-op-on-diagnostic=false"]
    command += ["--split-input-file", "--mlir-disable-threading"] if path.suffix == ".mlir" else ["--emit-bytecode"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    errors = re.findall(r'error: (?:loc\("([^"]*)".*?\): )?(.*)', done.stderr)
    assert bool(errors) == bool(done.returncode), done.stderr
    return errors


def reference_outputs(module, arrays, folder):
    """What `tosa_reference_model` computes from our .tosa file."""
    program, signature = require_tool("tosa_reference_model"), module.signatures[0]
    module.save(folder / "model.tosa")
    description = {"tosa_file": "model.tosa"}
    for side, specs in (("ifm", signature.inputs), ("ofm", signature.outputs)):
        description[f"{side}_name"] = [spec.name for spec in specs]
        description[f"{side}_file"] = [f"{side}{i}.npy" for i in range(len(specs))]
    for name, array in zip(description["ifm_file"], arrays, strict=True):
        np.save(folder / name, array.view(array.dtype.name.removeprefix("u")))
    (folder / "test.json").write_text(json.dumps(description))
    done = subprocess.run([program, "--test_desc", folder / "test.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    files = zip(description["ofm_file"], signature.outputs, strict=True)
    return [np.load(folder / name).astype(spec.dtype) for name, spec in files]
