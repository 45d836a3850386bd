"""The parts of a model, called in turn as if they were one executable."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime import arguments
from tosakit.runtime.abi.signature import Signature, TensorSpec, type_name
from tosakit.runtime.base.errors import RunError, UnsupportedError
from tosakit.runtime.sizes import Chooser

Array = NDArray[Any]


@dataclass(frozen=True)
class State:
    """A tensor that starts as `initial`, and after each call takes the value of the tensor `next`."""

    name: str
    next: str
    initial: Array


@dataclass(frozen=True)
class Wiring:
    """`inputs` and `outputs` name the tensors that are the signature's."""

    signature: Signature
    inputs: list[str]
    outputs: list[str]
    state: list[State]


@dataclass(frozen=True)
class Link:
    """One part. It reads and writes tensors by the names of its specs."""

    title: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    run: Callable[..., Any]
    reset: Callable[[], object] | None = None


class Chain:
    """A compiled model some of whose parts run through Python callbacks. It is called as an `Executable` is."""

    def __init__(self, wiring: Wiring, links: Sequence[Link], *, stateful: bool) -> None:
        self.inputs, self.outputs = wiring.signature.inputs, wiring.signature.outputs
        self.stateful = stateful
        self._wiring, self._links = wiring, links
        self._sizes = [wiring.signature]
        self._chooser = Chooser.of(self._sizes, lambda *_: self._run)
        self._lock = threading.Lock()
        self._state: dict[str, Array] = {}
        self._is_spoilt = False
        self.reset()

    @property
    def signatures(self) -> Mapping[str, Chain]:
        return {self._wiring.signature.name: self}

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if self._chooser:
            return self._chooser(arrays, named)
        values = arguments.in_order(self.inputs, arrays, named, self._wiring.signature.name)
        return self._run(*map(arguments.conform, values, self.inputs))

    def _run(self, *arrays: Array) -> Any:
        wiring, outputs = self._wiring, self._wiring.signature.plain.outputs
        given = dict(zip(wiring.inputs, arrays, strict=True))
        with self._lock:
            tensors = self._state | given
            if self._is_spoilt:
                raise RunError("a failed call left the model's state half written; call reset() first")
            self._is_spoilt = any(link.reset for link in self._links)  # such a part keeps state of its own
            for link in self._links:
                answer = link.run(*(_copy(tensors[spec.name], spec) for spec in link.inputs))
                tensors |= _checked(answer, link)
            self._state = {state.name: tensors[state.next].copy() for state in wiring.state}
            self._is_spoilt = False
        results = tuple(_copy(tensors[name], spec) for name, spec in zip(wiring.outputs, outputs, strict=True))
        return results[0] if len(results) == 1 else results

    def reset(self) -> None:
        """Restore the initial state of a stateful model."""
        with self._lock:
            self._state = {state.name: state.initial for state in self._wiring.state}
            for link in self._links:
                if link.reset is not None:
                    link.reset()
            self._is_spoilt = False

    def save(self, path: object) -> None:
        raise UnsupportedError("a model that runs through callbacks cannot be saved; save its module instead")

    def __repr__(self) -> str:
        return f"<Chain of {', '.join(link.title for link in self._links)}>"


def _copy(array: Array, spec: TensorSpec) -> Array:
    """A callback may write to what it is given. Only the model's own ports tell uint8 from int8."""
    return array.copy().view(spec.dtype)


def _checked(answer: Any, link: Link) -> dict[str, Array]:
    results = list(answer) if isinstance(answer, list | tuple) else [answer]
    got = [type_name(x.dtype, x.shape) if isinstance(x, np.ndarray | np.generic) else type(x).__name__ for x in results]
    wanted = [type_name(spec.dtype, spec.shape) for spec in link.outputs]
    if got != wanted:
        raise RunError(f"the callback for {link.title} must return {', '.join(wanted)}, not {', '.join(got) or '()'}")
    return {spec.name: np.array(x) for spec, x in zip(link.outputs, results, strict=True)}
