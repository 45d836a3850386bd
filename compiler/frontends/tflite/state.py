"""State that outlives a call: variable tensors and resource variables, both as `tosa.variable`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler.frontends.tflite.model import TensorInfo
from tosakit.compiler.frontends.tflite.values import Resource, is_fixed
from tosakit.compiler.tosa import Tensor, Variable
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import UnsupportedError


class State:
    """The variables of one module, which all of its functions share."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._variables: dict[TensorInfo | Resource, Variable] = {}
        self._initial: dict[Resource, Tensor] = {}
        self._initializers: set[int] = set()
        self._initializing = False

    def tensor(self, info: TensorInfo) -> Variable:
        """An `is_variable` tensor. LiteRT starts an int8 one at its zero point, and any other at zero."""
        if info not in self._variables:
            start = info.zero_point if info.type == "int8" else info.raw_zero
            initial = np.broadcast_to(np.array(start).astype(info.dtype), info.shape)
            self._variables[info] = self._module.variable(f"{len(self._variables)}", initial)
        return self._variables[info]

    def initialize(self, subgraph: int, build: Callable[[], object]) -> None:
        """Evaluate an initializer at compile time, once: what it assigns becomes the variables' first values."""
        if subgraph in self._initializers:
            return
        self._initializers.add(subgraph)
        outer, self._initializing = self._initializing, True
        build()
        self._initializing = outer

    def read(self, resource: Resource) -> Tensor:
        if self._initializing and resource in self._initial:
            return self._initial[resource]
        if resource not in self._variables and resource not in self._initial:
            raise UnsupportedError(f"variable {resource.name!r} is read before anything is assigned to it")
        return self._declared(resource).read()

    def assign(self, resource: Resource, value: Tensor) -> None:
        if self._initializing:
            if resource in self._variables:
                raise UnsupportedError(f"variable {resource.name!r} is already in use when it gets its first value")
            if not is_fixed(value):
                raise UnsupportedError(f"the first value of variable {resource.name!r} is not a constant")
            self._initial[resource] = value
            return
        self._initial.setdefault(resource, Tensor(np.broadcast_to(np.zeros((), value.dtype), value.shape)))
        variable = self._declared(resource)
        if variable.shape != value.shape:
            raise UnsupportedError(
                f"variable {resource.name!r} changes its shape from {list(variable.shape)} to {list(value.shape)}"
            )
        variable.write(value)

    def _declared(self, resource: Resource) -> Variable:
        if resource not in self._variables:
            self._variables[resource] = self._module.variable(
                f"{len(self._variables)}", self._initial[resource].numpy()
            )
        return self._variables[resource]
