"""Finding passes: the built-in ones, those of installed packages, and those in plugin files."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.metadata
import linecache
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tosakit import passes
from tosakit.passes.engine.base import Pass, line_of, summarize
from tosakit.runtime.base.errors import FileError, PassError

ENTRY_POINT_GROUP = "tosakit.passes"
BUILT_IN = "built in"
RESERVED_NAMES = ("default", "none")


@dataclass(frozen=True)
class Entry:
    step: Pass
    source: str


class Catalog:
    """Passes by name. Installed packages are imported only when a name is not found elsewhere."""

    def __init__(self, plugins: Sequence[str | os.PathLike[str]] = ()) -> None:
        self._entries: dict[str, Entry] = {}
        self._has_installed = False
        self._add(_built_in(), BUILT_IN)
        for path in {os.path.realpath(path): os.fspath(path) for path in plugins}.values():
            self._add(_passes_in(_import_file(path)), path)
        self.from_plugins = [entry for entry in self._entries.values() if entry.source != BUILT_IN]

    def get(self, name: str) -> Pass | None:
        entry = self._entries.get(name) or self.entries().get(name)
        return entry.step if entry else None

    def entries(self) -> dict[str, Entry]:
        if not self._has_installed:
            self._has_installed = True
            for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
                self._add(_load(point), point.value)
        return self._entries

    def _add(self, steps: Iterable[Pass], source: str) -> None:
        for step in steps:
            if step.name in RESERVED_NAMES:
                raise PassError(f"{source} has a pass called {step.name}, which is the name of a pipeline; rename it")
            known = self._entries.setdefault(step.name, Entry(step, source))
            if known.step._functions != step._functions:
                raise PassError(f"two passes are called {step.name} ({known.source}; {source}); rename one")


@functools.cache
def _built_in() -> list[Pass]:
    names = [found.name for found in pkgutil.iter_modules(passes.__path__) if found.name != "engine"]
    return [step for name in names for step in _passes_in(importlib.import_module(f"{passes.__name__}.{name}"))]


def _passes_in(module: ModuleType) -> list[Pass]:
    """A leading underscore keeps a rule that is only part of a group out of the catalog."""
    return [value for name, value in vars(module).items() if isinstance(value, Pass) and not name.startswith("_")]


def _load(point: importlib.metadata.EntryPoint) -> list[Pass]:
    try:
        loaded = point.load()
    except Exception as error:
        raise PassError(
            f"cannot load the installed passes {point.value}: {summarize(error)}; mend or uninstall their package"
        ) from error
    return [loaded] if isinstance(loaded, Pass) else _passes_in(loaded)


def _import_file(path: str) -> ModuleType:
    """Run from its source each time: Python's bytecode cache misses an edit made within the same second."""
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read the plugin {path}: {error.strerror}") from None
    module = ModuleType(f"tosakit_plugin_{hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:12]}")
    module.__file__ = path
    linecache.cache.pop(path, None)
    sys.modules[module.__name__] = module
    folder = str(Path(path).resolve().parent)
    sys.path.append(folder)  # for helpers that lie beside it
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        where = f"{error.filename or path}:{error.lineno or 1}"
        raise PassError(f"the plugin {path} is not valid Python: {error.msg}\n  {where}") from None
    except (Exception, SystemExit) as error:
        raise PassError(f"the plugin {path} failed to load: {summarize(error)}\n  {line_of(error, path)}") from error
    finally:
        sys.path.remove(folder)
    return module
