"""Arm's TOSA tests on both back ends, judged by Arm's verifier against Arm's reference model."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests.environment import ROOT, require_tool
from tosakit.runtime.executable import manifest_of

pytestmark = pytest.mark.slow
PER_MODULE = 64


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    python = Path(require_tool("tosa_verif_build_tests")).resolve().with_name("python")
    subprocess.run([python, "-I", Path(__file__).with_name("generate.py"), folder, "1"], check=True)
    return modules_in(folder)


def modules_in(folder):
    """Groups of tests, each with a module that has a function for each."""
    tests = sorted(description.parent for description in folder.glob("*/*/desc.json"))
    groups = [tests[start : start + PER_MODULE] for start in range(0, len(tests), PER_MODULE)]
    return [(group, load(group)) for group in groups]


def load(tests):
    functions = []
    for number, test in enumerate(tests):
        command = [
            test.parents[1] / "bin/tosa-translate",
            "--deserialize",
            test / "test.tosa",
            "--mlir-print-op-generic",
        ]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        function = re.search(r'^  "func.func".*^  }\)[^\n]*', text, re.DOTALL | re.MULTILINE)[0]
        functions.append(function.replace('sym_name = "main"', f'sym_name = "test{number}"'))
    (tests[0] / "group.mlir").write_text("\n".join(functions))
    return tosakit.load(tests[0] / "group.mlir")


def fault_of(test, function):
    """Why the results do not conform, or None."""
    description = json.loads((test / "desc.json").read_text())
    files = zip(description["ifm_file"], function.inputs, strict=True)
    results = function(*(np.load(test / name).astype(spec.dtype) for name, spec in files))
    results = results if isinstance(results, tuple) else [results]
    for name, file, result in zip(description["ofm_name"], description["ofm_file"], results, strict=True):
        if result.dtype.kind != "f" and description["meta"]["compliance"]["tensors"][name]["mode"] == "EXACT":
            if not np.array_equal(result, np.load(test / file)):
                return f"{test.name}: {(result != np.load(test / file)).sum()} of {result.size} differ"
            continue
        np.save(test / "ours.npy", result if result.dtype.kind == "f" else result.astype(np.load(test / file).dtype))
        command = [test.parents[1] / "bin/tosa_verify", "--test_desc", test / "desc.json", "--ofm_name", name]
        command += ["--imp_result_file", test / "ours.npy", "--ref_result_file", test / file]
        command += ["--bnd_result_file", bounds] if (bounds := test / f"bounds_{file}").exists() else []
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            return f"{test.name}: {(done.stdout + done.stderr).strip()[:400]}"
    return None


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_none_is_wrong_and_none_is_refused(suite, backend):
    faults = []
    for tests, module in suite:
        executable = tosakit.compile(module, backend=backend, threads=1)
        functions = executable.signatures
        faults += manifest_of(executable).kernels.left_to_iree if backend == "tuned" else []
        faults += filter(None, (fault_of(test, functions[f"test{number}"]) for number, test in enumerate(tests)))
    assert not faults, "\n".join(faults)
    count = sum(len(tests) for tests, _ in suite)
    assert re.search(rf"\| `{backend}`.* \| {count} \| 0 \| 0 \|", (ROOT / "docs" / "numerics.md").read_text())
