"""A folder that `--emit js` wrote, called in Node through its own ES module."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tosakit.analysis.toolchains import tool
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.js import sources
from tosakit.compiler.backend.js.description import ARRAYS
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime import sizes
from tosakit.runtime.base.errors import RunError, UsageError
from tosakit.runtime.base.files import open_file

_PROGRAM = Path(__file__).with_suffix(".js")


def wasm_at(path: object) -> Path | None:
    """The .wasm that `path` is, or is the ES module of, or that is alone in that folder. None for anything else."""
    if not isinstance(path, str | os.PathLike):
        return None
    path = Path(path)
    if not path.is_dir():
        return path.with_suffix(".wasm") if path.suffix in (".wasm", ".js") else None
    found = [each for each in sorted(path.glob("*.wasm")) if sources.is_ours(each)]
    if found and len(built := [*found, *path.glob("lib*.a")]) > 1:
        raise UsageError(f"{path} holds {', '.join(each.name for each in built)}; name one of them")
    return found[0] if found else None


class InNode:
    """One signature of the model."""

    def __init__(self, wasm: Path, signature: str | None) -> None:
        if not sources.is_ours(wasm):
            raise UsageError(f"`tosakit compile --emit js` did not write {wasm}")
        with open_file(wasm) as file:
            interface = Interface.read(file.read(), str(wasm))
        by_name, name = sizes.by_name(interface.signatures), signature or interface.signatures[0].name
        if name not in by_name:
            raise UsageError(f"{wasm} has no signature {name!r}; it has {list(by_name)}")
        self._sizes, self.stateful = by_name[name], interface.stateful
        with open_file(wasm.with_suffix(".js")) as file:  # as a URL, it is an ES module whatever package it lies in
            url = "data:text/javascript;base64," + base64.b64encode(file.read()).decode()
        command = [tool("node", "nodejs"), "--input-type=module", "--eval", _PROGRAM.read_text("utf-8")]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _end, self._child)
        self._ask("load", module=url, wasm=wasm.absolute().as_uri(), signature=name)

    def __call__(self, *arrays: Array) -> list[Array]:
        return sizes.in_pieces(self._sizes, arrays, self._run)

    def reset(self) -> None:
        self._ask("reset")

    def samples(self, arrays: Sequence[Array], seconds: float) -> list[float]:
        """The seconds of each call, made one after another for about so long, and timed in Node."""
        return list(self._ask("time", inputs=_encoded(arrays), seconds=seconds))

    def _run(self, arrays: Sequence[Array]) -> list[Array]:
        specs = sizes.pick(self._sizes, tuple(array.shape for array in arrays)).signature.outputs
        outputs = zip(self._ask("run", inputs=_encoded(arrays)), specs, strict=True)
        return [np.frombuffer(base64.b64decode(y["data"]), spec.dtype).reshape(y["shape"]) for y, spec in outputs]

    def _ask(self, kind: str, **fields: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        with contextlib.suppress(BrokenPipeError):  # the answer's absence says more
            self._child.stdin.write(json.dumps({"kind": kind} | fields).encode() + b"\n")
            self._child.stdin.flush()
        if not (line := self._child.stdout.readline()):
            raise RunError(f"Node ended with status {self._child.wait()}")
        if "error" in (answer := json.loads(line)):
            raise RunError(f"the model failed in Node: {answer['error']}")
        return answer["result"]


def _encoded(arrays: Sequence[Array]) -> list[dict[str, Any]]:
    return [
        {"type": ARRAYS[x.dtype.name], "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()} for x in arrays
    ]


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.communicate()
