"""A model as an MLIR module of TOSA ops."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from iree.compiler import ir
from numpy.typing import ArrayLike

from tosakit.compiler.tosa import Block, Op, Origin, Tensor, Variable
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.bounded import scope_with
from tosakit.compiler.tosa.core.traits import ACCESSES
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.compiler.tosa.lengths.boundary import Boundary
from tosakit.runtime.abi.metadata import METADATA_ATTRIBUTE, Metadata
from tosakit.runtime.abi.signature import LENGTHS_ATTRIBUTE, PADDING_ATTRIBUTE, Length, Place, Signature, TensorSpec
from tosakit.runtime.base.errors import BuildError, FileError


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # rules are Python callbacks, and compilation is in a child
    return context


class Function(Block):
    """A function of a module. Names and quantization are attributes of its arguments and results."""

    def __init__(self, operation: ir.Operation, module: ir.Module | None = None) -> None:
        super().__init__(operation.regions[0].blocks[0], module)
        self.operation = operation
        self._boundary: Boundary | None = None  # while it is being built

    @property
    def arguments(self) -> list[Tensor]:
        """While it is being built these are the model's inputs, whose shapes may vary. Later the lengths follow."""
        return self._boundary.inputs(super().arguments) if self._boundary else super().arguments

    @property
    def symbol(self) -> str:
        return str(self.operation.attributes["sym_name"].value)

    @property
    def is_public(self) -> bool:
        attributes = self.operation.attributes
        return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"

    @property
    def results(self) -> list[Tensor]:
        return Op(self.mlir.operations[len(self.mlir.operations) - 1], self._module).operands

    @property
    def signature(self) -> Signature:
        attributes = self.operation.attributes
        name = attributes["tosakit.name"].value if "tosakit.name" in attributes else self.symbol
        inputs = self._specs("arg_attrs", "input", super().arguments)
        outputs = self._specs("res_attrs", "output", self.results)
        try:
            fields = json.loads(attributes[LENGTHS_ATTRIBUTE].value) if LENGTHS_ATTRIBUTE in attributes else {}
            if PADDING_ATTRIBUTE in attributes:
                fields["padding"] = json.loads(attributes[PADDING_ATTRIBUTE].value)
            inputs = inputs[: len(inputs) - len(fields.get("lengths", ()))]
            outputs = outputs[: len(outputs) - len(fields.get("cuts", ()))]
            return Signature(self.symbol, name, inputs, outputs).varying(fields)
        except (AttributeError, TypeError, ValueError):
            raise FileError("the model's record of its lengths is damaged; import it again") from None

    def returns(self, results: Sequence[Tensor], specs: Sequence[TensorSpec] | None = None) -> None:
        """End a function under construction. `specs` name the results and give their outer dtypes."""
        boundary, self._boundary = self._boundary, None
        outputs = results
        results, cuts = boundary.results(outputs) if boundary else (outputs, ())
        values = [result.mlir for result in results]
        ir.Operation.create("func.return", operands=values)
        kind = ir.FunctionType.get([x.type for x in self.mlir.arguments], [value.type for value in values])
        self.operation.attributes["function_type"] = ir.TypeAttr.get(kind)
        if specs is not None:
            plain = Signature("", "", (), tuple(specs), cuts=cuts).plain
            self.operation.attributes["res_attrs"] = _spec_attributes(plain.outputs)
        if boundary and (boundary.count or cuts):
            lengths = boundary.lengths(outputs, has_state=any(op.name in ACCESSES for op in self.walk()))
            self._note_lengths(lengths, cuts)
            self.describe(self.signature)

    def describe(self, signature: Signature) -> None:
        """Take the names, outer dtypes, quantization and lengths of `signature`."""
        attributes, plain = self.operation.attributes, signature.plain
        with self.operation.context:
            attributes["tosakit.name"] = ir.StringAttr.get(signature.name)
            attributes["arg_attrs"] = _spec_attributes(plain.inputs)
            attributes["res_attrs"] = _spec_attributes(plain.outputs)
            if signature.lengths or signature.cuts:
                self._note_lengths(signature.lengths, signature.cuts)

    def _note_lengths(self, lengths: Sequence[Length], cuts: Sequence[Place]) -> None:
        self.operation.attributes[LENGTHS_ATTRIBUTE] = ir.StringAttr.get(json.dumps({"lengths": lengths, "cuts": cuts}))

    def _specs(self, key: str, stem: str, tensors: Sequence[Tensor]) -> tuple[TensorSpec, ...]:
        attributes = self.operation.attributes
        specs = []
        for position, tensor in enumerate(tensors):
            entries = attributes[key][position] if key in attributes else []
            fields = {entry.name: getattr(entry.attr, "value", None) for entry in entries}
            name = fields.get("tosakit.name") or fields.get("ml_program.identifier") or f"{stem}_{position}"
            dtype = np.dtype(f"u{tensor.dtype.itemsize}") if fields.get("tosakit.unsigned") else tensor.dtype
            scale, zero_point = fields.get("tosakit.scale"), fields.get("tosakit.zero_point") or 0
            metadata = Metadata.from_json(fields.get(METADATA_ATTRIBUTE))
            specs.append(TensorSpec(name, tensor.shape, dtype, scale, zero_point, metadata=metadata))
        return tuple(specs)


def _spec_attributes(specs: Sequence[TensorSpec]) -> ir.Attribute:
    def fields(spec: TensorSpec) -> dict[str, ir.Attribute]:
        entries = {"tosakit.name": ir.StringAttr.get(spec.name)}
        if spec.dtype.kind == "u":
            entries["tosakit.unsigned"] = ir.BoolAttr.get(True)
        if spec.scale is not None:
            entries["tosakit.scale"] = ir.FloatAttr.get_f64(spec.scale)
            entries["tosakit.zero_point"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), spec.zero_point)
        if spec.metadata:
            entries[METADATA_ATTRIBUTE] = ir.StringAttr.get(spec.metadata.to_json())
        return entries

    return ir.ArrayAttr.get([ir.DictAttr.get(fields(spec)) for spec in specs])


class Module:
    """A model in TOSA. Its first exported function is the one that runs by default."""

    def __init__(self, mlir: ir.Module | None = None) -> None:
        self.mlir = ir.Module.create(ir.Location.unknown(new_context())) if mlir is None else mlir

    @property
    def functions(self) -> list[Function]:
        ops = Block(self.mlir.body).ops
        return [Function(op.mlir, self.mlir) for op in ops if op.name == "func.func" and op.regions]

    @property
    def signatures(self) -> list[Signature]:
        return [function.signature for function in self.functions if function.is_public]

    @property
    def variables(self) -> dict[str, Array]:
        """The state, by name, with its initial values."""
        declared = (op.attrs for op in Block(self.mlir.body).ops if op.name == "tosa.variable")
        return {attrs["sym_name"]: attrs["initial_value"] for attrs in declared}

    def walk(self) -> Iterator[Op]:
        """Every op inside every function."""
        for function in self.functions:
            yield from function.walk()

    @contextmanager
    def function(
        self, name: str, inputs: Sequence[TensorSpec], lengths: Mapping[str, Shape] | None = None
    ) -> Iterator[Function]:
        """Add an exported function, and build inside it until `returns`. The first one's symbol is `main`.

        `lengths` has the shapes, with sizes from `sizes.named`, of the inputs that a call may make shorter.
        """
        boundary = Boundary(inputs, lengths or {})
        inputs = [*inputs, *[TensorSpec("", (1,), np.dtype(np.int32))] * boundary.count]
        with self.mlir.context, ir.Location.unknown():
            argument_types = [types.tensor_type(spec.shape, spec.dtype) for spec in inputs]
            attributes = {
                "sym_name": ir.StringAttr.get(self._fresh_symbol(name if self.functions else "main")),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get(argument_types, [])),
                "arg_attrs": _spec_attributes(inputs),
                "tosakit.name": ir.StringAttr.get(name),
            }
            at_end = ir.InsertionPoint(self.mlir.body)
            operation = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=at_end)
            with ir.InsertionPoint(ir.Block.create_at_start(operation.regions[0], argument_types)):
                function = Function(operation.operation, self.mlir)
                with scope_with(boundary.given(function.arguments)):
                    function._boundary = boundary
                    yield function

    def variable(self, name: str, initial: Array) -> Variable:
        """Declare state that starts as `initial`."""
        with self.mlir.context, ir.Location.unknown():
            variable = Variable(self._fresh_symbol(f"state_{name}"), initial.shape, types.signless(initial.dtype))
            sizes = np.array(initial.shape, np.int64)
            attributes = {
                "sym_name": ir.StringAttr.get(variable.name),
                "var_shape": ir.DenseElementsAttr.get(sizes, type=ir.IndexType.get(), shape=[sizes.size]),
                "type": ir.TypeAttr.get(types.element_type(variable.dtype)),
                "initial_value": types.to_elements(initial),
            }
            at_start = ir.InsertionPoint.at_block_begin(self.mlir.body)
            ir.Operation.create("tosa.variable", attributes=attributes, ip=at_start)
        return variable

    def clone(self) -> Module:
        """An independent copy that shares the storage of its weights."""
        with self.mlir.context:
            copy = ir.Module.create(self.mlir.operation.location)
            for name in self.mlir.operation.attributes:
                copy.operation.attributes[name] = self.mlir.operation.attributes[name]
            for operation in self.mlir.body.operations:
                operation.operation.clone(ip=ir.InsertionPoint(copy.body))
        return Module(copy)

    def verify(self) -> None:
        """Run MLIR's verifier."""
        try:
            self.mlir.operation.verify()
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            origin = Origin.of(ir.Location.from_attr(first.location.attr, self.mlir.context))  # which learns its kind
            raise BuildError(f"invalid TOSA from {origin}: {first.message}") from None

    def save(self, path: str | os.PathLike[str], *, generic: bool = False) -> None:
        """Write MLIR text (`.mlir`), MLIR bytecode (`.mlirbc`) or TOSA's flatbuffer (`.tosa`).

        `generic` text does without the dialect's own syntax, so that tools built on another LLVM can read it.
        """
        self.verify()
        from tosakit.compiler.formats import saving  # which stands on this module

        saving.write(self.clone().mlir, self.signatures, path, generic)

    def bytecode(self) -> bytes:
        buffer = io.BytesIO()
        self.mlir.operation.write_bytecode(buffer)
        return buffer.getvalue()

    def __str__(self) -> str:
        return str(self.mlir.operation.get_asm())

    def _fresh_symbol(self, name: str) -> str:
        """A symbol that is safe in IREE whatever characters the model's name holds."""
        stem = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_") or "unnamed"
        taken = ir.SymbolTable(self.mlir.operation)
        candidates = (stem if count == 0 else f"{stem}_{count}" for count in range(1 << 30))
        return next(symbol for symbol in candidates if symbol not in taken)


def build(body: Callable[..., Tensor | Sequence[Tensor]], *examples: ArrayLike) -> Module:
    """A module from a function of tensors, whose inputs `x0`, `x1`, ... have the shapes and dtypes of `examples`."""
    arrays = [np.asarray(example) for example in examples]
    module = Module()
    with module.function("main", [TensorSpec(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]) as function:
        answer = body(*function.arguments)
        results = answer if isinstance(answer, Sequence) else [answer]
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise BuildError(f"the function given to `build` must return a tensor or a list of them, not {answer!r}")
        function.returns(results)
    module.verify()
    return module
