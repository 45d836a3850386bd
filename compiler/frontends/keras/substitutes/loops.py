"""The lists that a recurrent layer fills. The converter needs their items' shape, which a model may leave open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()


def _size_lists(op: Any) -> None:
    """By what the loop's body puts in them."""
    from tensorflow.python.ops import handle_data_util

    body = op.graph._get_function(op.get_attr("body").name).graph
    for position, (outer, inner) in enumerate(zip(op.inputs, body.inputs, strict=True)):
        shapes = [user.inputs[2].shape for user in inner.consumers() if user.type == "TensorListSetItem"]
        if outer.op.type == "TensorListReserve" and len(shapes) == 1:
            if (shape := _shape_like(shapes[0], op.inputs)) is None:
                continue
            sized = tf.raw_ops.TensorListReserve(
                element_shape=shape,
                num_elements=outer.op.inputs[1],
                element_dtype=outer.op.get_attr("element_dtype"),
            )
            op._update_input(position, sized)
            handle_data_util.copy_handle_data(sized, op.outputs[position])


def _shape_like(item: Any, carried: Sequence[Any]) -> Any:
    """An open size is taken from a state of the same form. If that is another, the loop's shapes will not import."""
    if item.is_fully_defined():
        return tf.constant(item.as_list(), tf.int32)
    states = [x for x in carried if x.dtype.is_floating and x.shape.rank and x.shape == item]
    return tf.shape(states[0]) if states else None


def _size_stack(op: Any) -> Any:
    """With its length known, so are the shapes in a next recurrent layer."""
    from tensorflow.python.framework import tensor_util

    items, stacked = op.inputs[0], op.outputs[0]
    if items.op.type not in ("While", "StatelessWhile"):
        return None
    reserved = items.op.inputs[items.value_index].op
    if reserved.type != "TensorListReserve":
        return None
    item, count = map(tensor_util.try_evaluate_constant, reserved.inputs)
    if item is None or count is None or item.ndim != 1 or (item < 0).any():
        return None
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=item, element_dtype=stacked.dtype, num_elements=int(count)
    )


def _size_items(op: Any) -> Any:
    x, declared = op.inputs
    if not x.shape.is_fully_defined():
        return None
    return tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=tf.constant(x.shape.as_list()[1:], declared.dtype))


OPS: dict[str, Callable[[Any], Any]] = {
    "While": _size_lists,
    "StatelessWhile": _size_lists,
    "TensorListFromTensor": _size_items,
    "TensorListStack": _size_stack,
}
