"""What a Python model can remember between calls: its attributes, closures and globals, and what those hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tosakit.compiler.frameworks.torch.stores import contents, stores_of

Path = tuple[Any, ...]

# torch's own bookkeeping. A recurrent layer refreshes its list of weights whenever they are swapped.
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}
_LARGEST_ARRAY_WATCHED = 1 << 20


def name_of(path: Path) -> str:
    """Such as `decoder.state.0`. Steps through functions are left out."""
    return ".".join(str(key) for key in path if not str(key).endswith("()"))


def assign(holder: Any, path: Path, value: Any) -> Any:
    """Put `value` at `path`. Returns the holder, which is a new one if it is a tuple."""
    if not path:
        return value
    store = next(store for store in stores_of(holder) if path[0] in contents(store))
    part = assign(store[path[0]], path[1:], value)
    if isinstance(holder, tuple):
        parts = [part if i == path[0] else other for i, other in enumerate(holder)]
        return getattr(holder, "_make", type(holder))(parts)
    if part is not store[path[0]]:
        store[path[0]] = part
    return holder


class Snapshot:
    """Everything that `root` leads to, as it is now. It holds tensors, and does not copy them."""

    def __init__(self, root: Any) -> None:
        self.tensors: dict[Path, torch.Tensor] = {}
        self._values: dict[Path, Any] = {}
        self._saved: list[tuple[Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        pending: deque[tuple[Path, Any]] = deque([((), root)])
        seen = set()
        while pending:
            path, value = pending.popleft()
            if isinstance(value, torch.Tensor):
                self.tensors[path] = value
            elif isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY_WATCHED:
                self._values[path] = value.tobytes()
                self._arrays.append((value, value.copy()))
            elif not (stores := stores_of(value)):
                self._values[path] = value
            elif isinstance(value, tuple) or id(value) not in seen:
                seen.add(id(value))
                hidden = _MODULE_INTERNALS if isinstance(value, torch.nn.Module) else ()
                for store in stores:
                    self._saved.append((store, parts := contents(store)))
                    pending += [((*path, key), part) for key, part in parts.items() if key not in hidden]
        self._versions = {path: _version(tensor) for path, tensor in self.tensors.items()}

    def written(self) -> list[Path]:
        """The tensors that have been written in place since."""
        return [path for path, tensor in self.tensors.items() if _version(tensor) != self._versions[path]]

    def replaced_in(self, later: Snapshot) -> list[Path]:
        """Where `later` has something else, or nothing, or something new."""
        old, new = self._values | self.tensors, later._values | later.tensors
        return [path for path in old | new if path not in old or path not in new or not _same(old[path], new[path])]

    def restore(self) -> None:
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy
        for store, parts in self._saved:
            now = contents(store)
            if now.keys() == parts.keys() and all(now[key] is part for key, part in parts.items()):
                continue
            if isinstance(store, list | deque):
                store.clear()
                store.extend(parts.values())
            else:
                for key in now.keys() - parts.keys():
                    del store[key]
                for key, part in parts.items():
                    store[key] = part


def _version(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else int(tensor._version)


def _same(a: Any, b: Any) -> bool:
    by_value = isinstance(a, int | float | str | bytes | np.generic | torch.dtype | torch.device)
    return a is b or (by_value and type(a) is type(b) and bool(a == b))


@contextmanager
def preserved(root: Any) -> Iterator[Snapshot]:
    """Whatever is assigned inside is put back at the end."""
    before = Snapshot(root)
    try:
        yield before
    finally:
        before.restore()


def unshared(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone()


class Sandbox:
    """A private copy of a model's memory, so that it can be called and yet left as it was."""

    def __init__(self, root: Any, copy: Callable[[torch.Tensor], torch.Tensor] = unshared) -> None:
        self._root, self._copy = root, copy
        self._own: Snapshot | None = None
        self.is_needed = True  # until a call has shown that the model remembers nothing

    @contextmanager
    def entered(self) -> Iterator[None]:
        if not self.is_needed:
            yield
            return
        with preserved(self._root) as users:
            if self._own is None:
                self._take_copies(users)
            else:
                self._own.restore()
            before = Snapshot(self._root)
            yield
            is_first, self._own = self._own is None, Snapshot(self._root)
            if is_first and self._copy is unshared and not before.written() and not before.replaced_in(self._own):
                self.is_needed = not all(_equal(x, self._own.tensors[path]) for path, x in users.tensors.items())

    def _take_copies(self, users: Snapshot) -> None:
        originals = {id(tensor): tensor for tensor in users.tensors.values()}
        copies = {key: self._copy(tensor) for key, tensor in originals.items()}
        for path, tensor in users.tensors.items():
            if copies[id(tensor)] is not tensor:
                assign(self._root, path, copies[id(tensor)])


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.layout == torch.strided and not a.is_meta and torch.equal(a, b))
