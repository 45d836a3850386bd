"""Parsed ops from any producer, rebuilt as the module that the builder would have made.

Shapes become static, types signless and weights dense. Calls are inlined, and regions take what they use as arguments.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.formats import interface, upgrade
from tosakit.compiler.formats.flatbuffer import message_of_check
from tosakit.compiler.formats.interface import SourceFunction
from tosakit.compiler.formats.parsing import PARSED_FILE
from tosakit.compiler.formats.saving import stamp
from tosakit.compiler.formats.syntax import OPAQUE_DIALECT
from tosakit.compiler.formats.values import Constants, Declared
from tosakit.compiler.tosa import Block, Op, Tensor, Variable
from tosakit.compiler.tosa.core import merge, notes, types
from tosakit.compiler.tosa.core.attributes import to_python
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.ops.control import captured_by
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, Error, FileError, UnsupportedError, UsageError

Scope = dict[ir.Value, Tensor]

# What other producers mix into TOSA, by the TOSA op that does the same.
_SYNONYMS = {
    "arith.constant": "tosa.const",
    "func.return": "tosa.yield",
    "ml_program.global": "tosa.variable",
    "ml_program.global_load": "tosa.variable_read",
    "ml_program.global_load_const": "tosa.variable_read",
    "ml_program.global_store": "tosa.variable_write",
    "tosa.variable.read": "tosa.variable_read",
    "tosa.variable.write": "tosa.variable_write",
    "builtin.unrealized_conversion_cast": "tensor.cast",
    "quant.scast": "tensor.cast",
}
# What Python raises when an op lacks an operand or an attribute, or has one of another kind.
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RuntimeError, ir.MLIRError)
_MAX_OPS = 10 * limits.MAX_OPS  # a source op becomes several TOSA ops, with their constants


class _OpError(Exception):
    """An error that already names its op, on its way out through the ops around it."""


def rebuild(source: ir.Module, file: str, input_shapes: Mapping[str, Sequence[int]], signature: str | None) -> Module:
    try:
        with source.context, np.errstate(divide="raise", over="ignore"):
            return _Importer(source, file).run(input_shapes, signature)
    except _OpError as error:
        raise error.args[0] from None
    except RecursionError:
        raise UnsupportedError("its loops and conditionals are nested too deeply") from None
    except _MALFORMED as error:
        raise FileError(f"a function or a variable is malformed ({error})") from None
    finally:
        source.context.allow_unregistered_dialects = False


def _name(op: Op) -> str:
    name = op.name.replace(f"{OPAQUE_DIALECT}.", "tosa.", 1)
    return _SYNONYMS.get(name, name)


def _attrs(op: Op) -> dict[str, Any]:
    """The op's own attributes. Those with a dialect's prefix are notes that do not change its meaning."""
    attributes = op.mlir.attributes
    return {key: to_python(attributes[key]) for key in attributes if "." not in key and not key.startswith("_")}


def _copy_notes(source: ir.Operation, target: ir.Operation) -> None:
    for key in source.attributes:
        if key.startswith("tosakit.") and key not in (stamp.ATTRIBUTE, "tosakit.name"):
            target.attributes[key] = source.attributes[key]


class _Importer:
    def __init__(self, source: ir.Module, file: str) -> None:
        self._source, self._file = source, file
        self._top_level = Block(source.body).ops
        functions = [SourceFunction(op.mlir) for op in self._top_level if op.name == "func.func" and op.regions]
        self._functions = {function.symbol: function for function in functions}
        self._ours = stamp.ATTRIBUTE in source.operation.attributes
        self._constants = Constants(source)
        self._module = Module(ir.Module.create(ir.Location.unknown()))
        self._variables: dict[str, Variable] = {}
        self._calling: list[str] = []
        self._op_count = 0
        self._inner_ops = [op for function in functions for op in Block(function.body).walk()]
        self._indices = itertools.count(max((op.origin.index for op in self._inner_ops), default=-1) + 1)
        self._structure = {
            "func.call": self._call,
            "tensor.cast": self._retype,
            "tosa.cond_if": self._cond_if,
            "tosa.const": self._const,
            "tosa.const_shape": self._const_shape,
            "tosa.identity": self._identity,
            "tosa.variable_read": self._read,
            "tosa.variable_write": self._write,
            "tosa.while_loop": self._while_loop,
        }

    def run(self, input_shapes: Mapping[str, Sequence[int]], signature: str | None) -> Module:
        self._refuse_unknown_ops()
        called = {_attrs(op)["callee"] for op in self._inner_ops if op.name == "func.call"}
        entries = interface.exported(list(self._functions.values()), called, signature)
        names = [port.name for entry in entries for port in entry.inputs]
        if unknown := [name for name in input_shapes if name not in names]:
            raise UsageError(f"it has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, names))}")
        for op in reversed(self._top_level):  # each declaration goes in front of the others
            if _name(op) == "tosa.variable":
                self._declare(op)
        for position, entry in enumerate(entries):
            with self._module.function(
                entry.name, [port.input_spec(input_shapes) for port in entry.inputs]
            ) as function:
                if any(other.name == entry.name for other in entries[:position]):  # the symbol tells its size
                    merge.rename(self._module, function, entry.symbol)
                _copy_notes(entry.operation, function.operation)
                results = self._block(entry.body, function.arguments, {})
                function.returns(results, [port.spec(y.shape) for port, y in zip(entry.outputs, results, strict=True)])
        _copy_notes(self._source.operation, self._module.mlir.operation)
        for op in list(self._module.walk()):
            if op.name == "tosa.const" and not op.result.users:  # a shape or a permutation that is now elsewhere
                op.mlir.erase()
        return self._module

    def _refuse_unknown_ops(self) -> None:
        def known(name: str) -> bool:
            return name in self._structure or name == "tosa.yield" or (name[:5] == "tosa." and upgrade.knows(name[5:]))

        unknown = [op for op in self._inner_ops if not known(_name(op))]
        unknown += [op for op in self._top_level if _name(op) not in ("func.func", "tosa.variable")]
        if unknown:
            firsts = {_name(op): op for op in reversed(unknown)}
            counts = Counter(map(_name, unknown))
            lines = [f"  {name} × {count}, first {self._place(firsts[name])}" for name, count in counts.items()]
            advice = "Lower them to TOSA first, or give tosakit the source model."
            raise UnsupportedError("\n".join(["it has ops that are not TOSA 1.0:", *lines, advice]))

    def _place(self, op: Op) -> str:
        origin = op.origin
        if origin.file == PARSED_FILE and origin.line:
            return f"on line {origin.line}"
        return f"in layer {origin.layer!r}" if origin.layer else "in an unnamed layer"

    def _location(self, op: Op) -> ir.Location:
        """An op with no source op behind it is its own source op."""
        origin = op.origin
        if origin.index >= 0 or (self._ours and origin.file != PARSED_FILE):
            return op.mlir.location
        file = (self._file if origin.line else "") if origin.file == PARSED_FILE else origin.file
        return replace(origin, op=_name(op), index=next(self._indices), file=file).location()

    @contextmanager
    def _blamed_on(self, op: Op) -> Iterator[None]:
        try:
            yield
        except (Error, *_MALFORMED) as error:
            kind = type(error) if isinstance(error, Error) and not isinstance(error, BuildError) else FileError
            cause = str(error) if isinstance(error, Error) else _describe_malformed(op)
            raise _OpError(kind(f"{_name(op)} {self._place(op)}: {cause}")) from None

    def _block(self, block: ir.Block, arguments: Sequence[Tensor], outer: Scope) -> list[Tensor]:
        scope = outer | dict(zip(block.arguments, arguments, strict=True))
        ops = Block(block).ops
        self._op_count += len(ops)
        if self._op_count > _MAX_OPS:
            raise UnsupportedError(f"with its calls inlined, the module is over the limit of {_MAX_OPS:,} ops")
        for op in ops:
            with self._blamed_on(op), self._location(op):
                name, operands = _name(op), [scope[value] for value in op.mlir.operands]
                if name == "tosa.yield":
                    return operands
                results = self._structure.get(name, self._compute)(op, operands, scope)
                for value, result in zip(op.mlir.results, results, strict=True):
                    declared = Declared.of(value.type)
                    if not declared.admits(result.shape) or declared.dtype != result.dtype:
                        raise BuildError(f"its result is declared as {declared}, but its operands give {result}")
                    limits.check_shape(result.shape)
                    scope[value] = result
                    if self._ours and result.producer:
                        notes.hand_on(value, result.mlir)
        return []

    def _compute(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        name = _name(op).removeprefix("tosa.")
        kinds = [[Declared.of(value.type) for value in side] for side in (op.mlir.operands, op.mlir.results)]
        return upgrade.build(upgrade.Draft(name, operands, _attrs(op), *kinds))

    def _const(self, op: Op, *_: Any) -> list[Tensor]:
        attrs = _attrs(op)
        elements = attrs["values" if "values" in attrs else "value"]
        declared = Declared.of(elements.type)
        kind = (declared.static_shape(), declared.dtype)
        if not isinstance(elements, ir.DenseElementsAttr) or elements.type != types.tensor_type(*kind):
            elements = types.to_elements(self._constants.array(elements))
        return create("const", [], [kind], values=elements).results

    def _const_shape(self, op: Op, *_: Any) -> list[Tensor]:
        (elements,) = _attrs(op).values()
        return [Tensor(self._constants.array(elements).astype(np.int64, casting="safe"))]

    def _identity(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        if (message := message_of_check(op)) is None:
            return self._compute(op, operands, scope)
        return [checks.require(operands[0], operands[0], message)]

    def _retype(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        return operands

    def _call(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        callee = _attrs(op)["callee"]
        if callee in self._calling or callee not in self._functions:
            raise UnsupportedError(f"{callee!r} {'calls itself' if callee in self._calling else 'has no body'}")
        if len(self._calling) >= limits.MAX_NESTING:
            raise UnsupportedError(f"calls are nested deeper than the limit of {limits.MAX_NESTING}")
        self._calling.append(callee)
        results = self._block(self._functions[callee].body, operands, {})
        self._calling.pop()
        return results

    def _declare(self, op: Op) -> None:
        attrs = _attrs(op)
        name = attrs.get("sym_name") or attrs["name"]
        if (elements := attrs.get("initial_value", attrs.get("value"))) is not None:
            initial = self._constants.array(elements)
        elif "var_shape" in attrs:
            initial = tosa.full(self._constants.array(attrs["var_shape"]).tolist(), 0, attrs["type"]).numpy()
        else:
            declared = Declared.of(attrs["type"].value)
            initial = tosa.full(declared.static_shape(), 0, declared.dtype).numpy()
        limits.check_shape(initial.shape)
        self._variables[name] = self._module.variable(name.removeprefix("state_"), initial)
        _copy_notes(op.mlir, ir.SymbolTable(self._module.mlir.operation)[self._variables[name].name])

    def _variable(self, op: Op) -> Variable:
        (name,) = _attrs(op).values()
        if name not in self._variables:
            raise FileError(f"the variable {name!r} is not declared")
        return self._variables[name]

    def _read(self, op: Op, *_: Any) -> list[Tensor]:
        return [self._variable(op).read()]

    def _write(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        self._variable(op).write(*operands)
        return []

    def _regions(self, op: Op, inputs: list[Tensor], scope: Scope) -> tuple[list[Any], list[Tensor]]:
        """Each region as a function of `inputs` and of the outer tensors that it uses, and those tensors."""
        outer = {value: scope[value] for value in captured_by(op)}
        constants = {value: Tensor(x.numpy()) for value, x in outer.items() if x.constant is not None}
        passed = [value for value in outer if value not in constants]

        def region(block: Block) -> Any:
            def body(*arguments: Tensor) -> list[Tensor]:
                visible = constants | dict(zip(passed, arguments[len(inputs) :], strict=True))
                own = arguments[: len(inputs)] if block.mlir.arguments else []
                return self._block(block.mlir, own, visible)

            return body

        return [region(block) for block in op.regions], [outer[value] for value in passed]

    def _cond_if(self, op: Op, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        condition, *inputs = operands
        (then, otherwise), outer = self._regions(op, inputs, scope)
        return tosa.cond_if(condition, then, otherwise, inputs + outer)

    def _while_loop(self, op: Op, carried: list[Tensor], scope: Scope) -> list[Tensor]:
        (condition, body), outer = self._regions(op, carried, scope)
        count = len(carried)
        results = tosa.while_loop(lambda *xs: condition(*xs)[0], lambda *xs: [*body(*xs), *xs[count:]], carried + outer)
        return results[:count]


def _describe_malformed(op: Op) -> str:
    operands = ", ".join(str(value.type) for value in op.mlir.operands) or "no operands"
    attributes = ", ".join(op.mlir.attributes) or "no attributes"
    return f"no version of TOSA has this op with these values for {attributes}, on {operands}"
