"""Chat with a compiled language model. Needs `torch` and transformers.

python samples/chat.py
python samples/chat.py "What is the capital of France?" "And of Italy?" --scheme int8-dynamic
"""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tosakit


def chat(model: Any, tokenizer: Any, questions: Iterable[str], tokens: int) -> None:
    """Each turn gives `generate` the whole conversation, and the compiled model reads only what is new in it."""
    messages, streamer = [], TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        text = model.generate(prompt, max_new_tokens=tokens, streamer=streamer)
        answer = tokenizer.decode(text[0, prompt.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a compiled language model.")
    parser.add_argument("questions", nargs="*", help="without any, each line of standard input is one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--scheme", help="such as int8-dynamic; float32 without it")
    parser.add_argument("--context", type=int, default=2048, help="how many tokens the conversation may have")
    parser.add_argument("--tokens", type=int, default=200, help="how many an answer may have")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    try:
        module = tosakit.load(model, context=arguments.context)
        executable = tosakit.compile(tosakit.quantize(module, arguments.scheme) if arguments.scheme else module)
        print("Ready.", file=sys.stderr)
        chat(tosakit.as_transformers(executable, model), tokenizer, arguments.questions or sys.stdin, arguments.tokens)
    except tosakit.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
