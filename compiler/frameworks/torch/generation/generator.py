"""A model that generates text: what it is asked to take, its eager call, and its checked programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from tosakit.compiler.frameworks.torch import examples, operators
from tosakit.compiler.frameworks.torch.generation import agreement, calls
from tosakit.compiler.frameworks.torch.generation.attention import windows_noted
from tosakit.compiler.frameworks.torch.generation.layout import SOURCE_LENGTH, Layout, self_attention
from tosakit.compiler.frameworks.torch.generation.programs import Tracer
from tosakit.compiler.frameworks.torch.generation.rotary import take_over_frequencies
from tosakit.compiler.frameworks.torch.models import Shapes, Tensors
from tosakit.compiler.frameworks.torch.program import Program, require_dense_on_cpu, tracing
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_BLOCK = 64  # tokens: enough rows for the products to run at full speed
_SHORT_SOURCE = 5


class Generator:
    """As a `Model`, it is its `signature`. For "decode" the source is the example."""

    def __init__(
        self, model: Any, example_inputs: Any, input_shapes: Shapes, context: int, signature: str | None = None
    ) -> None:
        _check(model)
        self.context, self.has_encoder = context, bool(model.config.is_encoder_decoder)
        signatures = ("encode", "decode") if self.has_encoder else ("main",)
        if signature not in (None, *signatures):
            raise UsageError(f"the model has no signature {signature!r}; it has {' and '.join(signatures)}")
        self.signature = signature or signatures[0]
        self.model = calls.private_copy(model)
        self.traced = calls.private_copy(self.model)
        self.frequencies = take_over_frequencies(self.traced, context)
        self.tokens_name = "decoder_input_ids" if self.has_encoder else "input_ids"
        self.source_name: str = model.main_input_name
        tensors = examples.prepare(self._examples(example_inputs, input_shapes), input_shapes)
        self.tokens, self.source = tensors[self.tokens_name], tensors[self.source_name]
        self.reads_text = not self.source.is_floating_point()
        self._check_inputs()
        self.inputs = {self.source_name: self.source} if self.signature == "encode" else {self.tokens_name: self.tokens}
        self.parameters: Tensors = dict(self.model.named_parameters())
        self._text: dict[str, Any] = {"cache": None, "tokens": self.tokens[:, :0], "source": None}
        self.memory = [self.model, self._text]

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        """With the model's own cache and attention."""
        if self.signature == "encode":
            return [self.model.get_encoder()(*inputs)[0].float()]
        (new,), text = inputs, self._text
        seen, text["tokens"] = text["tokens"].shape[1], torch.cat([text["tokens"].to(new.dtype), new], 1)
        if (length := text["tokens"].shape[1]) > self.context:
            raise ValueError(operators.past_the_context(self.context))
        if self.has_encoder and text["source"] is None:
            text["source"] = self.model.get_encoder()(self.source, return_dict=True)
        if any(x.rereads and seen <= x.limit < length for x in self.frequencies):
            new, text["cache"] = text["tokens"], None
        # Given several tokens, a recurrent layer may forget those before.
        layers = [] if text["cache"] is None else self_attention(text["cache"]).layers
        for part in new.split(1, 1) if any(hasattr(layer, "recurrent_states") for layer in layers) else [new]:
            given = {"encoder_outputs": text["source"]} if self.has_encoder else {"logits_to_keep": 1}
            result = self.model(**calls.keywords(self.model, part, text["cache"]), **given)
            text["cache"] = calls.cache_in(result)
        return [result.logits[:, -1].float()]

    @cached_property
    def program(self) -> Program:
        programs = Programs(self, len(self.tokens), self.tokens.shape[1], padded=False)
        if self.signature == "encode":
            return programs.encoder
        programs.start_from_the_example()
        return programs.exact(self.tokens.shape[1], 1, squeezed=True)

    def _examples(self, example_inputs: Any, shapes: Shapes) -> dict[str, Any]:
        tensors = {self.tokens_name: torch.zeros(1, 1, dtype=torch.int64)}
        if example_inputs is not None:
            (args, kwargs), *_ = examples.readings(example_inputs)
            given = dict(zip([self.source_name], args, strict=False)) | kwargs
            if len(args) > 1 or not given or given.keys() - {self.source_name, self.tokens_name}:
                raise UsageError(f"with context=, the only example input is {self.source_name}")
            tensors |= given
        if self.source_name not in tensors:
            tensors[self.source_name] = _usual_source(self.model, self.context, shapes.get(self.source_name))
        return tensors

    def _check_inputs(self) -> None:
        ids, context = self.tokens, self.context
        if ids.ndim != 2 or ids.shape[1] > context or ids.dtype not in (torch.int32, torch.int64):
            raise UsageError(
                f"with context={context}, {self.tokens_name} is integers of the shape [1, 1] to [1, {context}], "
                f"not {ids.dtype} of {list(ids.shape)}"
            )
        if self.has_encoder and (len(self.source) != 1 or (self.reads_text and self.source.ndim != 2)):
            raise UsageError(f"{self.source_name} is one source, and cannot have the shape {list(self.source.shape)}")
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            require_dense_on_cpu(tensor)


class Programs:
    """Those of one module, which share a state. No program takes more than `most` tokens.

    A model without real weights gives no results, so its programs are not checked.
    """

    def __init__(
        self, generator: Generator, sequences: int, most: int, *, padded: bool, weightless: bool = False
    ) -> None:
        self._generator, self._weightless = generator, weightless
        self._block = min(_BLOCK, generator.context)
        self._exact: dict[tuple[int, int, bool], Program] = {}
        self._source = generator.source
        if generator.has_encoder and generator.reads_text:
            self._source = agreement.some_tokens(generator.model, min(_SHORT_SOURCE, generator.source.shape[1]))
        result, encoded, windows = self._probe()
        most = max(most, self._block) if padded else most
        self.layout = Layout.of(calls.cache_in(result), sequences, generator.context, most, windows, padded=padded)
        self.logits: int = result.logits.shape[-1]
        self._encoded = {} if encoded is None else {"encoder_outputs": encoded}
        if encoded is not None and generator.reads_text:
            self.layout.resize_source(slots := generator.source.shape[1])
            encoded = calls.blank_like(encoded, 1, slots)
        self._tracer = Tracer(
            generator.traced, self.layout, generator.frequencies, encoded, generator.reads_text, weightless
        )

    @cached_property
    def encoder(self) -> Program:
        generator = self._generator
        with self._within_positions(f"its source cannot have {generator.source.shape[1]}"):
            return self._tracer.encoder(generator.source_name, generator.source)

    def start_from_the_example(self) -> None:
        """For a module without the encoder."""
        if self._generator.has_encoder:
            self.layout.state |= self._after_encoding(self._generator.source)

    def exact(self, tokens: int, kept: int, *, squeezed: bool = False) -> Program:
        if (key := (tokens, kept, squeezed)) not in self._exact:
            generator, context = self._generator, self._generator.context
            with self._within_positions(f"its context cannot be {context}"):
                program = self._tracer.decoder(generator.tokens_name, self._ids(tokens), kept, squeezed=squeezed)
            if not self._agrees([(program, tokens)] * (3 if tokens == 1 else 2)):
                raise UnsupportedError(
                    f"with a cache, {type(generator.model).__name__} does not give the logits that it gives for a "
                    "whole text: its tokens see later ones, or it keeps more than its cache tells. Leave context out"
                )
            with torch.no_grad():
                if not self._weightless and not agreement.reaches(program, context, self._start):
                    raise _too_long(generator.model, f"its context cannot be {context}")
            self._exact[key] = program
        return self._exact[key]

    def block(self, *, all_logits: bool) -> Program:
        """For some tokens of a longer text. A recurrent layer takes them one by one: it cannot tell padding."""
        if not self.layout.is_recurrent and self._block > 1:
            ids, kept = self._ids(self._block), self._block if all_logits else 1
            step = self.exact(1, 1), 1
            with suppress(UnsupportedError):
                program = self._tracer.decoder(self._generator.tokens_name, ids, kept, padded=True)
                if self._agrees([step, (program, min(3, self._block)), step]):
                    return program
        return self.exact(1, 1)

    @contextmanager
    def _within_positions(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if isinstance(error.__cause__, IndexError):
                raise _too_long(self._generator.model, consequence) from error.__cause__
            raise

    def _ids(self, tokens: int) -> torch.Tensor:
        return torch.zeros(self.layout.sequences, tokens, dtype=self._generator.tokens.dtype)

    def _probe(self) -> tuple[Any, Any, dict[int, int]]:
        """The results of an eager call and of its encoder, and the windows of its layers."""
        generator = self._generator
        given = calls.keywords(generator.model, torch.zeros(1, 1, dtype=torch.int64), None)
        shapes_only = FakeTensorMode(allow_non_fake_inputs=True) if self._weightless else nullcontext()
        with tracing("run"), torch.inference_mode(False), torch.no_grad(), shapes_only:
            if generator.has_encoder:
                given["encoder_outputs"] = generator.traced.get_encoder()(self._source, return_dict=True)
            with windows_noted() as windows:
                return generator.traced(**given), given.get("encoder_outputs"), windows

    @cached_property
    def _start(self) -> Tensors:
        return self._after_encoding(self._source) if self._generator.has_encoder else {}

    def _after_encoding(self, source: torch.Tensor) -> Tensors:
        generator, slots = self._generator, self.layout.state[self.layout.of_source[0]].shape[1]
        length = source.shape[1] if generator.reads_text else slots
        state = {SOURCE_LENGTH: torch.tensor([length], dtype=torch.int32)}
        if generator.reads_text:
            source = torch.nn.functional.pad(source, (0, slots - length)).to(generator.source.dtype)
        with torch.no_grad():
            agreement.run(self.encoder, source, state)
        return state

    def _agrees(self, steps: list[tuple[Program, int]]) -> bool:
        """The text stays within the context, and within the first frequencies."""
        generator = self._generator
        room = min([generator.context, *(x.limit for x in generator.frequencies)])
        ends = accumulate(count for _, count in steps)
        steps = [step for step, end in zip(steps, ends, strict=True) if end <= room]
        if self._weightless or not steps:
            return True
        start = self._start
        with tracing("run"), torch.no_grad():
            return agreement.agrees(generator.model, steps, self._encoded, start)


def _too_long(model: Any, consequence: str) -> UsageError:
    config = model.config.get_text_config(decoder=True)
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", "fewer")
    return UsageError(f"the model has embeddings for {most} positions, so {consequence}")


def _usual_source(model: Any, context: int, shape: Sequence[int] | None) -> torch.Tensor:
    config = model.config
    if model.main_input_name == "input_ids":
        return agreement.some_tokens(model, context)
    if shape is None and calls.hears_whole_windows(config):
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions  # Whisper's convolutions halve the frames
    if shape is None:
        raise UsageError(f"give an example of the model's {model.main_input_name}, which sets their shape")
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0)).to(model.dtype)


def _check(model: Any) -> None:
    config = model.config
    if getattr(config, "use_bidirectional_attention", False) is True or not getattr(config, "is_causal", True):
        raise UnsupportedError("the model's tokens attend to later ones, so it cannot keep a cache; leave context out")
    if not model.can_generate():
        raise UsageError(
            f"{type(model).__name__} predicts no tokens; load it with AutoModelForCausalLM, AutoModelForSeq2SeqLM or "
            "AutoModelForSpeechSeq2Seq"
        )
