"""Kernels skip the rows that a call has padded, but only where no result depends on them."""

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tests.compiler.cpu.stages import plan_of

SIZE, WIDTH = 36, 32


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.dense = body, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, other):
        return self.body(self, x, other)

    def attend(self, queries, memory, visible=None):
        inputs = zip(self.dense, (queries, memory, memory), strict=False)
        heads = [layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer, x in inputs]
        mixed = nn.functional.scaled_dot_product_attention(*heads, visible).transpose(1, 2).flatten(2)
        return nn.functional.layer_norm(queries + self.dense[3](mixed).tanh(), [WIDTH])


def encoder(layers, x, mask):
    for _ in range(2):
        x = layers.attend(x, x, mask[:, None, None] > 0)
    return x, x[:, 0], (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def decoder(layers, x, _):
    return (layers.attend(x, x, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()),)


def memory_of_the_same_size(layers, x, memory):
    return (layers.attend(x, memory),)


def sum_without_a_mask(layers, x, _):
    return ((x @ layers.dense[0].weight).sum(1),)


def gated_sum(layers, x, mask):
    return (((x @ layers.dense[0].weight) * (mask[..., None] + 1)).sum(1),)


def reversed_rows(layers, x, _):
    return (layers.dense[1](layers.dense[0](x.flip(1)).tanh().flip(1)),)


def next_row(layers, x, _):
    y = x @ layers.dense[0].weight
    return (y + nn.functional.pad(y[:, 1:], (0, 0, 0, 1)),)


def inputs_for(body, batch, length):
    x = torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(length))
    return x, torch.randn(batch, SIZE, WIDTH) if body is memory_of_the_same_size else torch.ones(batch, length)


def skipping(module):
    """How many of the dense layers and convolutions do, and how many there are."""
    stages = [stage for phase in plan_of(module).phases for stage in phase.stages if stage.name.startswith("conv")]
    return sum(bool(stage.padded) for stage in stages), len(stages)


def check(compiled, model, full, inputs):
    compiled(*(np.full(x.shape, np.nan, np.float32) for x in full))  # whatever is skipped keeps these
    with torch.no_grad():
        expected = model(*inputs)
    results = compiled(*(x.numpy() for x in inputs))
    for result, wanted in zip(results if len(expected) > 1 else [results], expected, strict=True):
        np.testing.assert_allclose(result, wanted.numpy(), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("body", "threads", "skipped"),
    [
        (encoder, 1, (8, 8)),
        (encoder, 2, (8, 8)),
        (decoder, 1, (4, 4)),
        (memory_of_the_same_size, 1, (2, 4)),
        (sum_without_a_mask, 1, (1, 1)),
        (gated_sum, 1, (1, 1)),
        (reversed_rows, 1, (1, 2)),
        (next_row, 1, (0, 1)),
    ],
)
def test_a_padded_sequence_gives_what_torch_does_without_padding(body, threads, skipped):
    model, full = Layers(body).eval(), inputs_for(body, 2, SIZE)
    dims = {"x": ("_", "seq", "_")} | ({} if body is memory_of_the_same_size else {"other": ("_", "seq")})
    module = tosakit.load(model, full, dims=dims, sizes={"seq": [SIZE]}, pad=["seq"])
    assert skipping(module) == skipped
    compiled = tosakit.compile(module, threads=threads)
    for length in (1, 7, 16, 17, 33, SIZE, 35):
        check(compiled, model, full, inputs_for(body, 2, length))


def test_two_axes_are_skipped_at_once():
    model, full = Layers(encoder).eval(), inputs_for(encoder, 3, SIZE)
    dims = {"x": ("n", "seq", "_"), "other": ("n", "seq")}
    module = tosakit.load(model, full, dims=dims, sizes={"n": [3], "seq": [SIZE]}, pad=["n", "seq"])
    compiled = tosakit.compile(module, threads=1)
    for batch, length in ((1, 5), (2, SIZE), (3, 20), (2, 19)):
        check(compiled, model, full, inputs_for(encoder, batch, length))


def test_a_padded_batch_of_images():
    class Network(nn.Sequential):
        def forward(self, x):
            return (super().forward(x),)

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)
    model, full = Network(*layers, nn.Flatten(), nn.Linear(8, 4)).eval(), [torch.randn(5, 3, 10, 10)]
    module = tosakit.load(model, tuple(full), dims={"x": ("n", "_", "_", "_")}, sizes={"n": [5]}, pad=["n"])
    assert skipping(module) == (3, 3)
    compiled = tosakit.compile(module, threads=1)
    for batch in (1, 5, 3):
        check(compiled, model, full, [full[0][:batch]])
