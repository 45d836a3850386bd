"""Tracing an encoder, and a decoder's step, as programs on one state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tosakit.compiler.frameworks.torch import operators
from tosakit.compiler.frameworks.torch.generation import calls
from tosakit.compiler.frameworks.torch.generation.attention import Attention, attending, attention_through
from tosakit.compiler.frameworks.torch.generation.cache import Step
from tosakit.compiler.frameworks.torch.generation.layout import PARTS, POSITION, SOURCE_LENGTH, Layout
from tosakit.compiler.frameworks.torch.generation.positions import PositionLookups
from tosakit.compiler.frameworks.torch.generation.recording import recorded
from tosakit.compiler.frameworks.torch.generation.rotary import Frequencies
from tosakit.compiler.frameworks.torch.models import Tensors
from tosakit.compiler.frameworks.torch.places import Places, functional_graph
from tosakit.compiler.frameworks.torch.program import Argument, Program, tracing
from tosakit.runtime.base.errors import UnsupportedError

AHEAD = "ahead"  # how many tokens of the call are still to be read, with this step's


@dataclass(frozen=True)
class Tracer:
    """`encoded` is like the encoder's result. `masks_source` tells a source that may be shorter than its slots."""

    model: Any
    layout: Layout
    frequencies: Sequence[Frequencies]
    encoded: Any = None
    masks_source: bool = False
    weightless: bool = False

    def decoder(
        self, name: str, ids: torch.Tensor, kept: int, *, padded: bool = False, squeezed: bool = False
    ) -> Program:
        """The logits `[sequences, kept, vocabulary]` of the last tokens. If `padded`, `kept` is 1 or all."""
        tokens, updated = ids.shape[1], [POSITION, *self.layout.of_text]

        def run(ids: torch.Tensor, state: Tensors, weights: Tensors, **more: Any) -> list[torch.Tensor]:
            step = Step(self.layout, state, tokens, state[AHEAD].clamp(1, tokens) if padded else None)
            end = step.position + state[AHEAD]
            weights |= {x.name: x.at(end) for x in self.frequencies}
            positions = (torch.minimum(step.positions, end - 1) if padded else step.positions).long()
            given = calls.keywords(self.model, ids, cache := step.cache(), positions.expand(len(ids), -1))

            def last(x: torch.Tensor) -> torch.Tensor:
                if x.shape[1] == kept:
                    return x
                return x[:, -kept:] if step.count is None else step.real(x, 1).index_select(1, step.count - 1)

            with attending(step), _before_the_head(self.model, last), PositionLookups(step):
                result = torch.func.functional_call(self.model, weights, (), given | self._source(state) | more)
            step.keep(cache)
            logits = last(result.logits).float()
            return [logits[:, 0] if squeezed else logits, *(state[name] for name in updated)]

        state = self.layout.state | {AHEAD: torch.tensor([tokens], dtype=torch.int32)}
        trace = partial(self._trace, given=Argument("input", name, ids), state=state, output="logits", updated=updated)
        try:
            return trace(run)
        except UnsupportedError:
            if self.encoded is not None or not self.layout.counters:
                raise
        # Without a mask, some models make one of the text's own length.
        slots = max(state[key].shape[1] for key in self.layout.counters)
        return trace(partial(run, attention_mask=torch.ones(len(ids), slots, dtype=torch.int64)))

    def encoder(self, name: str, source: torch.Tensor) -> Program:
        """Its result, and the keys and values that the decoder makes of it. The rest of that call is dead code."""
        layout = self.layout

        def run(source: torch.Tensor, state: Tensors, weights: Tensors) -> list[torch.Tensor]:
            def real(x: torch.Tensor, axis: int) -> torch.Tensor:
                is_padded = self.masks_source and x.shape[axis] == source.shape[1]
                return operators.first_rows(x, axis, state[SOURCE_LENGTH]) if is_padded else x

            def attend(
                own: Attention, layer: Any, query: Any, keys: Any, values: Any, *args: Any, **options: Any
            ) -> Any:
                return own(layer, query, real(keys, 2), real(values, 2), *args, **options)

            given = calls.keywords(self.model, torch.zeros(1, 1, dtype=torch.int64), None)
            with attention_through(attend):
                result = torch.func.functional_call(
                    self.model, weights, (), {name: source} | given | self._mask(state, 1)
                )
            layers = enumerate(calls.cache_in(result).cross_attention_cache.layers)
            made = {f"source_{part}_{index}": getattr(layer, part) for index, layer in layers for part in PARTS}
            cross = [real(made[key][0].float(), 1).repeat(layout.sequences, 1, 1) for key in layout.of_source]
            return [real(result.encoder_last_hidden_state, 1).float(), *cross]

        state = {SOURCE_LENGTH: torch.tensor([source.shape[1]], dtype=torch.int32)}
        state |= {key: layout.state[key] for key in layout.of_source}
        return self._trace(run, Argument("input", name, source), state, "encoded", layout.of_source)

    def _source(self, state: Tensors) -> dict[str, Any]:
        """The decoder has the source's keys and values in its cache, and only looks at this for its shape."""
        if self.encoded is None:
            return {}
        unread = calls.blank_like(self.encoded, self.layout.sequences)
        return {"encoder_outputs": unread} | self._mask(state, self.layout.sequences)

    def _mask(self, state: Tensors, sequences: int) -> dict[str, Any]:
        if self.encoded is None or not self.masks_source:
            return {}
        is_real = state[SOURCE_LENGTH] > torch.arange(self.encoded[0].shape[1], dtype=torch.int32)
        return {"attention_mask": is_real.expand(sequences, -1)}

    def _trace(
        self, run: Callable[..., list[torch.Tensor]], given: Argument, state: Tensors, output: str, updated: list[str]
    ) -> Program:
        stored = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        arguments = [given, *(Argument("buffer", name, value) for name, value in state.items())]
        arguments += [Argument("parameter", *part) for name, value in stored.items() for part in _parts(name, value)]
        paths = {id(module): path for path, module in self.model.named_modules()}

        def flat(x: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
            parts = iter(values[len(state) :])
            weights = {name: _assembled(value, parts) for name, value in stored.items()}
            with _compiling_state_context(), Places(paths):
                return run(x, dict(zip(state, values, strict=False)), weights)

        with tracing("trace"), torch.inference_mode(False), torch.no_grad():
            graph = (functional_graph if self.weightless else recorded)(flat, [x.value for x in arguments])
        return Program(graph, arguments, [output], updated)


@contextmanager
def _before_the_head(model: Any, choose: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """So that the largest layer works only for the tokens whose logits are wanted."""
    head = model.get_output_embeddings()
    is_layer = isinstance(head, torch.nn.Module)
    with head.register_forward_pre_hook(lambda _, args: (choose(args[0]), *args[1:])) if is_layer else nullcontext():
        yield


def _parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The plain tensors in a weight. One that torchao quantized has its integers and its scales."""
    if not is_traceable_wrapper_subclass(tensor):
        return [(name, tensor.detach())]
    return [part for key in tensor.__tensor_flatten__()[0] for part in _parts(f"{name}.{key}", getattr(tensor, key))]


def _assembled(like: torch.Tensor, parts: Iterator[torch.Tensor]) -> torch.Tensor:
    if not is_traceable_wrapper_subclass(like):
        return next(parts)
    keys, options = like.__tensor_flatten__()
    inner = {key: _assembled(getattr(like, key), parts) for key in keys}
    return type(like).__tensor_unflatten__(inner, options, like.shape, like.stride())
