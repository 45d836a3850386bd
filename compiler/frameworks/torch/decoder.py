"""A `transformers` causal language model as a function of new tokens, with its cache and position as state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tosakit.compiler.frameworks.torch import examples, operators
from tosakit.compiler.frameworks.torch.models import Shapes, Tensors, widened
from tosakit.compiler.frameworks.torch.places import Places, functional_graph
from tosakit.compiler.frameworks.torch.program import Argument, Program, require_dense_on_cpu, tracing
from tosakit.runtime.base.errors import UnsupportedError, UsageError

# In these, tokens meet only in plain causal attention. Other models hide more in their masks or their layers.
FAMILIES = (
    *("gpt2", "gpt_bigcode", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma3_text"),
    *("phi", "phi3", "olmo2", "granite", "starcoder2"),
)
_ATTENTION = "tosakit"


class Decoder:
    """`input_ids` `[1, seq]` to the logits after the last of them."""

    def __init__(self, model: Any, example_inputs: Any, input_shapes: Shapes, context: int) -> None:
        model = getattr(model, "_orig_mod", model)
        _check(model, context)
        self._model, self._context = widened(model), context
        tensors = {"input_ids": torch.zeros(1, 1, dtype=torch.int64)}
        if example_inputs is not None:
            _, tensors = examples.bind(lambda input_ids: None, example_inputs)
        self.inputs = examples.prepare(tensors, input_shapes)
        ids = self.inputs["input_ids"]
        if ids.ndim != 2 or len(ids) != 1 or ids.shape[1] > context or ids.dtype not in (torch.int32, torch.int64):
            raise UsageError(
                f"with context={context}, input_ids is integers of the shape [1, 1] to [1, {context}], "
                f"not {ids.dtype} of {list(ids.shape)}"
            )
        self.parameters: Tensors = dict(self._model.named_parameters())
        self._text: dict[str, Any] = {"cache": None, "length": 0}
        self.memory = [self._model, self._text]

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        """With the model's own cache and attention."""
        self._text["length"] += inputs[0].shape[1]
        if self._text["length"] > self._context:
            raise ValueError(operators.past_the_context(self._context))
        key = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        result = self._model(*inputs, use_cache=True, return_dict=True, logits_to_keep=1, **{key: self._text["cache"]})
        self._text["cache"] = result[key]
        return [result.logits[:, -1].float()]

    @cached_property
    def program(self) -> Program:
        state = {"position": torch.zeros(1, dtype=torch.int32), **self._empty_cache()}
        stored = self.parameters | dict(self._model.named_buffers())
        for tensor in stored.values():
            require_dense_on_cpu(tensor)
        arguments = [Argument("input", "input_ids", self.inputs["input_ids"])]
        arguments += [Argument("buffer", name, value) for name, value in state.items()]
        arguments += [Argument("parameter", *part) for name, value in stored.items() for part in _parts(name, value)]
        paths = {id(module): path for path, module in self._model.named_modules()}

        def step(ids: torch.Tensor, position: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
            cache, parts = list(values[: len(state) - 1]), iter(values[len(state) - 1 :])
            weights = {name: _assembled(value, parts) for name, value in stored.items()}
            with _compiling_state_context(), Places(paths):
                positions, position = operators.advance(position, ids.shape[1], self._context)
                options = {"position_ids": positions.long()[None], "use_cache": False, "logits_to_keep": 1}
                with _attending_to(cache, positions, self._model.config):
                    logits = torch.func.functional_call(self._model, weights, ids, options)[0]
                return [logits[:, -1].float(), position, *cache]

        with tracing("trace"), torch.inference_mode(False), torch.no_grad():
            graph = functional_graph(step, [argument.value for argument in arguments])
        return Program(graph, arguments, ["logits"], list(state))

    def _empty_cache(self) -> Tensors:
        config = self._model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return {
            f"{part}_{layer}": torch.zeros((), dtype=torch.float32).expand(heads, self._context, size)
            for layer in range(config.num_hidden_layers)
            for part in ("keys", "values")
        }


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


def _check(model: Any, context: int) -> None:
    config: Any = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or not hasattr(config, "model_type"):
        raise UsageError("context= needs a causal language model from transformers' AutoModelForCausalLM")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UnsupportedError("the model's tokens attend to later ones, so it cannot keep a cache; leave context out")
    if config.model_type not in FAMILIES or getattr(config, "attn_logit_softcapping", None):
        raise UnsupportedError(
            f"context= knows plain attention in models of the types {', '.join(FAMILIES)}, and this is "
            f"{config.model_type!r}; wrap it in transformers' TorchExportableModuleWithStaticCache, and give example "
            "inputs instead"
        )
    if model.get_output_embeddings() is None:
        raise UsageError(f"{type(model).__name__} predicts no tokens; load it with AutoModelForCausalLM")
    if not getattr(config, "rope_parameters", None) and context > (most := config.max_position_embeddings):
        raise UsageError(f"the model has embeddings for {most} positions, so its context cannot be {context}")


@contextmanager
def _attending_to(cache: list[torch.Tensor], positions: torch.Tensor, config: Any) -> Iterator[None]:
    """The model's layers attend through `cache`, two tensors for each, which they replace."""
    from transformers import AttentionInterface

    def attend(layer: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[torch.Tensor, None]:
        if options.get("dropout"):
            raise UnsupportedError("the model's dropout draws random numbers; call model.eval()")
        own = slice(2 * layer.layer_idx, 2 * layer.layer_idx + 2)
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        window = options.get("sliding_window") or cache[0].shape[1]
        y, *cache[own] = operators.attend_to_cache(query[0], [key[0], value[0]], cache[own], positions, scale, window)
        return y.transpose(0, 1)[None], None

    before, interface = config._attn_implementation, AttentionInterface
    interface.register(_ATTENTION, attend)
    config._attn_implementation = _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before
        del interface._global_mapping[_ATTENTION]
