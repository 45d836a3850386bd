"""The forms that a model, its inputs and its outputs come in, and what is refused."""

import dataclasses
import inspect
from collections import namedtuple

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats, integers, torch

nn = torch.nn
Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Summary:
    total: object
    missing: object = None


def names(specs):
    return [spec.name for spec in specs]


def ops(module):
    return [op for op in module.walk() if op.name not in ("tosa.const", "tosa.const_shape", "func.return")]


def test_nested_inputs_and_outputs_are_named_by_their_paths():
    def model(x, extras, scale=1.0, *, mask):
        y = (x + extras["shift"] + extras["pair"].high) * scale
        return {"y": y, "parts": [Pair(y.amin(), y.amax()), None, 3], "summary": Summary(y[mask].sum())}

    args = (floats(3), {"shift": floats(3), "pair": Pair(floats(1), floats(1))})
    kwargs = {"scale": 2.0, "mask": torch.tensor([2, 0])}
    module = tosakit.load(model, (args, kwargs))
    (signature,) = module.signatures
    assert names(signature.inputs) == ["x", "extras.shift", "extras.pair.low", "extras.pair.high", "mask"]
    assert names(signature.outputs) == ["y", "parts.0.low", "parts.0.high", "summary.total"]
    expected = model(*args, **kwargs)
    got = tosakit.compile(module, threads=1)(args[0], args[1]["shift"], *args[1]["pair"], mask=kwargs["mask"])
    assert_agree(got, [expected["y"], *expected["parts"][0], expected["summary"].total])


X, Y = floats(2), floats(2)


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        (X, ["x"]),
        (X.numpy(), ["x"]),
        ([X, Y], ["x", "y"]),
        ((X, X), ["x", "y"]),
        ({"y": Y, "x": X}, ["y", "x"]),
        ((X, {"y": Y}), ["x", "y"]),
        (((X,), {"y": Y}), ["x", "y"]),
    ],
)
def test_forms_of_example_inputs(examples, expected):
    module = tosakit.load(lambda x, y=1: x - y, examples)
    assert names(module.signatures[0].inputs) == expected
    assert all(argument.users for argument in module.functions[0].arguments)


def test_input_shapes_trace_at_another_size():
    module = tosakit.load(nn.Linear(4, 2), (floats(1, 4),), input_shapes={"input": (8, 4)})
    assert module.signatures[0].outputs[0].shape == (8, 2)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(500, 64), nn.ModuleList([nn.Sequential(nn.Tanh())])
        self.head = nn.Linear(64, 500, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        causal = torch.ones(4, 4).tril()[positions].cumsum(0)
        return self.head(causal @ self.blocks[0](self.embed(ids)))

    def encode(self, ids):
        return self.embed(ids)


@pytest.fixture(scope="module")
def decoder():
    return tosakit.load(Decoder(), (integers(0, 500, 1, 4),))


def test_a_tied_weight_is_stored_once(decoder):
    assert sum(op.name == "tosa.const" and op.result.size == 500 * 64 for op in decoder.walk()) == 1


def test_what_no_input_affects_is_evaluated_at_import(decoder):
    assert {op.origin.op for op in ops(decoder)} == {"aten.embedding", "aten.tanh", "aten.matmul", "aten.linear"}


def test_locations_hold_the_module_path_and_the_source_line(decoder):
    (origin,) = {op.origin for op in ops(decoder) if op.name == "tosa.tanh"}
    lines, first = inspect.getsourcelines(Decoder.forward)
    assert (origin.layer, origin.file, origin.line) == ("blocks.0.0", __file__, first + len(lines) - 1)


def test_a_method_of_a_module_is_a_model():
    (layer,) = {op.origin.layer for op in ops(tosakit.load(Decoder().encode, (integers(0, 500, 3),)))}
    assert layer == "embed"


def test_bfloat16_weights_are_widened_in_a_copy():
    model = nn.Linear(3, 2).bfloat16()
    assert tosakit.load(model, (floats(1, 3).bfloat16(),)).signatures[0].outputs[0].dtype == np.float32
    assert model.weight.dtype == torch.bfloat16


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        self.total += x * 2
        return self.total


def test_a_buffer_that_the_model_writes_is_state():
    model, x = Accumulator(), torch.tensor([1.0, 2.0])
    exe = tosakit.compile(model, (x,), threads=1)
    assert [exe(x).tolist() for _ in range(2)] == [[3, 5], [5, 9]]
    exe.reset()
    assert exe(x).tolist() == [3, 5]
    assert tosakit.verify(model, (x,), layers=True).ok
    assert (model.total.tolist(), x.tolist()) == ([1, 1], [1, 2])


def test_conditionals_and_loops():
    def model(x, limit):
        x = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x.exp(), (x,))
        start = (torch.tensor(0), x.clone())
        return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y + x), start)

    exe = tosakit.compile(model, (X, torch.tensor(3)), threads=1)
    x = torch.tensor([1.0, 2.0])
    assert_agree(exe(x, torch.tensor(3)), [torch.tensor(3), x * 8])
    assert_agree(exe(-x, torch.tensor(0)), [torch.tensor(0), (-x).exp()])


def test_one_error_lists_every_unsupported_op():
    def model(x):
        y = torch.lgamma(x) + torch.lgamma(-x)
        return torch.nn.functional.dropout(y), torch.digamma(x.nonzero() + 1.0)

    with pytest.raises(tosakit.Error) as raised:
        tosakit.load(model, (floats(3),))
    line = inspect.getsourcelines(model)[1] + 1
    for part in ("aten.lgamma (2×)", f"{__file__}:{line}", "aten.digamma (1×)", "model.eval()"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (nn.Linear(2, 2), None, "give example_inputs"),
        (nn.Linear, (X,), "is a class"),
        (nn.Linear(2, 2), (X, Y), "do not fit the model's arguments"),
        (nn.Linear(3, 2), (X,), "cannot trace"),
        (nn.Linear(2, 2), (floats(0, 2),), "no empty tensors"),
        (nn.Linear(2, 2, device="meta"), (X,), "on the CPU"),
        (lambda x: x if x.sum() > 0 else -x, (X,), "torch.cond"),
        (lambda x: x + torch.rand(2), (X,), "random numbers"),
        (lambda x: torch.fft.fft(x), (X,), "view_as_real"),
        (lambda x: x.shape[0], (X,), "returns no tensor"),
    ],
)
def test_refusals_say_why(model, examples, message, capfd):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(model, examples)
    assert capfd.readouterr() == ("", "")
