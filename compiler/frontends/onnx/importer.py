"""From a model to a module: what is missing, the signature, and the taps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx

from tosakit.compiler.frameworks.onnx import inputs
from tosakit.compiler.frameworks.onnx.reading import Model, dtype_of, text
from tosakit.compiler.frontends.onnx import custom, definitions
from tosakit.compiler.frontends.onnx.definitions import NEWEST_OPSET, OLDEST_OPSET, Definition
from tosakit.compiler.frontends.onnx.graphs import Graph, Operator, domain_of
from tosakit.compiler.frontends.onnx.registry import MissingOpError
from tosakit.compiler.frontends.onnx.scopes import Context, Scope
from tosakit.compiler.frontends.onnx.values import Item, Value, container
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.frontends.tidying import tidy
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UnsupportedError, UsageError

_LAYERS_LISTED = 3


class Importer:
    def __init__(self, model: Model, options: ImportOptions) -> None:
        self._proto, self._options = model.proto.graph, options
        self._opsets = definitions.opsets_of(model.proto)
        self._graph = Graph.of(self._proto, model)
        functions = {
            ("::".join(filter(None, [domain_of(each), text(each.name)])), text(each.overload)): Definition.of(
                each, model
            )
            for each in model.proto.functions
        }
        lowerings = {name: custom.lowering(function) for name, function in options.custom_ops.items()}
        self._context = Context(model, functions, lowerings, options.input_shapes)

    def export(self, *, tapped: bool) -> tuple[Module, list[Tap]]:
        """If `tapped`, the function also returns the result of every op."""
        operators, missing = self._survey()
        if not set(missing).isdisjoint(self._graph.operators):
            raise UnsupportedError(_listed(missing))
        self._refuse_unknown_names(operators)
        try:
            return self._function(tapped=tapped)
        except MissingOpError as error:  # those of a branch that cannot be taken do no harm
            raise UnsupportedError(_listed(missing) if missing else str(error)) from None

    def _function(self, *, tapped: bool) -> tuple[Module, list[Tap]]:
        specs = inputs.input_specs(self._proto, self._options.example_inputs, self._options.input_shapes)
        module = self._context.module
        with module.function("main", list(map(_plain, specs)), self._options.lengths) as function:
            scope = Scope(self._context, self._graph, self._opsets, {})
            for spec, bits in zip(specs, function.arguments, strict=True):
                with Origin(spec.name).location():
                    scope.known[spec.name] = Value.from_bits(bits, spec.dtype)
            results = zip(self._proto.output, scope.run(), strict=True)
            outputs = [named for declared, result in results for named in _flattened(declared, result)]
            if not outputs:
                raise UnsupportedError("it has no output, so there is nothing to compute")
            taps = []
            for name, origin in scope.origins.items() if tapped else ():
                value = scope.known.get(name) if name else None
                if isinstance(value, Value) and value.held.constant is None and value.dtype == container(value.dtype):
                    taps.append(Tap(name, origin))
                    outputs.append((f"tap_{len(taps)}", value))
            with Origin("outputs", "OUTPUT", next(self._context.indices)).location():
                specs = [_plain(TensorSpec(name, sizes.bounds(value.shape), value.dtype)) for name, value in outputs]
                function.returns([value.bits for _, value in outputs], specs)
        tidy(function)
        module.verify()
        return module, taps

    def _survey(self) -> tuple[list[Operator], list[Operator]]:
        """Every op, and those that are missing."""
        found, missing = [], []
        pending: list[tuple[Graph, Mapping[str, int]]] = [(self._graph, self._opsets)]
        for graph, opsets in pending:
            for operator in graph.walk():
                if not definitions.is_known_version(operator, opsets):
                    raise UnsupportedError(
                        f"its opset is {opsets['']}, and those from {OLDEST_OPSET} to {NEWEST_OPSET} are supported; "
                        "export it for one of them, or convert it with onnx.version_converter"
                    )
                found.append(operator)
                meaning = self._context.meaning(operator)
                if isinstance(meaning, Definition) and all(meaning.graph is not seen for seen, _ in pending):
                    pending.append((meaning.graph, {**opsets, **meaning.opsets}))
                elif not meaning and not definitions.is_defined(definitions.schema_of(operator, opsets)):
                    missing.append(operator)
        return found, missing

    def _refuse_unknown_names(self, operators: Sequence[Operator]) -> None:
        names = list(inputs.inputs_of(self._proto))
        sized = {name for op in operators if op.kind in ("Range", "Loop") for name in op.outputs}
        if unknown := [name for name in self._options.input_shapes if name not in names and name not in sized]:
            raise UsageError(f"the model has no input {unknown[0]!r}; it has {', '.join(map(repr, names)) or 'none'}")


def _listed(missing: Sequence[Operator]) -> str:
    """One error for all of them, so that nobody has to find them one at a time."""
    layers = defaultdict(list)
    for operator in missing:
        layers[operator.name].append(operator.layer)
    lines = [f"the model has {len(layers)} unsupported op{'s' * (len(layers) > 1)}:"]
    for name, where in layers.items():
        listed = ", ".join(map(repr, where[:_LAYERS_LISTED])) + ", ..." * (len(where) > _LAYERS_LISTED)
        lines.append(f"  {name} x{len(where)}, in {listed}")
    if any(name.startswith("com.microsoft.nchwc") for name in layers):
        lines.append("ONNX Runtime optimized it for one CPU; use the model from before that step.")
    return "\n".join([*lines, "You can lower an op with @tosakit.custom_op; see docs/onnx.md."])


def _flattened(declared: onnx.ValueInfoProto, result: Item) -> Iterator[tuple[str, Value]]:
    """Each tensor of a sequence is an output of its own."""
    name, code = text(declared.name), declared.type.tensor_type.elem_type
    if result is None:
        raise UnsupportedError(f"the output {name!r} is an optional without a value")
    if isinstance(result, tuple):
        yield from ((f"{name}_{position}", value) for position, value in enumerate(result))
    elif code and dtype_of(code) != result.dtype:
        raise FileError(f"the output {name!r} is declared as {dtype_of(code)}, but comes out as {result.dtype}")
    else:
        yield name, result


def _plain(spec: TensorSpec) -> TensorSpec:
    if spec.dtype != container(spec.dtype):
        raise UnsupportedError(f"{spec.name!r} is of {spec.dtype}, which cannot be an input or an output; add a Cast")
    if 0 in spec.shape:
        raise UnsupportedError(f"{spec.name!r} has the shape {list(spec.shape)}, and an output cannot always be empty")
    return spec
