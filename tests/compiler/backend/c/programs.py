"""Writing a library into the folder `out`, and building and running C programs with it."""

import subprocess
from pathlib import Path

import tosakit
from tests.commands import as_json
from tests.environment import require_tool

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def emit(model, name="net", *flags):
    if isinstance(model, bytes):
        (path := Path(f"{name}.tflite")).write_bytes(model)
    elif isinstance(model, tosakit.Module):
        model.save(path := Path(f"{name}.mlir"))
    else:
        path = model
    return as_json("compile", path, "--emit", "c", "--name", name, "-o", "out", *flags)


def run(program, *arguments, text=""):
    found = program if "/" in program else require_tool(program)
    return subprocess.run([found, *map(str, arguments)], input=text, capture_output=True, text=True)


def succeeds(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link(source, *flags, names=("net",), compiler="cc"):
    libraries = [f"out/lib{name}.a" for name in names]
    succeeds(compiler, *STRICT, *flags, source, "-Iout", *libraries, "-lm", "-lpthread", "-o", "program")
    return "./program"
