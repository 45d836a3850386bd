"""The ways in which a model can fail, each with a test of whether a smaller model fails alike."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.data.array_files import write_outputs
from tosakit.inputs.models.examples import Arrays
from tosakit.passes import Pass
from tosakit.passes.engine.base import run_pass
from tosakit.passes.engine.structure import structure_of
from tosakit.pipeline.check import Baseline
from tosakit.runtime.base.errors import Error, UsageError

_LINES_SHOWN = 3


@dataclass(frozen=True)
class Symptom:
    """Two are of one `kind` if they would be taken for the same fault. `inputs` are those that show it, if any do."""

    kind: object
    message: str
    inputs: Arrays | None = None


Test = Callable[[Baseline], Symptom | None]


@dataclass(frozen=True)
class Failure:
    """`recurs` gives the message for a module and its inputs that fail in the same way."""

    module: Module
    inputs: Arrays
    message: str
    recurs: Callable[[Module, Arrays], str | None]


def failure_of(test: Test, baseline: Baseline) -> Failure | None:
    if not (first := test(baseline)):
        return None

    def recurs(module: Module, inputs: Arrays) -> str | None:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Error):  # some other fault
            again = test(Baseline(module, inputs, tolerance=baseline.tolerance))
            return again.message if again and again.kind == first.kind else None
        return None

    inputs = next(baseline.calls()).arrays if first.inputs is None else first.inputs
    return Failure(baseline.module, inputs, first.message, recurs)


def after_passes(module: Module, steps: Sequence[Pass]) -> Module:
    result = module.clone()
    for step in steps:
        run_pass(step, result)
    return result


def of_passes(steps: Sequence[Pass], baseline: Baseline) -> Symptom | None:
    """A pass raises an error, leaves what cannot be run, or changes the numbers."""
    try:
        result = after_passes(baseline.module, steps)
    except UsageError:
        raise
    except Error as error:
        return _raised(error)
    if structure_of(result) == structure_of(baseline.module) or result.signatures != baseline.module.signatures:
        return None
    try:
        baseline.expected()
    except Error:  # which is the back end's failure
        return None
    return _compared(baseline, result, "the passes change the numbers")


def of_back_end(options: dict[str, Any], baseline: Baseline) -> Symptom | None:
    """It cannot compile or run the model, or its numbers are not those of the other back end."""
    try:
        compile_module(baseline.module, **options) if options["target"] != "host" else baseline.expected(**options)
    except UsageError:
        raise
    except Error as error:
        return _raised(error)
    if options["target"] != "host":
        return None
    other = "iree" if options["backend"] == "tuned" else "tuned"
    return _compared(baseline, baseline.module, "the two back ends disagree", backend=other)


def _compared(baseline: Baseline, module: Module, verdict: str, **options: Any) -> Symptom | None:
    try:
        mismatch = baseline.mismatch(module, **options)
    except UsageError:
        raise
    except Error as error:
        return _raised(error)
    return Symptom(verdict, f"{verdict}: {mismatch}", mismatch.call.arrays) if mismatch else None


def _raised(error: Error) -> Symptom:
    """Errors are alike if they have one culprit and one cause, whichever op, names and sizes they mention."""
    line = str(error).partition("\n")[0]
    culprit, cause = re.match(r"the (rules?|pass) \S+|", line), re.sub(r"'[^']*'|\d+", "", line.rpartition(": ")[2])
    return Symptom((type(error), culprit and culprit[0], cause), str(error))


def of_command(command: str, name: str, expect: str | None, seconds: float | None) -> Test:
    """It exits with an error, or its output has the text to `expect`. The model's file is called `name`."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"cannot read the command {command!r}: {str(error).lower()}") from None
    if not any("{model}" in word for word in words):
        raise UsageError("the command must say where the model goes, as in 'vela {model}'; {input} is its inputs' .npz")
    return functools.partial(_run_command, words, name, expect, seconds)


def _run_command(
    words: list[str], name: str, expect: str | None, seconds: float | None, baseline: Baseline
) -> Symptom | None:
    with tempfile.TemporaryDirectory(prefix="tosakit-") as folder:
        model = Path(folder, name)
        save_case(baseline.module, next(baseline.calls()).arrays, model)
        words = [word.replace("{model}", str(model)).replace("{input}", str(inputs_beside(model))) for word in words]
        try:
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return None if expect else Symptom("hangs", f"the command takes more than {seconds:g} s")
        except OSError as error:
            raise UsageError(f"cannot run {words[0]}: {error.strerror}") from None
    lines = done.stdout.decode(errors="replace").replace(f"{folder}/", "").strip().splitlines()
    shown = [line for line in lines if expect in line] if expect else lines
    if not (shown if expect else done.returncode):
        return None
    message = "\n  ".join([f"the command exits with {done.returncode}", *shown[-_LINES_SHOWN:]])
    return Symptom(done.returncode, message)


def inputs_beside(model: Path) -> Path:
    return model.with_suffix(".npz")


def save_case(module: Module, inputs: Arrays, path: Path) -> None:
    module.save(path)
    write_outputs(str(inputs_beside(path)), module.signatures[0].inputs, inputs)
