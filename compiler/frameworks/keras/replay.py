"""A traced function built again op by op, which reaches what a SavedModel or a loop holds too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tosakit.compiler.frameworks.keras import framework

# Given an op of the new graph, it returns tensors to use in place of the op's results, or None.
Edit: TypeAlias = Callable[[Any], Sequence[Any] | None]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_ONE_FEWER_INPUT = ("If", "StatelessIf", "Case", "StatelessCase")  # their functions do not take the condition
_KEPT = "tosakit_kept"  # a collection of the graph that is being built
_STALE_ATTRIBUTES = ("_output_shapes", "_class")


def replay(
    function: Any, edit: Edit = lambda op: None, *, inputs: Sequence[Any] = (), outputs: Sequence[Any] | None = None
) -> Any:
    """A concrete function with its calls inlined.

    `inputs` are tensors of `function` that become further arguments, and `outputs` those to return instead.
    """
    tf, _ = framework.load()
    graph, captured = function.graph, list(function.captured_inputs)
    arguments = [*graph.inputs[: len(graph.inputs) - len(captured)], *inputs]

    def flat(*tensors: Any) -> list[Any]:
        new = tf.compat.v1.get_default_graph()
        for variable in function.variables:
            new.watch_variable(variable)
        known = dict(
            zip(map(_key, [*arguments, *graph.internal_captures]), [*tensors, *map(new.capture, captured)], strict=True)
        )
        return _after_kept(_copy(graph, known, edit, graph.outputs if outputs is None else outputs))

    specs = [tf.TensorSpec(x.shape, x.dtype, f"input_{position}") for position, x in enumerate(arguments)]
    with framework.quiet():
        return tf.function(flat, autograph=False).get_concrete_function(*specs)


def keep(zero: Any) -> None:
    """For an edit. The function's results are made to depend on this zero, so that what computes it is not dropped."""
    zero.graph.add_to_collection(_KEPT, zero)


def _after_kept(results: list[Any]) -> list[Any]:
    """Floats take the dependency if there are any, since integers may be sizes that have to stay known."""
    tf, _ = framework.load()
    graph = tf.compat.v1.get_default_graph()
    zeros = [zero for zero in graph.get_collection(_KEPT) if zero.graph is graph]

    def is_computed(y: Any) -> bool:
        return is_computed(y.op.inputs[0]) if y.op.type == "Identity" else y.op.type != "Placeholder"

    if not zeros:
        return results
    zero, has_floats = tf.add_n(zeros), any(y.dtype.is_floating and is_computed(y) for y in results)

    def tied(y: Any) -> Any:
        if (y.dtype.is_floating and is_computed(y)) if has_floats else (y.dtype.is_floating or y.dtype.is_integer):
            return y - tf.cast(zero, y.dtype)
        return y & tf.equal(zero, 0) if y.dtype.is_bool and not has_floats else y

    return list(map(tied, results))


def dependent_on_inputs(function: Any) -> list[Any]:
    """Those tensors, the inputs among them, in the order of their ops."""
    graph = function.graph
    found = {_key(x): x for x in graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]}
    for op in graph.get_operations():
        if any(_key(x) in found for x in op.inputs):
            found.update((_key(y), y) for y in op.outputs)
    return list(found.values())


def _key(tensor: Any) -> str:
    return str(tensor.name)


def _copy(graph: Any, known: dict[str, Any], edit: Edit, outputs: Sequence[Any]) -> list[Any]:
    tf, _ = framework.load()
    for op in graph.get_operations():
        if op.type == "NoOp" or (op.outputs and all(_key(y) in known for y in op.outputs)):
            continue  # the new function orders its own effects
        inputs = [known[_key(x)] for x in op.inputs]
        if op.type in _CALLS:
            results = _inline(_callee(op, op.get_attr("f").name, [x.shape for x in inputs]), inputs, edit)
        else:
            new = _copy_op(op, inputs, edit)
            with tf.name_scope(f"{new.name}/"):
                results = list(edit(new) or new.outputs)
        known.update(zip(map(_key, op.outputs), results, strict=True))
    return [known[_key(y)] for y in outputs]


def _inline(graph: Any, inputs: Sequence[Any], edit: Edit) -> list[Any]:
    return _copy(graph, dict(zip(map(_key, graph.inputs), inputs, strict=True)), edit, graph.outputs)


def _callee(op: Any, name: str, shapes: Sequence[Any]) -> Any:
    """The graph of a function that `op` calls, on inputs of these shapes."""
    from tensorflow.python.ops import control_flow_util_v2

    return control_flow_util_v2.get_func_graph(op, shapes, name)


def _copy_op(op: Any, inputs: list[Any], edit: Edit) -> Any:
    tf, _ = framework.load()
    graph, passed = tf.compat.v1.get_default_graph(), inputs[op.type in _ONE_FEWER_INPUT :]
    attributes = {key: value for key, value in op.node_def.attr.items() if key not in _STALE_ATTRIBUTES}
    shapes = [x.shape for x in passed]
    if op.type in _LOOPS:
        shapes = _loop_shapes(op, inputs)
        attributes["output_shapes"] = tf.compat.v1.AttrValue(list={"shape": [shape.as_proto() for shape in shapes]})
    for value in attributes.values():
        for named in [value.func] if value.HasField("func") else value.list.func:
            function = _copy_function(op, named.name, passed, shapes, edit)
            function.add_to_graph(graph)
            named.name = function.name.decode()
    new = graph.create_op(op.type, inputs, name=op.name, attrs=attributes)
    for position, (old, y) in enumerate(zip(op.outputs, new.outputs, strict=True)):
        y.set_shape(old.shape)
        _inherit_handle(y, inputs[position] if op.type in _LOOPS else old)
    return new


def _loop_shapes(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Those that hold on every turn. A SavedModel's loop leaves the batch open, which the converter cannot take."""
    given, recorded = [x.shape for x in inputs], [y.shape for y in op.outputs]
    if all(shape.is_fully_defined() for shape in recorded):
        return recorded
    body = _copy_function(op, op.get_attr("body").name, inputs, given, lambda op: None)
    return given if [y.shape for y in body.outputs] == given else recorded


def _copy_function(op: Any, name: str, inputs: Sequence[Any], shapes: Sequence[Any], edit: Edit) -> Any:
    """A loop's body or a branch."""
    tf, _ = framework.load()
    graph = _callee(op, name, shapes)

    def body(*tensors: Any) -> list[Any]:
        for outer, inner in zip(inputs, tensors, strict=True):
            _inherit_handle(inner, outer)
        return _after_kept(_inline(graph, tensors, edit))

    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
    return tf.function(body, autograph=False).get_concrete_function(*specs)


def _inherit_handle(target: Any, source: Any) -> None:
    """The shape of what a variable or a list holds, unless that is known already."""
    from tensorflow.python.ops import handle_data_util

    is_handle = target.dtype.name in ("resource", "variant")
    if is_handle and not handle_data_util.get_resource_handle_data(target).shape_and_type:
        handle_data_util.copy_handle_data(source, target)
