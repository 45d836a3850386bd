"""Recurrent layers, which become loops."""

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import Suite, assert_agree, floats, torch

nn = torch.nn
GIVEN = nn.GRU(3, 4)


class Flat(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *states):
        y, (h, c) = self.layer(x, states or None)
        return y, h, c


def with_given_weights(x, *weights):
    return torch.func.functional_call(GIVEN, dict(zip(dict(GIVEN.named_parameters()), weights, strict=True)), x)


LAYERS = Suite(
    {
        "gru": (nn.GRU(3, 4, 2, batch_first=True, bidirectional=True), floats(2, 7, 3), floats(4, 2, 4)),
        "projected": (Flat(nn.LSTM(3, 5, proj_size=2)), floats(6, 2, 3), floats(1, 2, 2), floats(1, 2, 5)),
        "no_batch_or_bias": (Flat(nn.LSTM(3, 4, bias=False, bidirectional=True)), floats(6, 3)),
        "relu": (nn.RNN(3, 4, nonlinearity="relu"), floats(6, 1, 3)),
        "one_step": (nn.RNN(3, 4), floats(1, 2, 3)),
        "float16": (nn.GRU(8, 8).half(), floats(6, 1, 8).half()),
        "weights_as_inputs": (with_given_weights, floats(6, 1, 3), *(floats(*w.shape) for w in GIVEN.parameters())),
    }
)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    LAYERS.check(name)


@pytest.mark.parametrize("export", [False, True])
def test_the_module_does_not_grow_with_the_steps(export):
    def count(steps):
        layer, x = nn.LSTM(3, 4), (floats(steps, 1, 3),)
        return len(list(tosakit.load(torch.export.export(layer, x) if export else layer, x).walk()))

    assert count(8) == count(12 if export else 2000)  # torch's own export takes each step


@pytest.mark.slow
def test_an_exported_layer_has_gradients():
    x = floats(6, 1, 3).requires_grad_()
    module = tosakit.load(torch.export.export(GIVEN, (x.detach(),)), gradients=True)
    got = tosakit.compile(module, threads=1)(x.detach(), torch.ones(6, 1, 4), torch.zeros(1, 1, 4))
    assert_agree(got[2], torch.autograd.grad(GIVEN(x)[0].sum(), x))


def test_dropout_between_layers_is_refused_in_training():
    with pytest.raises(tosakit.Error, match=r"model\.eval\(\)"):
        tosakit.load(nn.GRU(3, 4, 2, dropout=0.5), (floats(6, 1, 3),))
