"""Holding traced programs to the eager model, which reads the same text whole and without a cache.

That finds what the protocol of caches does not tell: tokens that see later ones, or state that is kept elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tosakit.compiler.frameworks.torch.generation import calls
from tosakit.compiler.frameworks.torch.generation.layout import POSITION
from tosakit.compiler.frameworks.torch.generation.programs import AHEAD
from tosakit.compiler.frameworks.torch.models import Tensors
from tosakit.compiler.frameworks.torch.program import Program
from tosakit.runtime.base.errors import UnsupportedError

_EXACT, _ROUNDED = 2e-3, 0.1  # of the largest logit, for float32 and for weights of fewer bits


def some_tokens(model: Any, count: int) -> torch.Tensor:
    return torch.randint(calls.vocabulary(model), (1, count), generator=torch.Generator().manual_seed(0))


def run(program: Program, x: torch.Tensor, state: Tensors) -> torch.Tensor:
    """`state` gets the updates."""
    if any(_drops_out(node) for node in program.graph.graph.nodes):
        raise UnsupportedError("the model's dropout draws random numbers; call model.eval()")
    y, *updates = program.graph(*program.bind([x], state))
    state.update(zip(program.updated, updates, strict=True))
    return y


def agrees(model: Any, steps: Sequence[tuple[Program, int]], source: dict[str, Any], state: Tensors) -> bool:
    """For programs in turn, each on so many real tokens, from `state`. `source` is what the model needs besides."""
    text, start, state = some_tokens(model, sum(count for _, count in steps)), 0, dict(state)
    expected = model(**calls.keywords(model, text, None) | source | {"use_cache": False}).logits[0].float()
    is_exact = all(type(x) is torch.nn.Parameter and x.dtype == torch.float32 for x in model.parameters())
    tolerance = (_EXACT if is_exact else _ROUNDED) * expected.abs().max()
    for program, count in steps:
        sequences, tokens = program.arguments[0].value.shape
        state[AHEAD] = torch.tensor([count], dtype=torch.int32)
        ids = torch.nn.functional.pad(text[:, start : start + count], (0, tokens - count)).repeat(sequences, 1)
        logits = run(program, ids, state)[-1].reshape(-1, expected.shape[1])
        start += count
        if not (logits[min(count, len(logits)) - 1] - expected[start - 1]).abs().max() <= tolerance:
            return False
    return True


def reaches(program: Program, context: int, state: Tensors) -> bool:
    """Whether the model has an embedding for the last position."""
    ids = program.arguments[0].value
    try:
        run(program, ids, state | {POSITION: torch.tensor([context - ids.shape[1]], dtype=torch.int32)})
    except (IndexError, RuntimeError):
        return False
    return True


def _drops_out(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
