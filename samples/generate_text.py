"""Stream text from a compiled language model, and check it against PyTorch's. Needs `torch` and transformers.

python samples/generate_text.py "The best way to learn a language is"
python samples/generate_text.py --model HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tosakit

CHUNK = 16  # a prompt is read this many tokens at a time, and what is left of it one by one


def generate(model: torch.nn.Module, prompt: list[int], count: int, weights: str = "float32") -> Iterator[int]:
    """The likeliest token, `count` times. The module remembers the text, so each call gets only what is new."""
    sizes = [1, CHUNK] if len(prompt) >= CHUNK else [1]
    module = tosakit.load(model, context=len(prompt) + count, sizes={"seq": sizes})
    decoder = tosakit.compile(module if weights == "float32" else tosakit.quantize(module, f"{weights}-weights"))
    unread = prompt
    for _ in range(count):
        while unread:
            length = CHUNK if len(unread) >= CHUNK else 1
            logits, unread = decoder(np.array([unread[:length]])), unread[length:]
        unread = [int(logits.argmax())]
        yield unread[0]


def generate_in_torch(model: torch.nn.Module, prompt: list[int], count: int) -> list[int]:
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": count, "eos_token_id": None}
    text = model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), **options)
    return text[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with a compiled language model.")
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add, at most")
    parser.add_argument("--weights", choices=["float32", "int8", "int4"], default="float32")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    prompt = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    printer, ours = TextStreamer(tokenizer, skip_special_tokens=True), []
    try:
        for token in generate(model, prompt, arguments.tokens, arguments.weights):
            printer.put(np.array([token] if ours else [*prompt, token]))
            ours.append(token)
            if token == tokenizer.eos_token_id:
                break
    except tosakit.Error as error:
        sys.exit(str(error))
    printer.end()
    if arguments.weights != "float32":
        return
    if ours != (theirs := generate_in_torch(model, prompt, len(ours))):
        sys.exit(f"PyTorch wrote something else:\n{tokenizer.decode(prompt + theirs)}")
    print(f"All {len(ours)} new tokens are the ones that PyTorch picks.")


if __name__ == "__main__":
    main()
