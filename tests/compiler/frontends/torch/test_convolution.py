"""conv2d and conv_transpose2d as PyTorch defines them: outputs and gradients, by both routes, in both dtypes."""

from functools import cache
from itertools import product

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import Suite, assert_agree, floats, torch

F = torch.nn.functional
CONVOLUTIONS = {"tosa.conv2d", "tosa.depthwise_conv2d", "tosa.transpose_conv2d"}

# Whatever a row leaves out is as here. `sides` pads (left, right, top, bottom) apart from the op.
DEFAULTS = {"batch": 1, "channels": (2, 3), "size": (6, 5), "kernel": (3, 2), "sides": None}
SWEEP = {
    "plain": {},
    "stride": {"stride": 2},
    "padding": {"padding": 1},
    "dilation": {"dilation": 2},
    "together": {"stride": 2, "padding": 2, "dilation": 2},
    "per_axis": {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)},
    "per_side": {"sides": (0, 2, 1, 0)},
    "grouped": {"channels": (4, 6), "groups": 2},
    "depthwise": {"channels": (3, 3), "groups": 3},
    "multiplier": {"channels": (2, 4), "groups": 2},
    "one_pixel_by_stride": {"size": (4, 3), "stride": 3},
    "one_pixel_by_dilation": {"size": (5, 3), "dilation": 2},
    "stride_over_kernel": {"size": (9, 8), "stride": 4},
    "everything": {
        "batch": 2,
        "channels": (4, 6),
        "groups": 2,
        "stride": (2, 3),
        "padding": (1, 2),
        "dilation": (2, 1),
    },
}
TRANSPOSED_SWEEP = SWEEP | {
    "one_pixel_by_stride": {"size": (2, 2), "kernel": (3, 3), "stride": 2, "padding": 2},
    "one_pixel_by_dilation": {"size": (1, 1), "kernel": (3, 3), "dilation": 2, "padding": 2},
    "output_padding": {"stride": (2, 3), "output_padding": (1, 2)},
    "everything": SWEEP["everything"] | {"output_padding": (1, 2)},
}
# The default run has these rows, and the slow run has the others.
QUICK = ("everything", "multiplier")


class Layer(torch.nn.Module):
    """Two passes over one weight, with and without the bias, so its gradient and the input's are sums."""

    def __init__(self, row, transposed, dtype):
        super().__init__()
        self.options, self.transposed = DEFAULTS | row, transposed
        batch, (inputs, outputs), size, kernel, self.sides = (self.options.pop(key) for key in DEFAULTS)
        groups = self.options.get("groups", 1)
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        self.weight = torch.nn.Parameter(floats(*channels, *kernel, dtype=dtype))
        self.bias = torch.nn.Parameter(floats(outputs, dtype=dtype))
        self.example = floats(batch, inputs, *size, dtype=dtype)

    def forward(self, x, weight=None):
        weight = self.weight if weight is None else weight
        return [self.convolve(x, weight, self.bias), self.convolve(x, weight, None)]

    def convolve(self, x, weight, bias):
        if self.transposed:
            y = F.conv_transpose2d(x, weight, bias, **self.options)
            return F.pad(y, [-amount for amount in self.sides]) if self.sides else y
        return F.conv2d(F.pad(x, self.sides) if self.sides else x, weight, bias, **self.options)


@cache
def sweep(transposed, dtype, quick):
    """The last layer takes its weight as an input, since kernels treat stored weights differently."""
    rows = {name: row for name, row in (TRANSPOSED_SWEEP if transposed else SWEEP).items() if (name in QUICK) == quick}
    layers = {name: Layer(row, transposed, dtype) for name, row in rows.items()}
    cases = {name: (layer, layer.example) for name, layer in layers.items()}
    layer = Layer(SWEEP["everything" if quick else "together"], transposed, dtype)
    return Suite(cases | {"weight_as_input": (layer, layer.example, layer.weight.detach() * 2)}, gradients=True)


def sweep_cases():
    """float64 has no native convolution, so its second route differs only in that no other pass has run."""
    for transposed, rows in ((False, SWEEP), (True, TRANSPOSED_SWEEP)):
        entries = [*((name, name in QUICK) for name in rows), ("weight_as_input", True), ("weight_as_input", False)]
        for dtype, passes, (name, quick) in product(("float32", "float64"), ("default", "conv2d-to-matmul"), entries):
            is_slow = not quick or (dtype, passes) == ("float64", "conv2d-to-matmul")
            label = f"{'conv_transpose2d' if transposed else 'conv2d'}-{dtype}-{passes}-{name}"
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(transposed, getattr(torch, dtype), quick, passes, name, id=label, marks=marks)


@pytest.mark.parametrize(("transposed", "dtype", "quick", "passes", "name"), list(sweep_cases()))
def test_outputs_and_gradients(transposed, dtype, quick, passes, name):
    sweep(transposed, dtype, quick).check(name, passes)


def test_the_routes_differ():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3), torch.nn.Conv2d(4, 4, 2, groups=4), torch.nn.ConvTranspose2d(4, 2, 3, 2)
    )
    module = tosakit.load(model, (floats(1, 2, 6, 6),), gradients=True)
    assert {op.name for op in tosakit.optimize(module).walk()} >= CONVOLUTIONS
    assert not {op.name for op in tosakit.optimize(module, "conv2d-to-matmul").walk()} & CONVOLUTIONS


def test_float64_is_never_narrowed():
    module = sweep(True, torch.float64, True).module
    assert {y.dtype.name for op in module.walk() for y in op.results if y.dtype.kind == "f"} == {"float64"}


def test_layers_with_stored_weights():
    nn = torch.nn
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(64, 64, 3, groups=2), (1, 64, 5, 5)),
        (nn.Conv2d(64, 64, 3, groups=32), (1, 64, 5, 5)),
        (nn.Conv1d(2, 16, 1), (1, 2, 7)),
        (nn.Conv1d(2, 4, 3, stride=2, dilation=2, padding=1, groups=2), (2, 9)),
        (nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(3, 1)), (1, 2, 5, 6)),
        *((nn.Conv2d(2, 3, 3, padding=2, padding_mode=m), (1, 2, 4, 5)) for m in ("reflect", "replicate", "circular")),
        (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), padding=(1, 0, 0)), (1, 2, 3, 4, 3)),
        (nn.ConvTranspose1d(2, 3, 3, stride=2, padding=1, output_padding=1), (1, 2, 5)),
        (nn.ConvTranspose2d(4, 2, 3, stride=2, dilation=2, groups=2), (1, 4, 3, 3)),
        (nn.ConvTranspose3d(2, 2, 2, stride=2), (1, 2, 2, 3, 2)),
    ]
    inputs = [floats(*shape) for _, shape in layers]

    def model(*xs):
        return [layer(x) for (layer, _), x in zip(layers, xs, strict=True)]

    assert_agree(tosakit.compile(model, inputs, threads=1)(*inputs), model(*inputs))
