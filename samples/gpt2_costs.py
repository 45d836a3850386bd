"""What GPT-2's layers cost, as numbers and as formulas. Needs the `torch` extra and transformers."""

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

import tosakit

WIDTH, VOCABULARY = 768, 50257
HIDDEN, TOKENS = torch.zeros(1, 128, WIDTH), torch.zeros(1, 128, dtype=torch.int64)
LAYERS = {
    "Conv1D": (Conv1D(3 * WIDTH, WIDTH), HIDDEN),
    "NewGELUActivation": (NewGELUActivation(), HIDDEN),
    "Embedding": (torch.nn.Embedding(VOCABULARY, WIDTH), TOKENS),
}


def main() -> None:
    for name, (layer, example) in LAYERS.items():
        module = tosakit.load(layer, example)
        [spec] = module.signatures[0].inputs
        numbers = tosakit.cost(module)
        dims = {spec.name: ("batch", "seq_len", *spec.shape[2:])}
        formulas = tosakit.cost(layer, example_inputs=example, dims=dims, weight_bytes="w", activation_bytes="a")
        print(f"{name} on {spec}, and for w bytes a weight and a bytes an activation")
        for count in ("flops", "bytes_read", "bytes_written"):
            print(f"  {count:<13}  {getattr(numbers, count):>11,}  {getattr(formulas, count)}")


if __name__ == "__main__":
    main()
