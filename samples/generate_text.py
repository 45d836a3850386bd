"""Greedy text generation with a compiled distilgpt2, checked against PyTorch's. Needs `torch` and transformers.

python samples/generate_text.py "The best way to learn a language is"
"""

import argparse
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tosakit


class NextToken(torch.nn.Module):
    """The likeliest token after `position`. Attention is causal, so whatever follows that position has no effect."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=position).logits.argmax()


def generate(model: torch.nn.Module, prompt: list[int], count: int) -> list[int]:
    """Shapes are static, so the model is compiled for the final length and reads a text that is partly blank."""
    tokens = np.array([prompt + [0] * count])
    next_token = tosakit.compile(NextToken(model), (tokens, np.array([0])))
    for position in range(len(prompt), tokens.size):
        tokens[0, position] = next_token(tokens, np.array([position - 1]))
    return tokens[0].tolist()


def generate_in_torch(model: torch.nn.Module, prompt: list[int], count: int) -> list[int]:
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), **options)[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with a compiled language model.")
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    prompt = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    ours, theirs = (run(model, prompt, arguments.tokens) for run in (generate, generate_in_torch))
    print(tokenizer.decode(ours))
    if ours != theirs:
        sys.exit(f"PyTorch wrote something else:\n{tokenizer.decode(theirs)}")
    print(f"All {arguments.tokens} new tokens are the ones that PyTorch picks.")


if __name__ == "__main__":
    main()
