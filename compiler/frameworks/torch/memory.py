"""What a Python model can remember between calls: its attributes, closures and globals, and what those hold."""

from __future__ import annotations

import functools
import io
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from types import BuiltinMethodType, MethodWrapperType
from typing import Any, NoReturn

import numpy as np
import torch

from tosakit.compiler.frameworks.torch.stores import SEQUENCES, contents, stores_of
from tosakit.runtime.base.errors import UnsupportedError

Path = tuple[Any, ...]

# torch's own bookkeeping. A recurrent layer refreshes its list of weights whenever they are swapped.
_WATCHED = {"training", "_forward_hooks", "_forward_pre_hooks"}
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"} - _WATCHED
_BY_VALUE = (int, float, complex, str, bytes, frozenset, range, np.generic, torch.dtype, torch.device)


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


def depends_on(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model's results depend on {name}, which a call changes; "
        "keep state in tensors that exist before the first call and keep their shape and dtype"
    )


class Unknown:
    """Stands for a value that differs from call to call. It can be added to, and any look at it is refused."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def _absorb(self, *others: Any) -> Unknown:
        return self

    def _refuse(self, *others: Any) -> NoReturn:
        raise depends_on(self._name)

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __setitem__ = append = extend = add = _absorb
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = __index__ = __float__ = __repr__ = _refuse
    __getattr__ = __getitem__ = __len__ = __iter__ = __next__ = __call__ = _refuse


class Snapshot:
    """Everything that `root` leads to, as it is now. It holds tensors, and does not copy them."""

    def __init__(self, root: Any) -> None:
        self.tensors: dict[Path, torch.Tensor] = {}
        self.objects: dict[Path, Any] = {}  # everything else
        self._values: dict[Path, Any] = {}
        self._saved: list[tuple[Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        pending: deque[tuple[Path, Any]] = deque([((), root)])
        first_paths: dict[int, Path] = {}
        while pending:
            path, value = pending.popleft()
            if isinstance(value, torch.Tensor):
                self.tensors[path] = value
                continue
            self.objects[path] = value
            if value is None or isinstance(value, (Unknown, *_BY_VALUE)):
                self._values[path] = value
            elif isinstance(value, np.ndarray):
                self._values[path] = value.tobytes()
                self._arrays.append((value, self._values[path]))
            elif not isinstance(value, tuple) and first_paths.setdefault(id(value), path) != path:
                self._values[path] = repr(first_paths[id(value)])
            elif not (stores := stores_of(value)):
                self._values[path] = value
            else:
                hidden = _MODULE_INTERNALS if isinstance(value, torch.nn.Module) else ()
                for store in stores:
                    self._saved.append((store, parts := contents(store)))
                    pending += [((*path, key), part) for key, part in parts.items() if key not in hidden]
                if isinstance(value, (dict, tuple, set, *SEQUENCES)):
                    self._values[path] = len(value)
        self._versions = {path: _version(tensor) for path, tensor in self.tensors.items()}

    def written(self) -> list[Path]:
        """The tensors that have been written in place since."""
        return [path for path, tensor in self.tensors.items() if _version(tensor) != self._versions[path]]

    def replaced_in(self, later: Snapshot) -> list[Path]:
        """Where `later` has something else, or nothing, or something new."""
        old, new = self._values | self.tensors, later._values | later.tensors
        return [path for path in old | new if path not in old or path not in new or not _same(old[path], new[path])]

    def restore(self) -> None:
        for array, saved in self._arrays:
            if not array.dtype.hasobject and array.tobytes() != saved:
                array[...] = np.frombuffer(saved, array.dtype).reshape(array.shape)
        for store, parts in self._saved:
            now = contents(store)
            if now.keys() == parts.keys() and all(_same(now[key], part) for key, part in parts.items()):
                continue
            if isinstance(store, SEQUENCES):
                while store:
                    store.pop()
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
    return a is b or (isinstance(a, _BY_VALUE) and type(a) is type(b) and bool(a == b))


def _is_iterator(value: Any) -> bool:
    """One whose position cannot be read or put back."""
    if isinstance(value, functools.partial):
        return any(map(_is_iterator, value.args))
    value = value.__self__ if isinstance(value, BuiltinMethodType | MethodWrapperType) else value
    return isinstance(value, Iterator) and not isinstance(value, Unknown | io.IOBase) and not stores_of(value)


@contextmanager
def preserved(root: Any) -> Iterator[Snapshot]:
    """Whatever is assigned inside is put back at the end, and no iterator can be advanced."""
    before = Snapshot(root)
    try:
        iterators = [path for path, value in before.objects.items() if _is_iterator(value)]
        for path in reversed(iterators):
            assign(root, path, Unknown(f"the iterator {name_of(path)}"))
        yield Snapshot(root) if iterators else before
    finally:
        before.restore()


@contextmanager
def left_as_it_was(now: Snapshot, faked: Collection[torch.Tensor]) -> Iterator[None]:
    """Undo what a trace really does: arithmetic in place on tensors other than `faked`, and filling memos."""
    skipped = set(map(id, faked))
    plain = (x for x in now.tensors.values() if id(x) not in skipped and type(x) in (torch.Tensor, torch.nn.Parameter))
    storages = {x.untyped_storage() for x in plain if x.layout == torch.strided and x.is_cpu}
    copies = [(storage, storage.clone()) for storage in storages]
    memos = [(x, x.cache_info().misses) for x in now.objects.values() if isinstance(x, functools._lru_cache_wrapper)]
    try:
        yield
    finally:
        now.restore()  # torch.export replaces a module's lists and dicts with copies
        for storage, copy in copies:
            if not torch.equal(*(torch.empty(0, dtype=torch.uint8).set_(x) for x in (storage, copy))):
                storage.copy_(copy)
        for memo, misses in memos:
            if memo.cache_info().misses != misses:  # it may now hold a tensor without values
                memo.cache_clear()


def unshared(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


@contextmanager
def _data_versioned() -> Iterator[None]:
    """A write to `tensor.data` would leave the tensor's version as it was."""
    torch.Tensor.data = property(torch.Tensor.detach, torch.Tensor.data.__set__)
    try:
        yield
    finally:
        del torch.Tensor.data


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
            with _data_versioned() if self._own is None else nullcontext():
                yield
            is_first, self._own = self._own is None, Snapshot(self._root)
            if is_first and self._copy is unshared and not before.written() and not before.replaced_in(self._own):
                self.is_needed = not all(_equal(x, self._own.tensors[path]) for path, x in users.tensors.items())
                self._own = self._own if self.is_needed else None

    def _take_copies(self, users: Snapshot) -> None:
        originals = {id(tensor): tensor for tensor in users.tensors.values()}
        copies = {key: self._copy(tensor) for key, tensor in originals.items()}
        for path, tensor in users.tensors.items():
            if copies[id(tensor)] is not tensor:
                assign(self._root, path, copies[id(tensor)])


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A batch norm updates its statistics without a new version. Quantized weights have no comparison."""
    is_plain = type(a) is torch.Tensor and a.layout == torch.strided and not a.is_meta
    return not is_plain or torch.equal(a, b)
