"""Random chains of ops that mix positions agree with eager PyTorch at every length."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import tosakit
from tests.compiler.frontends.torch.varying import check, loaded, seeded

BATCH, TIME, WIDTH = 2, 19, 8
FILTERS, DEPTHWISE, DENSE = seeded(WIDTH, WIDTH, 3) / 4, seeded(WIDTH, 1, 5) / 2, seeded(WIDTH, WIDTH) / 3
POSITIONS = seeded(4096, WIDTH)


def in_time(function):
    return lambda x: function(x.mT).mT


def assigned(x):
    y = x.clone()
    y[:, ::2] = x[:, ::2].flip(1)
    return y


# Each takes `[batch, time, WIDTH]` to the same with any time but 0.
STEPS = {
    "dense": lambda x: (x @ DENSE).tanh(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x @ DENSE, x),
    "causal_attention": lambda x: F.scaled_dot_product_attention(x, x, x @ DENSE, is_causal=True),
    "softmax": lambda x: x.softmax(1) * x.shape[1],
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "peak": lambda x: torch.maximum(x - 2, x.amax() - 3),
    "across_items": lambda x: x + x.amin(0) + x.flatten(0, 1).logsumexp(0),
    "group_norm": in_time(lambda x: F.group_norm(x, 2)),
    "convolution": in_time(lambda x: F.conv1d(x, FILTERS, padding=2, dilation=2)),
    "strided": in_time(lambda x: F.conv1d(x, FILTERS, stride=2, padding=1)),
    "depthwise": in_time(lambda x: F.conv1d(x, DEPTHWISE, padding="same", groups=WIDTH)),
    "transposed": in_time(lambda x: F.conv_transpose1d(x, FILTERS, stride=2, padding=1)),
    "max_pool": in_time(lambda x: F.max_pool1d(x - 3, 3, 2, 1)),
    "avg_pool": in_time(lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False)),
    "interpolate": in_time(lambda x: F.interpolate(x, scale_factor=1.5, mode="linear")),
    "replicate": in_time(lambda x: F.pad(x, (1, 2), "replicate")),
    "constant_pad": lambda x: F.pad(x, (0, 0, 2, 1), value=0.5),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "tail": lambda x: x[:, -7:],
    "every_other": lambda x: x[:, ::2],
    "last": lambda x: x + x[:, -1:],
    "concat": lambda x: torch.cat([x[:, :4], -x], 1),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "scramble": lambda x: x.mT.reshape(x.shape),
    "cumsum": lambda x: x.cumsum(1) / 3,
    "sort": lambda x: x.sort(1).values,
    "positions": lambda x: x + POSITIONS[: x.shape[1]],
    "assign": assigned,
}


def check_graph(seed, backend="tuned"):
    chance = random.Random(seed)
    chains = [chance.sample(sorted(STEPS), 4) for _ in range(2)]

    def model(x):
        return [[*itertools.accumulate(chain, lambda y, name: STEPS[name](y), initial=x)][-1] for chain in chains]

    print(chains)
    module = loaded(model, ("batch", "time", WIDTH), batch=BATCH, time=TIME)
    shapes = itertools.product(range(1, BATCH + 1), range(1, TIME + 1))
    check(tosakit.compile(module, backend=backend, threads=1), model, (seeded(*shape, WIDTH) for shape in shapes))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_every_length_is_right_among_nans(seed):
    check_graph(seed)


@pytest.mark.slow
def test_so_it_is_on_irees_kernels():
    check_graph(6, "iree")
