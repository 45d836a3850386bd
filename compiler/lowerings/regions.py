"""Building the bodies of loops and conditionals, which see no tensor from outside."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy

from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.bounded import SizeTensor, current_scope
from tosakit.compiler.tosa.patterns import compact


class Closure:
    """The tensors that a body needs. Constants are made again inside it, and the others are `passed` as arguments."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._makers = [_maker_of(x) for x in tensors]
        self.passed = [x for x, make in zip(tensors, self._makers, strict=True) if not make]

    def inside(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        given = iter(arguments)
        return [make() if make else next(given) for make in self._makers]


def _maker_of(x: Tensor) -> Callable[[], Tensor] | None:
    if isinstance(x, SizeTensor):
        return lambda: x
    if x.constant is not None:
        return lambda: tosa.const(x)
    weights = compact.match(x)
    return None if weights is None else lambda: weights.tensor(x.dtype)


@contextmanager
def tentatively(*, keep: bool = True) -> Iterator[None]:
    """Erase the ops that are built inside if that fails, or if they are only built to learn their shapes."""
    operations, scope = ir.InsertionPoint.current.block.operations, current_scope()
    count, caches, is_kept = len(operations), {name: copy(cache) for name, cache in vars(scope).items()}, False
    try:
        yield
        is_kept = keep
    finally:
        if not is_kept:
            vars(scope).update(caches)
            for place in reversed(range(count, len(operations))):
                operations[place].erase()
