"""A compiled model in the place of a `transformers` model's layers, so that the library's `generate` drives it.

`generate` hands over the whole text at each step. What the compiled model has read already is not read again.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from tosakit.compiler.frameworks.torch.generation.calls import hears_whole_windows, with_mixins
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.executable import Executable

Tokens = NDArray[np.int64]
_SNAPSHOTS_KEPT = 3


class _Reader:
    """Brings an executable's state to a given text, in as few steps as it can."""

    def __init__(self, executable: Executable, name: str) -> None:
        self._executable, self._decode = executable, executable.signatures[name]
        self.sequences = self._decode.inputs[0].shape[0]
        self._empty = np.zeros((self.sequences, 0), np.int64)
        self._text: Tokens | None = None  # None while the executable is the caller's to use
        self._snapshots: deque[tuple[Tokens, Any]] = deque(maxlen=_SNAPSHOTS_KEPT)
        self._start: Any = None
        self.encoded: torch.Tensor | None = None

    def encode(self, source: NDArray[Any]) -> torch.Tensor:
        self.encoded = torch.from_numpy(self._executable.signatures["encode"](source))
        self._start, self._text = self._executable.snapshot(), None
        self._snapshots.clear()
        return self.encoded

    def logits(self, text: Tokens) -> NDArray[np.float32]:
        """After the last token of each row."""
        rows, text = len(text), text[np.minimum(np.arange(self.sequences), len(text) - 1)]
        seen = self._rewind(text[:, :-1])
        self._text = None
        logits = self._decode(text[:, seen:])
        self._text = text
        if text.shape[1] - seen > 1:  # a prompt, which the next one may start with
            self._snapshots.append((text, self._executable.snapshot()))
        return logits.reshape(self.sequences, -1, logits.shape[-1])[:rows, -1]

    def hand_back(self) -> None:
        if self._text is not None:
            self._snapshots.append((self._text, self._executable.snapshot()))
        self._text = None

    def _rewind(self, text: Tokens) -> int:
        """To a state that has read the start of `text`. Returns how much of it."""
        for known, snapshot in [(self._text, None), *sorted(self._snapshots, key=lambda x: -x[0].shape[1])]:
            if known is None or known.shape[1] > text.shape[1]:
                continue
            follows = (text[:, None, : known.shape[1]] == known).all(-1)  # each row, each known row
            if follows.any(1).all():
                if snapshot is not None:
                    self._executable.restore(snapshot)
                if not follows.diagonal().all():
                    self._executable.signatures["reorder"](follows.argmax(1))
                return int(known.shape[1])
        if self._start is None:
            self._executable.reset()
        else:
            self._executable.restore(self._start)
        return 0


class _Encoder(torch.nn.Module):
    def __init__(self, reader: _Reader, main_input_name: str, *, reads_mask: bool) -> None:
        super().__init__()
        self._reader, self.main_input_name, self._reads_mask = reader, main_input_name, reads_mask

    def forward(self, *args: Any, attention_mask: torch.Tensor | None = None, **options: Any) -> BaseModelOutput:
        """`generate` passes only the arguments that are named here, and the source."""
        source = args[0] if args else options[self.main_input_name]
        if len(source) > 1:
            raise UsageError(f"a compiled model reads one source at a time, not {len(source)}")
        if self._reads_mask:
            _refuse_padding(attention_mask)
        return BaseModelOutput(self._reader.encode((source.float() if source.is_floating_point() else source).numpy()))


class _Compiled:
    """Goes before the model's own class, which keeps all that is particular to its `generate`."""

    _reader: _Reader
    config: Any
    main_input_name: str
    device, dtype = torch.device("cpu"), torch.float32

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_encoder(self, *args: Any, **options: Any) -> _Encoder:
        return _Encoder(self._reader, self.main_input_name, reads_mask=not hears_whole_windows(self.config))

    def generate(self, *args: Any, **options: Any) -> Any:
        own = inspect.signature(super().forward).parameters  # type: ignore[misc]
        lost = own.keys() - inspect.signature(self.forward).parameters.keys()
        self._refuse_other_inputs({k: x for k, x in options.items() if k in lost or isinstance(x, transformers.Cache)})
        try:
            return super().generate(*args, **options)  # type: ignore[misc]
        finally:
            self._reader.hand_back()

    def _assisted_decoding(self, *args: Any, **options: Any) -> NoReturn:
        raise UsageError(
            "assisted generation crops a cache, and a compiled model returns none; leave out assistant_model and "
            "prompt_lookup_num_tokens, or check drafts yourself, with logits_to_keep= and restore()"
        )

    def _refuse_other_inputs(self, options: dict[str, Any]) -> None:
        for name, x in options.items():
            if isinstance(x, torch.Tensor | transformers.Cache) and name != self.main_input_name:
                raise UsageError(f"a compiled model takes no {name}; it needs only the whole text, and any source")

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        """`generate` accepts the arguments of `forward` only if it finds the name `kwargs` here."""
        if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
            raise UsageError("a compiled model gives logits alone, and no attention weights or hidden states")
        prefix = "decoder_" * self.config.is_encoder_decoder
        given = {name: kwargs.get(name) for name in ("encoder_outputs", f"{prefix}attention_mask")}
        kept = kwargs.get("logits_to_keep", 0)  # Whisper's detector of silence wants them all
        return given | {f"{prefix}input_ids": input_ids, "logits_to_keep": kept, "is_a_step": True}

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        input_features: Any = None,
        logits_to_keep: int = 0,
        is_a_step: bool = False,
        **options: Any,
    ) -> Any:
        """The tokens whose logits are kept are read one by one. Between the steps of `generate`, the state is ours."""
        reader, has_encoder = self._reader, self.config.is_encoder_decoder
        self._refuse_other_inputs(options)
        if has_encoder and encoder_outputs is None:
            source = options.get(self.main_input_name, input_ids if input_features is None else input_features)
            self.get_encoder()(source, attention_mask=attention_mask)
        elif has_encoder and (reader.encoded is None or not torch.equal(encoder_outputs[0][-1:], reader.encoded)):
            raise UsageError("encoder_outputs must be what this model's get_encoder() returned last")
        text = (decoder_input_ids if has_encoder else input_ids).numpy().astype(np.int64)
        _refuse_padding(mask := decoder_attention_mask if has_encoder else attention_mask)
        if mask is not None and mask.shape[-1] > text.shape[1]:
            raise UsageError("a compiled model takes the whole text, and returns no cache; pass use_cache=False")
        if len(text) > reader.sequences:
            raise UsageError(f"this needs {len(text)} sequences at once; load the model with sequences={len(text)}")
        try:
            ends = range(1, text.shape[1] + 1)[-logits_to_keep:]
            logits = torch.from_numpy(np.stack([reader.logits(text[:, :end]) for end in ends], 1))
        finally:
            if not is_a_step:
                reader.hand_back()
        return (Seq2SeqLMOutput if has_encoder else CausalLMOutputWithPast)(logits=logits)


def _refuse_padding(mask: torch.Tensor | None) -> None:
    if mask is not None and not mask.all():
        raise UsageError(
            "a compiled model has no padding tokens or frames; give inputs of one length, or one at a time"
        )


def adapted(executable: Executable, model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        model = _without_weights(model)
    if not hasattr(model, "generate"):
        raise UsageError(f"give the transformers model that was compiled, or its name, not a {type(model).__name__}")
    needed = ["encode", "decode"] if model.config.is_encoder_decoder else ["main"]
    if not isinstance(executable, Executable) or not executable.signatures.keys() >= set(needed):
        raise UsageError(f"give what tosakit.compile made of a {type(model).__name__} that was loaded with context=")
    result = with_mixins(model, _Compiled)
    result._reader, result.generation_config = _Reader(executable, needed[-1]), copy.deepcopy(model.generation_config)
    return result


def _without_weights(name: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config).eval()
    with suppress(OSError):  # it has none, and keeps what its configuration says
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model
