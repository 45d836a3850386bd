"""A language model with its cache, on compact weights: compile time, size, speed, and distance from float32."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tosakit
from benchmarks.common import ROOT, print_table

CONTEXT, PROMPT, STEPS, DEPTH, TURNS = 2048, 128, 64, 1024, 3


def one_text(model: tosakit.Executable, tokens: np.ndarray) -> tuple[list[float], np.ndarray]:
    """The seconds of a prompt, of a token after it and of one deep in the text; the logits of the first tokens."""

    def timed(start: int, count: int) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        logits = model(tokens[:, start : start + count])
        return time.perf_counter() - began, logits

    model.reset()
    prompt, _ = timed(0, PROMPT)
    early = [timed(PROMPT + step, 1) for step in range(STEPS)]
    model.reset()
    for start in range(0, DEPTH, PROMPT):
        timed(start, PROMPT)
    late = [timed(DEPTH + step, 1) for step in range(STEPS // 4)]
    medians = (statistics.median(seconds for seconds, _ in steps) for steps in (early, late))
    return [prompt, *medians], np.concatenate([logits for _, logits in early])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE", help=f"of more than {DEPTH + STEPS} tokens")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model).float().eval()
    tokens = np.array([AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8")[:12_000])])
    with torch.no_grad():
        exact = model(torch.from_numpy(tokens[:, : PROMPT + STEPS])).logits[0, PROMPT:].log_softmax(-1)

    started = time.perf_counter()
    imported = tosakit.load(model, context=CONTEXT)
    importing, rows = time.perf_counter() - started, []
    for scheme in ("int8-weights", "int4-weights", "int8-dynamic", "int4-dynamic"):
        started = time.perf_counter()
        small = tosakit.quantize(imported, scheme)
        preparing = importing + time.perf_counter() - started
        for threads in (1, 2):
            started = time.perf_counter()
            compiled = tosakit.compile(small, threads=threads)
            seconds = preparing + time.perf_counter() - started
            with tempfile.TemporaryDirectory() as folder:
                compiled.save(path := Path(folder, "model.vmfb"))
                size = path.stat().st_size
            times, logits = zip(*(one_text(compiled, tokens) for _ in range(TURNS)), strict=True)
            divergence = (exact.exp() * (exact - torch.from_numpy(logits[0]).log_softmax(-1))).sum(-1).mean()
            speeds = (f"{1e3 * each:.3g}" for each in np.median(times, axis=0))
            rows.append([scheme, threads, f"{seconds:.0f}", f"{size / 1e6:.0f}", *speeds, f"{divergence:.2g}"])
    header = ["Scheme", "Threads", "Import to module, s", "Module, MB", f"Prompt of {PROMPT}, ms", "Token, ms"]
    print_table(args.model, [*header, f"Token after {DEPTH:,}, ms", "KL divergence"], rows)


if __name__ == "__main__":
    main()
