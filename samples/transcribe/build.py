"""Write what transcribe.c is built from: Whisper and its log-mel features as C libraries, and its vocabulary.

python samples/transcribe/build.py whisper --scheme int8-dynamic
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tosakit


def write_libraries(folder: Path, model: Any, extractor: Any, scheme: str | None) -> None:
    window, filters = torch.hann_window(extractor.n_fft), torch.from_numpy(extractor.mel_filters).float().T

    def log_mel(samples: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(samples, extractor.n_fft, extractor.hop_length, window=window, return_complex=True)
        bels = (filters @ torch.view_as_real(spectrum).square().sum(-1)[:, :-1]).clamp(min=1e-10).log10()
        return (torch.maximum(bels, bels.max() - 8)[None] + 4) / 4

    tosakit.export(log_mel, folder, (torch.zeros(extractor.n_samples),), emit="c", name="mel", self_test=False)
    module = tosakit.load(model, context=model.config.max_target_positions)
    module = tosakit.quantize(module, scheme) if scheme else module
    tosakit.export(module, folder, emit="c", name="whisper", self_test=False)


def write_vocabulary(folder: Path, pieces: list[bytes | None], prompt: list[int], end: int) -> None:
    """A token without a piece is never picked."""
    texts = ("0" if piece is None else '"' + "".join(f"\\{byte:03o}" for byte in piece) + '"' for piece in pieces)
    lines = [f"enum {{ END_OF_TEXT = {end} }};", f"static const int64_t PROMPT[] = {{{', '.join(map(str, prompt))}}};"]
    lines += ["static const char *const PIECES[] = {", *(f"  {text}," for text in texts), "};\n"]
    (folder / "vocabulary.h").write_text("\n".join(lines), encoding="ascii")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile Whisper for transcribe.c.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--scheme", help="such as int8-dynamic; float32 without it")
    arguments = parser.parse_args()
    processor = AutoProcessor.from_pretrained(arguments.model, language=arguments.language, task="transcribe")
    model = AutoModelForSpeechSeq2Seq.from_pretrained(arguments.model).float().eval()
    write_libraries(arguments.folder, model, processor.feature_extractor, arguments.scheme)

    tokenizer, byte_of = processor.tokenizer, {letter: byte for byte, letter in bytes_to_unicode().items()}
    end, suppressed = tokenizer.eos_token_id, set(model.generation_config.suppress_tokens or ())
    words = enumerate(tokenizer.convert_ids_to_tokens(list(range(end))))
    pieces = [None if token in suppressed else bytes(map(byte_of.__getitem__, word)) for token, word in words]
    write_vocabulary(arguments.folder, [*pieces, b""], tokenizer.prefix_tokens, end)


if __name__ == "__main__":
    main()
