"""One module of a text encoder for every length from 1 to 128, against ONNX Runtime, which takes any length."""

import argparse
import functools
import statistics
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import tosakit
from benchmarks.common import MODELS, print_table

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BOUND = 128
LENGTHS, SHOWN = range(1, BOUND + 1), (1, 12, 20, 48, 96, BOUND)
_TURNS = 2


def tokens(length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def build(path: Path, threads: int) -> None:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL).eval()
    example = {name: torch.from_numpy(x) for name, x in tokens(BOUND).items()}
    started = time.process_time()
    module = tosakit.load(model, example, dims=dict.fromkeys(example, ("_", "seq")), sizes={"seq": BOUND}, pad=["seq"])
    loaded = time.process_time()
    compiled = tosakit.compile(module, threads=threads)
    compiled.save(path)
    seconds = [f"{loaded - started:.0f}", f"{time.process_time() - loaded:.0f}"]

    def error(length: int) -> float:
        with torch.no_grad():
            expected = model(**{name: torch.from_numpy(x) for name, x in tokens(length).items()}).values()
        return max(
            np.abs(y - wanted.numpy()).max() for y, wanted in zip(compiled(tokens(length)), expected, strict=True)
        )

    weights = sum(parameter.nbytes for parameter in model.parameters())
    row = [MODEL, *seconds, f"{path.stat().st_size / weights:.3f}", f"{max(map(error, LENGTHS)):.1e}"]
    header = ["Model", "Import, CPU s", "Passes and kernels, CPU s", "Module over weights", "Largest error from torch"]
    print_table(f"One module for up to {BOUND} tokens", header, [row])


def measure(path: Path, threads: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its workers would take our cores
    theirs = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    ours = tosakit.load_executable(path, threads)
    times = {}
    for length in LENGTHS:
        given = tokens(length)
        feed = given | {"token_type_ids": np.zeros((1, length), np.int64)}
        calls = functools.partial(ours, given), functools.partial(theirs.run, None, feed)
        times[length] = np.min([[timeit.timeit(call, number=1) for call in calls] for _ in range(_TURNS)], axis=0)
    rows = [[n, *(f"{t * 1e3:.2f}" for t in times[n]), f"{np.divide(*times[n]):.2f}"] for n in SHOWN]
    rows.append(["geomean of all", "", "", f"{statistics.geometric_mean(a / b for a, b in times.values()):.2f}"])
    print_table(
        f"Best of {_TURNS}, on {threads} thread(s)", ["Tokens", "tosakit, ms", "ONNX Runtime, ms", "Ratio"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=["build", "measure"], help="the module is kept in between")
    args = parser.parse_args()
    MODELS.mkdir(parents=True, exist_ok=True)
    for step in (build, measure):
        if args.only in (None, step.__name__):
            step(MODELS / f"minilm_{args.threads}.vmfb", args.threads)


if __name__ == "__main__":
    main()
