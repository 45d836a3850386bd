"""torch's ops that take graphs: conditionals, loops and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.values import Evaluator, Traced, shape_of, stored, torch_view
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import UnsupportedError

Graph: TypeAlias = torch.fx.GraphModule
aten = torch.ops.aten


def _rebound(values: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """`values` as a region sees them: it gets the traced ones as its own arguments."""
    given = iter(tensors)
    return [Traced(next(given), value.fake) if isinstance(value, Traced) else value for value in values]


def _traced_tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value.tensor for value in values if isinstance(value, Traced)]


def _require_tensors(values: Sequence[Any]) -> None:
    if not all(isinstance(value, Traced | torch.Tensor) for value in values):
        raise UnsupportedError("it passes Python numbers that are known only at run time; pass tensors")


def _cond(interpreter: Evaluator, predicate: Any, then: Graph, otherwise: Graph, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, torch.SymBool):
        predicate = interpreter.apply(aten.scalar_tensor.default, [predicate], {"dtype": torch.bool})
    if not isinstance(predicate, Traced):
        return interpreter.run(then if predicate else otherwise, operands)
    results: list[Any] = []

    def branch(graph: Graph) -> Callable[..., list[Tensor]]:
        def build(*tensors: Tensor) -> list[Tensor]:
            results[:] = interpreter.run(graph, _rebound(operands, tensors))
            _require_tensors(results)
            return [stored(result) for result in results]

        return build

    chosen = tosa.cond_if(tosa.cast(predicate.tensor, bool), branch(then), branch(otherwise), _traced_tensors(operands))
    return [interpreter.traced(tensor, torch_view(like)) for tensor, like in zip(chosen, results, strict=True)]


def _while_loop(
    interpreter: Evaluator, condition: Graph, body: Graph, carried: Sequence[Any], captured: Sequence[Any]
) -> Any:
    _require_tensors(carried)
    values = [*(interpreter.traced(stored(value), torch_view(value)) for value in carried), *captured]

    def test(*tensors: Tensor) -> Tensor:
        (result,) = interpreter.run(condition, _rebound(values, tensors))
        return stored(result if isinstance(result, Traced) else torch.as_tensor(result))

    def step(*tensors: Tensor) -> list[Tensor]:
        return [*map(stored, interpreter.run(body, _rebound(values, tensors))), *tensors[len(carried) :]]

    return _rebound(values, tosa.while_loop(test, step, _traced_tensors(values)))[: len(carried)]


def _scan(interpreter: Evaluator, body: Graph, carried: Sequence[Any], xs: Sequence[Any], captured: Any) -> Any:
    """Unrolled, since the length is known."""
    steps = []
    for position in range(shape_of(xs[0])[0]):
        items = [interpreter.apply(aten.select.int, (x, 0, position), {}) for x in xs]
        results = interpreter.run(body, [*carried, *items, *captured])
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried, *(interpreter.apply(aten.stack.default, (list(ys),), {}) for ys in zip(*steps, strict=True))]


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda interpreter, body, xs, captured: _scan(interpreter, body, [], xs, captured),
}
