"""A model on torch's `meta` device, with stand-ins for its weights. It can be costed, and gives no real results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tosakit.compiler.frameworks.torch import trees
from tosakit.compiler.frameworks.torch.memory import assign, preserved


@contextmanager
def stand_in_weights(model: Any) -> Iterator[None]:
    """Each repeats one number, so it takes no memory. The numbers differ, so that no two weights are merged."""
    root = [model]
    stand_ins: dict[int, torch.Tensor] = {}
    with preserved(root) as before:
        for path, tensor in before.tensors.items():
            if not tensor.is_meta:
                continue
            if id(tensor) not in stand_ins:
                dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
                number = 1 + (len(stand_ins) + 1) / 1024 if dtype.is_floating_point else 0
                splat = torch.full((), number, dtype=dtype, device="cpu").expand(tensor.shape)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                stand_ins[id(tensor)] = torch.nn.Parameter(splat, tensor.requires_grad) if is_parameter else splat
            assign(root, path, stand_ins[id(tensor)])
        yield


def stand_in_examples(examples: Any) -> Any:
    tensors = (leaf for _, leaf in trees.leaves(examples))
    real = (torch.zeros_like(x, device="cpu") if getattr(x, "is_meta", False) else x for x in tensors)
    return trees.replace_leaves(examples, real.__next__)
