"""Matrix products."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings.linear import product
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops import real
from tosakit.runtime.base import limits


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    y = product(a, b)
    outer = a.shape[:-1] if b.rank <= 2 else y.shape[:-1] if a.rank > 1 else b.shape[:-2]
    shape = (*outer, *b.shape[1:][-1:])
    return (y if bias is None else y + bias).reshape(shape)


@lowers("MatMul")
def matmul_op(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """torch exports attention with the NaNs of its softmax set to zero, which would part it from its kernel.

    A row of a softmax is all NaN or has none, so that can be mended afterwards: the row becomes `0 @ b`.
    """
    weights = _before_zeroing_nans(node) if b.rank > 1 else None
    if weights is None:
        return matmul(a, b)
    y = matmul(weights, b)
    return tosa.select(real.is_nan(y), tosa.reduce_sum(b * 0, -2, keepdims=True), y)


def _before_zeroing_nans(node: Node) -> Tensor | None:
    """The `p` of a first input that is `Where(IsNaN(p), 0, p)`, where `p` is a softmax along its rows."""
    producers, read = node.scope.graph.producers, node.scope.read
    where = producers.get(node.operator.inputs[0]) if node.operator.inputs else None
    if not where or where.name != "Where":
        return None
    test, softmax = producers.get(where.inputs[0]), producers.get(where.inputs[2])
    if not (
        test and softmax and (test.name, softmax.name) == ("IsNaN", "Softmax") and test.inputs[0] == where.inputs[2]
    ):
        return None
    zero, weights, axis = read(where.inputs[1]), read(where.inputs[2]), node.scope.attributes_of(softmax).get("axis")
    assert isinstance(zero, Value) and isinstance(weights, Value)
    is_zero = zero.held.constant is not None and zero.held.size == 1 and not zero.held.constant.any()
    is_along_rows = axis is None or axis.value in (-1, len(weights.shape) - 1)
    return weights.numbers if is_zero and is_along_rows and len(weights.shape) >= max(len(zero.shape), 2) else None


@lowers("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    a, b = tosa.move_axis(a, -1, -2) if trans_a and a.rank > 1 else a, b.transpose((1, 0) if trans_b else (0, 1))
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1 and (bias is None or bias.rank <= 1):
        return matmul(a, b, bias)
    y = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return y if bias is None else y + bias


@dataclass(frozen=True)
class _Term:
    """An operand of an Einsum, with a letter for each axis."""

    x: Tensor
    letters: str

    def only(self, wanted: str) -> _Term:
        """Diagonals where a letter repeats, and sums over the letters that are not wanted."""
        x, letters = self.x, self.letters
        while twice := next((letter for letter in letters if letters.count(letter) > 1), ""):
            first = letters.index(twice)
            second, size = letters.index(twice, first + 1), x.shape[first]
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            x = x.transpose([*others, first, second]).reshape(*(x.shape[axis] for axis in others), size * size)
            x, letters = x[..., :: size + 1], "".join(letters[axis] for axis in others) + twice
        summed = [axis for axis, letter in enumerate(letters) if letter not in wanted]
        return _Term(tosa.reduce_sum(x, summed), "".join(letter for letter in letters if letter in wanted))

    def ordered(self, letters: str) -> Tensor:
        return tosa.transpose(self.x, list(map(self.letters.index, letters)))

    def times(self, other: _Term, wanted: str) -> _Term:
        left, right = self.only(wanted + other.letters), other.only(wanted + self.letters)
        shared = [letter for letter in left.letters if letter in right.letters]
        batch, summed = ("".join(x for x in shared if (x in wanted) == kept) for kept in (True, False))
        rows, columns = ("".join(x for x in term.letters if x not in shared) for term in (left, right))
        a, b = left.ordered(batch + rows + summed), right.ordered(batch + summed + columns)
        outer, depth = (a.shape[len(batch) : len(batch + rows)], b.shape[len(batch + summed) :]), len(batch + rows)
        inner = sizes.broadcast_shapes(a.shape[depth:], b.shape[len(batch) : len(batch + summed)])
        a = tosa.broadcast_to(a, a.shape[:depth] + inner).reshape(*a.shape[: len(batch)], -1, math.prod(inner))
        b = tosa.broadcast_to(b, b.shape[: len(batch)] + inner + outer[1]).reshape(
            *b.shape[: len(batch)], math.prod(inner), -1
        )
        y = matmul(a, b)
        return _Term(y.reshape(y.shape[:-2] + outer[0] + outer[1]), batch + rows + columns)


@lowers("Einsum")
def einsum(node: Node, *operands: Tensor, equation: str) -> Tensor:
    """The operands are multiplied from left to right. The axes of an ellipsis get Greek letters."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    greek = "".join(chr(ord("α") + place) for place in range(limits.MAX_RANK))
    terms = []
    for x, letters in zip(operands, inputs.split(","), strict=True):
        terms.append(_Term(x, letters.replace("...", greek[len(greek) - (x.rank - len(letters) + 3) :])))
        require(len(terms[-1].letters) == x.rank, f"{letters} does not name the axes of {x}")
    ellipsis = "".join(letter for letter in greek if any(letter in term.letters for term in terms))
    once = "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    output = output.replace("...", ellipsis) if arrow else ellipsis + once
    total = terms[0]
    for place, term in enumerate(terms[1:], 2):
        total = total.times(term, output + "".join(later.letters for later in terms[place:]))
    return total.only(output).ordered(output)
