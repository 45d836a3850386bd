"""Replacing what a plan covers with dispatches, each of which reads the weights and updates the memory in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.backend.iree import entries, exports, placeholder
from tosakit.compiler.backend.iree.legalize.checks import fail_unless
from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.codegen.value import I8, I32, I64
from tosakit.compiler.cpu.fusion.statements import Check
from tosakit.compiler.cpu.plan.memory import bytes_of
from tosakit.compiler.cpu.plan.records import FunctionPlan, Launch
from tosakit.compiler.tosa import Block, Op, Tensor
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.launch import BIND, FIRST_TENSOR, POSITION, STATUS

_WEIGHTS, _MEMORY = "__tosakit_weights", "__tosakit_memory"
_MOST_BINDINGS = 26  # tensors that enter or leave a dispatch; IREE allows 32 buffers, and we need a few


def emit(module: Module, lowered: LoweredModule, reset: Block | None) -> None:
    """Edit the module that `lowered` was planned from. `reset` is a function that is to restore our variables too."""
    with module.mlir.context, ir.Location.unknown():
        emitter = _Emitter(module, lowered)
        for function in lowered.plan.functions:
            emitter.replace(function)
        if reset:
            with ir.InsertionPoint.at_block_begin(reset.mlir):
                emitter.launch(lowered.plan.reset, [])
        emitter.finish()


def _staged(launch: Launch) -> dict[int, Tensor]:
    """The smallest tensors that one dispatch has no bindings for, by their words. They are copied by others."""
    by_size = sorted(enumerate([*launch.inputs, *launch.outputs], FIRST_TENSOR), key=lambda pair: -bytes_of(pair[1]))
    return dict(by_size[_MOST_BINDINGS:])


def _type_of(tensor: Tensor) -> ir.Type:
    return types.tensor_type(tensor.shape, tensor.dtype)


class _Emitter:
    def __init__(self, module: Module, lowered: LoweredModule) -> None:
        self._module, self._lowered, self._exports = module, lowered, exports.Exports()
        staging = max(sum(map(bytes_of, _staged(launch).values())) for launch in lowered.plan.launches)
        self._memory_type = types.tensor_type([lowered.memory_bytes + staging], I8)
        self._weights_type = types.tensor_type([placeholder.size_for(lowered.weights)], I8)

    def replace(self, plan: FunctionPlan) -> None:
        *old, terminator = plan.function.ops
        values: dict[Tensor, ir.Value] = {}
        with ir.InsertionPoint(terminator.mlir):
            for part in plan.parts:
                if isinstance(part, Launch):
                    results = self.launch(part, [values.get(x) or x.mlir for x in part.inputs])
                    values.update(zip(part.outputs, results, strict=True))
                elif part != terminator:
                    part.mlir.move_before(terminator.mlir)
        if plan.is_whole:
            for position, result in enumerate(results):
                terminator.mlir.operands[position] = result
        else:
            for tensor, value in values.items():
                tensor.mlir.replace_all_uses_with(value)
        kept = {part for part in plan.parts if isinstance(part, Op)}
        for op in reversed(old):
            if op not in kept:
                op.mlir.erase()

    def launch(self, launch: Launch, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        lowered, staged = self._lowered, _staged(launch)
        offsets = dict(
            zip(staged, accumulate(map(bytes_of, staged.values()), initial=lowered.memory_bytes), strict=False)
        )
        given = dict(enumerate(inputs, FIRST_TENSOR))
        wanted = dict(enumerate(map(_type_of, launch.outputs), FIRST_TENSOR + len(inputs)))
        messages = list(dict.fromkeys(each.message for each in launch.program if isinstance(each, Check)))

        def copy(words: list[int], *, inwards: bool) -> dict[int, ir.Value]:
            results: dict[int, ir.Value] = {}
            for batch in (words[i : i + _MOST_BINDINGS] for i in range(0, len(words), _MOST_BINDINGS)):
                places = {word: (offsets[word], staged[word].size * staged[word].dtype.itemsize) for word in batch}
                export = self._exports.copying(places, inwards=inwards)
                results |= self._dispatch(export, _only(given, batch), _only(wanted, batch))
            return results

        copy([word for word in staged if word in given], inwards=True)
        operands = _only(given, [word for word in given if word not in staged])
        kinds = _only(wanted, [word for word in wanted if word not in staged])
        kinds |= {STATUS: types.tensor_type([], I32)} if messages else {}
        numbers = {POSITION: lowered.starts[launch]} | ({} if messages else {STATUS: 0})
        callee, workers = (entries.ENTER_TOGETHER, lowered.plan.workers) if launch.workers > 1 else (entries.ENTER, 1)
        export = self._exports.entering(callee, [*operands, *kinds], numbers, offsets, workers)
        results = self._dispatch(export, operands, kinds)
        results |= copy([word for word in staged if word in wanted], inwards=False)
        for message in messages:
            fail_unless(_differs(results[STATUS], -1 - lowered.failures.index(message)), message)
        return [results[word] for word in wanted]

    def finish(self) -> None:
        body = self._module.mlir.body
        for op in Block(body).ops:
            if op.name == "tosa.variable" and op.attrs["sym_name"] in self._lowered.plan.variables:
                op.mlir.erase()
        addresses = types.tensor_type([6 if entries.has_win64(self._lowered) else 4], I64)
        *_, initializer, bind = self._prepend(
            f"""util.global private @{_WEIGHTS} = {placeholder.ATTRIBUTE} : {self._weights_type}
            util.global private mutable @{_MEMORY} : {self._memory_type}
            util.initializer {{
              %memory = flow.tensor.empty : {self._memory_type}
              util.global.store %memory, @{_MEMORY} : {self._memory_type}
              util.return
            }}
            util.func public @{BIND}() -> {addresses} {{
              %none = flow.tensor.empty : {addresses}
              util.return %none : {addresses}
            }}"""
        )
        empty, store, _ = Op(initializer).regions[0].ops
        with ir.InsertionPoint(store.mlir):
            export = self._exports.entering(entries.SET_UP, [], {POSITION: self._lowered.setup, STATUS: 0}, {})
            self._dispatch(export, {}, {}, empty.result.mlir)
        store.mlir.erase()
        terminator = Op(bind).regions[0].ops[-1].mlir
        with ir.InsertionPoint(terminator):
            export = self._exports.entering(entries.BIND, [FIRST_TENSOR], {}, {})
            terminator.operands[0] = self._dispatch(export, {}, {FIRST_TENSOR: addresses})[FIRST_TENSOR]
        self._prepend(self._exports.mlir())

    def _prepend(self, text: str) -> list[ir.Operation]:
        """IREE converts a global only if it comes before its users."""
        at_start = ir.InsertionPoint.at_block_begin(self._module.mlir.body)
        return [op.operation.clone(ip=at_start).operation for op in ir.Module.parse(text).body.operations]

    def _dispatch(
        self,
        export: str,
        operands: Mapping[int, ir.Value],
        kinds: Mapping[int, ir.Type],
        memory: ir.Value | None = None,
    ) -> dict[int, ir.Value]:
        weights = _load(_WEIGHTS, self._weights_type, is_immutable=ir.UnitAttr.get())
        given = [weights, memory or _load(_MEMORY, self._memory_type), *operands.values()]
        tied = [1, *[-1] * len(kinds)]
        attributes = {
            "entry_points": ir.ArrayAttr.get([ir.SymbolRefAttr.get([exports.SYMBOL, export])]),
            "tied_operands": ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), index) for index in tied]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, len(given), 0, 0]),
        }
        op = ir.Operation.create("flow.dispatch", [self._memory_type, *kinds.values()], given, attributes)
        updated, *results = op.results
        ir.Operation.create("util.global.store", [], [updated], {"global": ir.FlatSymbolRefAttr.get(_MEMORY)})
        return dict(zip(kinds, results, strict=True))


def _only(items: Mapping[int, ir.Value | ir.Type], words: Sequence[int]) -> dict[int, ir.Value | ir.Type]:
    return {word: items[word] for word in words if word in items}


def _load(name: str, kind: ir.Type, **attributes: ir.Attribute) -> ir.Value:
    attributes["global"] = ir.FlatSymbolRefAttr.get(name)
    return ir.Operation.create("util.global.load", [kind], attributes=attributes).result


def _differs(status: ir.Value, number: int) -> Tensor:
    return ~tosa.equal(Tensor(status), np.int32(number))
