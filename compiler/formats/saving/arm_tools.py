"""Running the programs of Arm's tosa-tools. They pin packages that TensorFlow cannot use, so they live apart."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from tosakit.runtime.base.errors import FileError, UsageError

LOCATION_VARIABLE = "TOSAKIT_TOSA_TOOLS"


def find(program: str) -> str:
    """In the environment that the variable names (or in its `bin`), and otherwise on PATH."""
    folder = os.environ.get(LOCATION_VARIABLE)
    places = os.pathsep.join(str(Path(folder, inner)) for inner in ("bin", "Scripts", "")) if folder else None
    if path := shutil.which(program, path=places):
        return os.path.abspath(path)
    searched = f"in {folder}, which {LOCATION_VARIABLE} names" if folder else "on PATH"
    raise UsageError(
        f".tosa files need Arm's tosa-tools, and {program} is not {searched}. Install them in a venv of their own:\n"
        "  python -m venv ~/tosa-tools && ~/tosa-tools/bin/pip install tosa-tools\n"
        f"  export {LOCATION_VARIABLE}=~/tosa-tools"
    )


def run(program: str, arguments: list[str], folder: Path) -> None:
    """It runs in `folder`, so that no path has to survive its option syntax."""
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        done = subprocess.run(
            [find(program), *arguments], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise UsageError(f"cannot run {find(program)}: {error.strerror}; install tosa-tools again") from None
    if done.returncode:
        messages = (done.stderr + done.stdout).decode(errors="replace")
        causes = re.findall(r"error: (.{1,300})", messages, re.IGNORECASE)
        raise FileError(f"Arm's {program} failed: {'; '.join(causes[:2]) or f'exit status {done.returncode}'}")
