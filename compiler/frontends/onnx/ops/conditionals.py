"""If."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import MisfitError, lowers
from tosakit.compiler.frontends.onnx.scopes import Body, Node
from tosakit.compiler.frontends.onnx.values import Item, Value, elements_in, flag_of, items_like, values_in
from tosakit.compiler.lowerings.regions import Closure, tentatively
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base.errors import UnsupportedError


@lowers("If", takes="values")
def if_(node: Node, condition: Value, *, then_branch: Body, else_branch: Body) -> list[Item]:
    """A branch that does not fit these shapes fails the calls that take it, as it does in ONNX Runtime."""
    flag, branches = flag_of(condition), (then_branch, else_branch)
    if flag.constant is not None:
        branch = branches[not flag.constant]
        return branch([], branch.captured)
    kinds, shapes = [], []
    for place, branch in enumerate(branches):
        try:
            with tentatively(keep=False):
                like = branch([], branch.captured)
                kinds.append([value.dtype for value in values_in(like)])
                shapes.append([value.shape for value in values_in(like)])
        except MisfitError as error:
            other = branches[1 - place]
            checks.expect(flag if place else ~flag, f"the call takes a branch that its shapes do not fit: {error}")
            return other([], other.captured)
    if kinds[0] != kinds[1]:
        raise UnsupportedError("its branches give tensors of different types, or sequences of different lengths")
    return items_like(like, _chosen(flag, branches, list(map(_Result.of, *shapes))))


@dataclass(frozen=True)
class _Result:
    """Where the branches disagree on a size, both give the larger `room`, and beside it the size that is true."""

    room: Shape
    loose: Sequence[int]  # those axes

    @classmethod
    def of(cls, a: Shape, b: Shape) -> _Result:
        if math.prod(a) == math.prod(b) == 1:  # exporters are careless about the rank of a single number
            return cls(max(a, b, key=len), [])
        if len(a) != len(b):
            raise UnsupportedError(f"its branches give {list(a)} and {list(b)}, and a rank cannot depend on the choice")
        loose = [axis for axis in range(len(a)) if a[axis] != b[axis]]
        room = [max(sizes.bounds([a[axis], b[axis]])) if axis in loose else a[axis] for axis in range(len(a))]
        return cls(tuple(room), loose)

    def packed(self, x: Tensor) -> list[Tensor]:
        if not self.loose:
            return [x.reshape(self.room)]
        true_sizes = [lengths.computed(tosa.const([x.shape[axis]], np.int32)) for axis in self.loose]
        return [tosa.pad(x, [(0, room - size) for room, size in zip(self.room, x.shape, strict=True)]), *true_sizes]

    def unpacked(self, results: Iterator[Tensor]) -> Tensor:
        x = next(results)
        for axis in self.loose:
            x = tosa.narrow(x, axis, 0, lengths.size_from(next(results), self.room[axis]))
        return x


def _chosen(flag: Tensor, branches: Sequence[Body], results: Sequence[_Result]) -> list[Tensor]:
    closures = [Closure([value.held for value in values_in(branch.captured)]) for branch in branches]

    def region(place: int, *passed: Tensor) -> list[Tensor]:
        branch, own = branches[place], passed[len(closures[0].passed) :] if place else passed
        tensors = elements_in(branch([], items_like(branch.captured, closures[place].inside(own))))
        return [part for result, x in zip(results, tensors, strict=True) for part in result.packed(x)]

    passed = [x for closure in closures for x in closure.passed]
    packed = iter(tosa.cond_if(flag, partial(region, 0), partial(region, 1), passed))
    return [result.unpacked(packed) for result in results]
