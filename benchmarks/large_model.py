"""A Llama of 1.3 billion seeded random parameters, compiled to int4: time, memory, and how fast its module opens."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tosakit
from benchmarks.common import command_cost, print_table

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 26, "vocab_size": 32000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}


def build(path: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, **HEADS)).eval()
    path.with_suffix(".txt").write_text(str(model.num_parameters()))
    module = tosakit.load(model, context=2048, sizes={"seq": [1, 128]})
    tosakit.compile(tosakit.quantize(module, "int4-weights")).save(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.vmfb")
        seconds, peak = command_cost([sys.executable, "-m", "benchmarks.large_model", path])
        parameters, size = int(path.with_suffix(".txt").read_text()), path.stat().st_size
        started = time.perf_counter()
        model = tosakit.load_executable(path)
        opened = time.perf_counter()
        assert np.isfinite(model(np.int64([[1]]))).all()
        called = time.perf_counter()
    row = [f"{parameters / 1e9:.2f}", f"{seconds:.0f}", f"{peak / 4 / parameters:.2f}", f"{size / 1e6:.0f}"]
    header = ["Parameters, billions", "Making and compiling, s", "Peak memory over float32 weights", "Module, MB"]
    row += [f"{opened - started:.2f}", f"{called - opened:.2f}"]
    print_table("A large model", [*header, "Opening, s", "First call, s"], [row])


if __name__ == "__main__":
    build(Path(sys.argv[1])) if sys.argv[1:] else main()
