"""A .vmfb given in place of a model. Nothing here needs the compiler."""

from __future__ import annotations

import os

from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.executable import Entry, load_executable, manifest_of


def open_entry(
    path: str | os.PathLike[str], signature: str | None, threads: int | None, target: str, *, as_it_is: bool
) -> Entry:
    """`as_it_is` says that no shapes, passes or kernels were asked for."""
    executable = load_executable(path, threads)
    if not as_it_is or target not in ("host", manifest_of(executable).target):
        raise UsageError(f"{os.fspath(path)} is already compiled, so its shapes, passes, kernels and target are fixed")
    if signature is not None and signature not in executable.signatures:
        raise UsageError(f"{os.fspath(path)} has no signature {signature!r}; it has {list(executable.signatures)}")
    return executable if signature is None else executable.signatures[signature]
