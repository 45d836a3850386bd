"""The loop that lowers a model's ops in order. It sets locations, checks results and names the op that fails."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np

from tosakit.compiler.frontends.options import Tap
from tosakit.compiler.frontends.tflite import values
from tosakit.compiler.frontends.tflite.entry_points import EntryPoint
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET, Model, Operator, Subgraph, TensorInfo
from tosakit.compiler.frontends.tflite.node import Node, check_shape
from tosakit.compiler.frontends.tflite.registry import Lowerings
from tosakit.compiler.frontends.tflite.state import State
from tosakit.compiler.frontends.tflite.structure import reachable
from tosakit.compiler.frontends.tflite.values import Complex, Ragged, Resource, Value, settled
from tosakit.compiler.tosa import Origin, Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, FileError, UnsupportedError

_NOT_NUMERIC = ("uint16", "uint32", "uint64", "complex64", "complex128", "resource")
_DATA_DEPENDENT = {"EMBEDDING_LOOKUP_SPARSE", "SKIP_GRAM"}
_LAYERS_LISTED = 3


class Importer:
    def __init__(self, model: Model, lowerings: Lowerings) -> None:
        self.module = Module()
        self.state = State(self.module)
        self._model = model
        self._lowerings = lowerings
        self._indices = count()

    def refuse_unknown_ops(self, entries: Sequence[EntryPoint]) -> None:
        """One error for all of them, so that nobody has to find them one at a time."""
        layers = defaultdict(list)
        for index in reachable(self._model, [entry.subgraph for entry in entries]):
            subgraph = self._model.subgraphs[index]
            for operator in subgraph.operators:
                if (operator.name, operator.is_custom) not in self._lowerings:
                    layers[operator.name, operator.is_custom].append(subgraph.layer_name(operator))
        if layers:
            raise UnsupportedError(_describe_unknown(layers))

    def export(self, entry: EntryPoint, *, tapped: bool = False) -> list[Tap]:
        """Add the entry point's function. If `tapped`, it also returns the result of every op."""
        subgraph = self._model.subgraphs[entry.subgraph]
        infos = [subgraph.tensors[index] for index in subgraph.inputs]
        metadata = defaultdict(Metadata, {} if entry.subgraph else self._model.metadata)
        inputs = list(map(_spec, entry.input_names, infos, entry.input_shapes, (metadata[i] for i in subgraph.inputs)))
        with self.module.function(entry.name, inputs, entry.lengths) as function:
            arguments = list(map(_across_boundary, function.arguments, inputs, infos))
            for argument, info in zip(arguments, infos, strict=True):
                _note_scale(argument, info)
            results, computed = self._run(subgraph, arguments)
            outputs = list(zip(entry.output_names, subgraph.outputs, results, strict=True))
            taps = []
            for origin, index, value in computed if tapped else []:
                if isinstance(value, Tensor) and value.size and subgraph.tensors[index].decode is None:
                    taps.append(Tap(str(index), origin))
                    outputs.append((f"tap_{len(taps)}", index, value))
            tensors, specs = [], []
            for name, index, value in outputs:
                info = subgraph.tensors[index]
                if not isinstance(value, Tensor):
                    raise UnsupportedError(f"output {name!r} has the type {info.type}, which cannot be returned")
                specs.append(_spec(name, info, sizes.bounds(value.shape), metadata[index]))
                tensors.append(_across_boundary(value, specs[-1], info))
            with Origin("outputs", "OUTPUT", next(self._indices)).location():
                function.returns(tensors, specs)
        return taps

    def subgraph(self, index: int) -> Subgraph:
        return self._model.subgraphs[index]

    def call(self, subgraph: int, arguments: Sequence[Value]) -> list[Value]:
        callee = self._model.subgraphs[subgraph]
        if len(arguments) != len(callee.inputs):
            raise FileError(f"subgraph {subgraph} takes {len(callee.inputs)} inputs, but is given {len(arguments)}")
        for index, argument in zip(callee.inputs, arguments, strict=True):
            _check(argument, callee.tensors[index])
        return self._run(callee, arguments)[0]

    def _run(
        self, subgraph: Subgraph, arguments: Sequence[Value]
    ) -> tuple[list[Value], list[tuple[Origin, int, Value]]]:
        """The subgraph's outputs, and every result on the way with its op and its tensor's index."""
        known = dict(zip(subgraph.inputs, arguments, strict=True))
        computed = []
        for operator in subgraph.operators:
            origin = Origin(subgraph.layer_name(operator), operator.name, next(self._indices))
            if origin.index > limits.MAX_OPS:
                raise UnsupportedError(f"its loops unroll to more than the limit of {limits.MAX_OPS:,} ops")
            try:
                with origin.location():
                    inputs = [
                        None if i < 0 else self._value(subgraph.tensors[i], known.get(i)) for i in operator.inputs
                    ]
                    results = self._lower(operator, subgraph, inputs)
            except (FileError, UnsupportedError) as error:
                kind = FileError if isinstance(error, FileError) else UnsupportedError
                raise kind(f"{origin}: {error}") from None
            except BuildError as error:
                raise UnsupportedError(f"{origin}: its inputs or options do not fit it ({error})") from error
            except MemoryError:
                raise UnsupportedError(f"{origin}: there is not enough memory to work out its constants") from None
            except Exception as error:
                error.add_note(f"tosakit was importing {origin}")
                raise
            known.update(zip(operator.outputs, results, strict=True))
            computed += [(origin, index, known[index]) for index in operator.outputs]
        return [settled(self._value(subgraph.tensors[i], known.get(i))) for i in subgraph.outputs], computed

    def _value(self, info: TensorInfo, computed: Value | None) -> Value:
        if computed is not None:
            return computed
        if 0 in info.shape:
            return values.constant(np.zeros(info.shape, info.source_dtype))
        if info.is_variable:
            return self.state.tensor(info).read()
        if info.data is None:
            raise FileError(f"tensor {info.name!r} has no data, and no op computes it; were the weights stripped?")
        return values.constant(info.data)

    def _lower(self, operator: Operator, subgraph: Subgraph, inputs: Sequence[Value | None]) -> list[Value]:
        lowering = self._lowerings[operator.name, operator.is_custom]
        if lowering.types == "moved" and any(isinstance(value, Complex) for value in inputs):
            real = self._lower(operator, subgraph, [x.real if isinstance(x, Complex) else x for x in inputs])
            imag = self._lower(operator, subgraph, [x.imag if isinstance(x, Complex) else x for x in inputs])
            return [
                Complex(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) and "complex" in info.type else a
                for a, b, info in zip(real, imag, (subgraph.tensors[i] for i in operator.outputs), strict=True)
            ]
        node = Node(operator, subgraph, inputs, self)
        for info in (*node.input_infos, *node.outputs):
            if lowering.types == "numeric" and info is not None and info.type in _NOT_NUMERIC:
                raise UnsupportedError(f"tensors of type {info.type} are not supported here")
        with np.errstate(all="ignore"):  # real files have scales of zero
            returned = lowering.function(node)
        node.refuse_unread(lowering.ignores)
        results = list(returned) if isinstance(returned, Sequence) else [returned]
        if len(results) != len(node.outputs):
            raise FileError(f"it gives {len(results)} results, but the file lists {len(node.outputs)}")
        for result, info in zip(results, node.outputs, strict=True):
            _check(result, info)
            if result not in inputs:
                _note_scale(result, info)
            if info.is_variable and isinstance(result, Tensor):
                self.state.tensor(info).write(result)
        return results


def _check(value: Value, info: TensorInfo) -> None:
    tensor = value.real if isinstance(value, Complex) else value.source if isinstance(value, Ragged) else value
    if isinstance(tensor, Resource) and info.type == "resource":
        return
    if not isinstance(tensor, Tensor) or tensor.dtype != info.dtype:
        raise UnsupportedError(f"tensor {info.name!r} is declared as {info.type}, but comes out as {value}")
    check_shape(tensor.shape)


def _note_scale(value: Value, info: TensorInfo) -> None:
    """For passes and partitioning, which see only the TOSA."""
    quantization = info.quantization
    if isinstance(value, Tensor) and value.dtype.kind == "i" and quantization and not quantization.per_channel:
        value.quantized_as(quantization.scale, quantization.zero_point)


def _spec(name: str, info: TensorInfo, shape: Sequence[int], metadata: Metadata) -> TensorSpec:
    dtype, quantization = info.source_dtype, info.quantization
    if dtype.name != info.type or dtype.kind == "c":
        raise UnsupportedError(f"{name!r} has the type {info.type}, which cannot be an input or an output")
    if 0 in shape:
        raise UnsupportedError(f"{name!r} has the shape {list(shape)}, and an input or an output cannot be empty")
    if quantization is None or quantization.per_channel:
        return TensorSpec(name, tuple(shape), dtype, metadata=metadata)
    zero_point = quantization.zero_point + UINT8_OFFSET * (info.type == "uint8")
    return TensorSpec(name, tuple(shape), dtype, quantization.scale, zero_point, metadata=metadata)


def _across_boundary(x: Tensor, spec: TensorSpec, info: TensorInfo) -> Tensor:
    if info.type != "uint8":
        return x
    with Origin(spec.name).location():
        return values.flip_unsigned(x)


def _describe_unknown(layers: dict[tuple[str, bool], list[str]]) -> str:
    names = [name for name, _ in layers]
    if "edgetpu-custom-op" in names:
        return "it is compiled for the Edge TPU (edgetpu-custom-op); use the .tflite that edgetpu_compiler was given"
    lines = [f"the model has {len(layers)} unsupported op{'s' * (len(layers) > 1)}:"]
    for (name, is_custom), where in layers.items():
        listed = ", ".join(map(repr, where[:_LAYERS_LISTED])) + ", ..." * (len(where) > _LAYERS_LISTED)
        lines.append(f"  {name}{' (custom)' * is_custom} x{len(where)}, in {listed}")
    if any(name.startswith("Flex") for name in names):
        lines.append("Flex ops need TensorFlow at run time; convert the model without SELECT_TF_OPS.")
    if not _DATA_DEPENDENT.isdisjoint(names):
        sized = " and ".join(sorted(_DATA_DEPENDENT.intersection(names)))
        lines.append(f"The output size of {sized} depends on the data, and has no bound.")
    if any(is_custom for _, is_custom in layers):
        lines.append("You can lower a custom op yourself with @tosakit.custom_op; see docs/ops.md.")
    return "\n".join([*lines, "`tosakit ops` lists the supported ops."])
