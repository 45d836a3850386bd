"""Transcribe a recording of any length with a compiled Whisper. Needs `torch` and transformers.

python samples/transcribe/transcribe.py talk.wav --scheme int8-dynamic
"""

import argparse
import sys
from typing import Any

import numpy as np
import soundfile
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import tosakit


def transcribe(model: Any, processor: Any, samples: np.ndarray, language: str | None) -> list[str]:
    """A line for each phrase. `generate` moves its window of 30 seconds on by the timestamps that it reads."""
    extractor = processor.feature_extractor
    padding = "longest" if len(samples) > extractor.n_samples else "max_length"
    options = {"truncation": False, "padding": padding, "return_attention_mask": True, "return_tensors": "pt"}
    features = extractor(samples, sampling_rate=extractor.sampling_rate, **options)
    result = model.generate(**features, language=language, return_timestamps=True, return_segments=True)
    return [
        f"[{float(x['start']):7.2f} to {float(x['end']):7.2f}]{processor.decode(x['tokens'], skip_special_tokens=True)}"
        for x in result["segments"][0]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe a recording with a compiled Whisper.")
    parser.add_argument("recording", help="at 16 kHz")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--language", help="such as en; detected without it")
    parser.add_argument("--scheme", help="such as int8-dynamic; float32 without it")
    arguments = parser.parse_args()
    try:
        samples, rate = soundfile.read(arguments.recording, dtype="float32", always_2d=True)
        processor = AutoProcessor.from_pretrained(arguments.model)
        if rate != (wanted := processor.feature_extractor.sampling_rate):
            sys.exit(f"the recording is at {rate} Hz; convert it with: ffmpeg -i RECORDING -ar {wanted} new.wav")
        model = AutoModelForSpeechSeq2Seq.from_pretrained(arguments.model).float().eval()
        module = tosakit.load(model, context=model.config.max_target_positions)
        executable = tosakit.compile(tosakit.quantize(module, arguments.scheme) if arguments.scheme else module)
        compiled = tosakit.as_transformers(executable, model)
        print("\n".join(transcribe(compiled, processor, samples.mean(1), arguments.language)))
    except (tosakit.Error, soundfile.SoundFileError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
