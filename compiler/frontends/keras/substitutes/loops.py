"""The lists that a recurrent layer fills. A SavedModel leaves their items' batch open, and the converter needs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()


def _size_lists(op: Any) -> None:
    """By what the loop's body puts in them."""
    from tensorflow.python.ops import handle_data_util

    body = op.graph._get_function(op.get_attr("body").name).graph
    for position, (outer, inner) in enumerate(zip(op.inputs, body.inputs, strict=True)):
        shapes = [user.inputs[2].shape for user in inner.consumers() if user.type == "TensorListSetItem"]
        if outer.op.type == "TensorListReserve" and len(shapes) == 1 and shapes[0].is_fully_defined():
            sized = tf.raw_ops.TensorListReserve(
                element_shape=tf.constant(shapes[0].as_list(), tf.int32),
                num_elements=outer.op.inputs[1],
                element_dtype=outer.op.get_attr("element_dtype"),
            )
            op._update_input(position, sized)
            handle_data_util.copy_handle_data(sized, op.outputs[position])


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
