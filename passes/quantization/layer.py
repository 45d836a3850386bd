"""A layer: float ops that become integer ops together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor
from tosakit.passes.matching import only_user, other_operand, uniform_value
from tosakit.passes.quantization.grids import Array, Grid, Quantized


class Layer(ABC):
    """The last of `ops` gives the output. `inputs` are floats, and those that are constants get a grid of their own."""

    is_product = False  # worth quantizing even between float ops
    keeps_grid = False  # its output lies on its one input's grid
    averages = False  # so it rounds even where it keeps the grid
    can_widen = False  # it gives int8 or int16 at the same cost, whichever it reads
    reads_either_width = False  # so its inputs need not be converted to its own
    takes_gains = False  # its constants can make up for a scale on each channel of its input and its output
    passes_gains = False  # scaling a channel of its inputs scales that of its output

    def __init__(self, ops: Sequence[Op], inputs: Sequence[Tensor]) -> None:
        self.ops, self.inputs = list(ops), list(inputs)
        self.output = self.ops[-1].result
        self.activations = [x for x in self.inputs if not compact.is_constant(x)]

    @abstractmethod
    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        """The output's integers on `target`, in any shape of the right size."""

    def is_exact_on(self, grid: Grid) -> bool:
        """Whether inputs that lie on the grid give an output that does."""
        return self.keeps_grid and not self.averages


def is_float(*tensors: Tensor) -> bool:
    return all(x.dtype == np.float32 for x in tensors)


def next_op(x: Tensor) -> tuple[list[Op], Op | None]:
    """The reshapes that alone read `x`, and the one op that alone reads them."""
    reshapes: list[Op] = []
    while (user := only_user(x)) and user.name == "tosa.reshape":
        reshapes.append(user)
        x = user.result
    return reshapes, user


def with_factor(ops: Sequence[Op]) -> tuple[list[Op], float]:
    """The ops and a multiplication by a positive number after them, which their last rescale does for nothing."""
    reshapes, user = next_op(ops[-1].result)
    y = [*ops, *reshapes][-1].result
    if user and user.name == "tosa.mul" and user.result.shape == y.shape and not is_marked(user):
        factor = uniform_value(other_operand(user, y))
        if factor is not None and 0 < factor < np.inf:
            return [*ops, *reshapes, user], float(factor)
    return list(ops), 1.0


def is_marked(op: Op) -> bool:
    """Whether the op is part of a quantize or dequantize that PyTorch or ONNX put in the model."""
    return "quantize_per_tensor" in op.origin.op or op.origin.op in ("QuantizeLinear", "DequantizeLinear")


def value_of(x: Tensor) -> Array:
    """The elements of a constant, compact or not."""
    value = compact.value_of(x)
    return x.numpy() if value is None else value
