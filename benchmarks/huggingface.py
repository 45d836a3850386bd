"""Real models from Hugging Face: agreement with eager PyTorch, latency, and what compiling them takes.

python -m benchmarks.huggingface [NAME ...] [--only agreement|latency|compiling]
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForMaskedLM

import tosakit
from benchmarks.common import command_cost, keras_model, print_table
from tosakit.measuring.timing import interleave

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", AutoModelForCausalLM),
    "distilbert": ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", AutoModelForImageClassification),
    "resnet-50": ("microsoft/resnet-50", AutoModelForImageClassification),
    "resnet-50-v1": ("microsoft/resnet-50", AutoModelForImageClassification),
}
# Keras's ResNet-50 strides in a block's first convolution, where this one strides in the second and does more work.
CHANGES = {"resnet-50-v1": {"downsample_in_bottleneck": True}}
TOKENS, PADDING = 128, 28
TOLERANCE = 1e-4
SECONDS = 12.0  # for each row of timings


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        repository, kind = MODELS[name]
        self.model = kind.from_pretrained(repository, **CHANGES.get(name, {}))
        self.options = {"use_cache": False} if kind is AutoModelForCausalLM else {}
        self.kind = kind
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(x, **self.options, **({} if mask is None else {"attention_mask": mask})).logits

    def inputs(self, seed: int) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(seed)
        if self.kind is AutoModelForImageClassification:
            return (torch.randn(1, 3, 224, 224),)
        tokens = torch.randint(self.model.config.vocab_size, (1, TOKENS))
        mask = (torch.arange(TOKENS) < TOKENS - PADDING * seed).long()[None]
        return (tokens, mask) if self.kind is AutoModelForMaskedLM else (tokens,)


def agreement(names: Sequence[str]) -> bool:
    """On other inputs than each model was traced with."""
    rows, errors = [], []
    for name in names:
        model = Logits(name)
        module, inputs = tosakit.optimize(tosakit.load(model, model.inputs(0))), model.inputs(1)
        transposes = sum(op.name == "tosa.transpose" for op in module.walk())
        got, expected = tosakit.compile(module, passes="none")(*inputs), model(*inputs).numpy()
        errors.append(np.abs(got - expected).max() / np.ptp(expected))
        rows.append([MODELS[name][0], f"{errors[-1]:.1e}", transposes])
    print_table("Hugging Face models against eager PyTorch", ["Model", "Largest error / range", "Transposes"], rows)
    return all(error <= TOLERANCE for error in errors)


def latency(names: Sequence[str]) -> bool:
    """distilgpt2 is also timed in ONNX Runtime, and ResNet-50 against our build of the Keras one."""
    rows = []
    for name in names:
        model = Logits(name)
        inputs = model.inputs(0)
        module = tosakit.optimize(tosakit.load(model, inputs))
        for threads in (1, 2):
            torch.set_num_threads(threads)
            executable, arrays = tosakit.compile(module, passes="none", threads=threads), [x.numpy() for x in inputs]
            rivals = {"eager PyTorch": _bound(torch.inference_mode()(model), *inputs)}
            if name == "distilgpt2":
                rivals["ONNX Runtime"] = _onnx_runtime(model, inputs[0], threads)
            if name.startswith("resnet-50"):
                keras = tosakit.compile(keras_model("resnet50"), threads=threads)
                rivals["tosakit, from Keras"] = _bound(keras, np.moveaxis(arrays[0], 1, -1).copy())
            ours, *theirs = interleave([_bound(executable, *arrays), *rivals.values()], SECONDS)
            for rival, timing in zip(rivals, theirs, strict=True):
                times = [f"{t.median * 1e3:.1f}" for t in (ours, timing)]
                rows.append([name, threads, times[0], rival, times[1], f"{ours.ratio_to(timing):.2f}"])
    print_table("Latency of Hugging Face models", ["Model", "Threads", "tosakit, ms", "Against", "ms", "Ratio"], rows)
    return True


def _bound(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    return lambda: function(*arguments)


def _onnx_runtime(model: Logits, tokens: torch.Tensor, threads: int) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its workers slow the next engine
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (tokens,), path, input_names=["tokens"], external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return _bound(session.run, None, {"tokens": tokens.numpy()})


def compiling(names: Sequence[str]) -> bool:
    """A fresh process loads PyTorch and the model, and compiles it. All of that counts, and so does iree-compile."""
    rows = []
    for name in names:
        weights = sum(parameter.nbytes for parameter in Logits(name).parameters())
        program = f"from benchmarks.huggingface import compile_once; compile_once({name!r})"
        seconds, peak = command_cost([sys.executable, "-c", program])
        rows.append([name, f"{seconds:.1f}", f"{weights / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / weights:.1f}"])
    print_table(
        "Compiling Hugging Face models", ["Model", "Seconds", "Weights, MB", "Peak, MB", "Peak / weights"], rows
    )
    return True


def compile_once(name: str) -> None:
    model = Logits(name)
    tosakit.compile(model, model.inputs(0))


PARTS = {
    "agreement": (agreement, [name for name in MODELS if name not in CHANGES]),
    "latency": (latency, ["distilgpt2", "resnet-50", "resnet-50-v1"]),
    "compiling": (compiling, ["distilgpt2"]),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = [PARTS[arguments.only]] if arguments.only else PARTS.values()
    passed = [run(arguments.names or usual) for run, usual in parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
