"""Cutting a module into parts, which are functions without state, joined by named tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from tosakit.building.stages import variables_in
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.cut import cut, from_constants, reads_of
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.traits import CONSTANTS, TERMINATORS
from tosakit.compiler.tosa.ops.checks import is_check
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UnsupportedError
from tosakit.runtime.chain import State, Wiring

HOST = "host"


@dataclass(frozen=True, repr=False)
class Part:
    """A piece of a model. `target` is "host", or the name of the device or the custom op that runs it.

    An input has the name of the tensor that feeds it: an input of the model, state, or an earlier part's output.
    """

    name: str
    target: str
    module: Module

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.module.signatures[0].inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.module.signatures[0].outputs

    @property
    def layers(self) -> list[str]:
        work = (op for op in self.module.walk() if op.name not in (*CONSTANTS, *TERMINATORS))
        return list(dict.fromkeys(layer for op in work if (layer := op.origin.layer)))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<{self.name} on {self.target} ({inputs}) -> ({outputs})>"


class Cutter:
    """Takes the state out of a module, which it changes, and leaves `ops` to be shared out among the parts.

    A variable that a loop or a conditional touches cannot be taken out. It stays inside one part.
    """

    def __init__(self, module: Module) -> None:
        self.require_one_signature(module)
        self._module = module
        self._function = next(function for function in module.functions if function.is_public)
        self._reads: dict[str, Tensor] = {}
        self._writes: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}
        self._taken: set[str] = set()
        pinned = {name for op in self._function.ops if op.regions for name in variables_in(op)}
        accesses = {op for op in self._function.ops if variables_in(op) and pinned.isdisjoint(variables_in(op))}
        self._forward_state([op for op in self._function.ops if op in accesses])
        self.weights = from_constants(self._function.ops)
        self._give_constants_a_maker()
        self.ops = [op for op in self._function.ops[:-1] if op not in self.weights and op not in accesses]

    @staticmethod
    def require_one_signature(module: Module) -> None:
        if len(module.signatures) != 1:
            sized = len({signature.name for signature in module.signatures}) < len(module.signatures)
            names = ", ".join(repr(each.function if sized else each.name) for each in module.signatures)
            raise UnsupportedError(f"only one signature can be cut into parts; choose one of {names} with --signature")

    def _give_constants_a_maker(self) -> None:
        """A result or a next state that is a constant has to come from some part too."""
        end = self._function.ops[-1].mlir

        def made(x: Tensor) -> Tensor:
            if x.producer not in self.weights:
                return x
            with self._module.mlir.context, ir.InsertionPoint(end), end.location:
                return create("identity", [x], [(x.shape, x.dtype)]).result

        self._writes = {name: made(x) for name, x in self._writes.items()}
        for position, x in enumerate(self._function.results):
            end.operands[position] = made(x).mlir

    def _forward_state(self, accesses: Sequence[Op]) -> None:
        """Only a variable's first read and last write are left to matter."""
        for op in accesses:
            name = op.attrs["name"]
            if op.operands:
                self._writes[name] = op.operands[0]
            elif (current := self._writes.get(name, self._reads.get(name))) is not None:
                op.result.mlir.replace_all_uses_with(current.mlir)
            else:
                self._reads[name] = op.result

    def cut(self, pieces: Sequence[tuple[str, str, Sequence[Op]]]) -> tuple[list[Part], Wiring]:
        """Each piece is a name, a target and some of `ops`, and reads only what those before it make."""
        signature, results = self._function.signature, self._function.results
        ports = [*zip(self._function.arguments, signature.plain.inputs, strict=True)]
        for x, spec in ports + list(zip(results, signature.plain.outputs, strict=True)):
            self._name(x, spec.name)
        for name, x in self._reads.items():
            self._name(x, name)
        kept = {name: self._writes.get(name, x) for name, x in self._reads.items()}
        for name, x in kept.items():
            self._name(x, f"{name}_next")
        needed = {*results, *kept.values()}
        parts: list[Part] = []
        for name, target, ops in reversed(pieces):
            made = [x for op in ops for x in op.results]
            is_custom = [op.name for op in ops] == ["tosa.custom"]  # whose callback cannot know which results are read
            needed.update(x for op in ops if any(map(is_check, ops_within(op))) for x in op.results[:1])
            inside, outputs = set(made), [x for x in made if x in needed or is_custom]
            read = (x for op in ops for x in reads_of(op))
            inputs = list(dict.fromkeys(x for x in read if x not in inside and x.producer not in self.weights))
            if outputs or is_custom or any(map(variables_in, ops)):
                needed.update(inputs)
                input_names, output_names = ([self._name(x) for x in side] for side in (inputs, outputs))
                piece = cut(self._module, ops, inputs, outputs, input_names=input_names, output_names=output_names)
                parts.insert(0, Part(name, target, piece))
        initial, first = self._module.variables, self._reads
        state = [State(self._name(first[name]), self._name(x), np.array(initial[name])) for name, x in kept.items()]
        inputs_at, outputs_at = ([self._name(x) for x in side] for side in (self._function.arguments, results))
        return parts, Wiring(signature, inputs_at, outputs_at, state)

    def _name(self, x: Tensor, wanted: str = "") -> str:
        if x not in self._names:
            stem = wanted or (x.producer and short_name(x.producer.origin.layer)) or "tensor"
            candidates = (f"{stem}_{count}" if count else stem for count in itertools.count())
            self._names[x] = next(name for name in candidates if name not in self._taken)
            self._taken.add(self._names[x])
        return self._names[x]
