"""Costs of real torch and transformers modules, against counts by hand and against torch's own counter."""

import pytest
import sympy
import torch
import transformers
from torch.export import Dim, export
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

import tosakit

batch, seq_len, a, w = sympy.symbols("batch seq_len a w")


def conv1d(k, n):
    m = batch * seq_len
    return Conv1D(n, k), (k,), torch.float32, (2 * m * k * n + m * n, m * k * a + k * n * w + n * w, m * n * a)


def gelu(width, _):
    n = batch * seq_len * width
    return NewGELUActivation(), (width,), torch.float32, (13 * n, 10 * n * a, 8 * n * a)


def embedding(rows, d):
    n = batch * seq_len
    return torch.nn.Embedding(rows, d), (), torch.int64, (0, n * d * w + 8 * n, n * d * a)


def totals(cost):
    return cost.flops, cost.bytes_read, cost.bytes_written


def expanded(formulas, **sizes):
    return tuple(sympy.expand(formula).subs(sizes) for formula in formulas)


@pytest.mark.parametrize("layer", [conv1d, gelu, embedding])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (3, 7, 5, 1), (2, 128, 768, 96)], ids=str)
def test_gpt2s_layers_as_numbers(layer, sizes):
    model, inner, dtype, expected = layer(*sizes[2:])
    module = tosakit.load(model, torch.zeros(*sizes[:2], *inner, dtype=dtype))
    at = {"batch": sizes[0], "seq_len": sizes[1]}
    assert totals(tosakit.cost(module)) == expanded(expected, **at, a=4, w=4)
    assert totals(tosakit.cost(module, weight_bytes=1, activation_bytes=2)) == expanded(expected, **at, a=2, w=1)


@pytest.mark.parametrize("layer", [conv1d, *(pytest.param(each, marks=pytest.mark.slow) for each in (gelu, embedding))])
def test_gpt2s_layers_as_formulas_in_the_dims_that_they_were_exported_with(layer):
    model, inner, dtype, expected = layer(12, 20)
    shapes = [{0: Dim("batch", max=4), 1: Dim("seq_len", max=64)}]
    program = export(model, (torch.zeros(2, 64, *inner, dtype=dtype),), dynamic_shapes=shapes)
    assert totals(tosakit.cost(program, weight_bytes="w", activation_bytes="a")) == expanded(expected)
    assert totals(tosakit.cost(program, dims={})) == expanded(expected, batch=2, seq_len=64, a=4, w=4)


def test_the_gelu_is_eight_source_ops():
    assert len(tosakit.cost(NewGELUActivation(), example_inputs=torch.zeros(2, 8)).rows) == 8


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_by_dispatch_the_gelu_reads_and_writes_each_element_once(backend):
    example = torch.zeros(2, 128, 768)
    cost = tosakit.cost(NewGELUActivation(), "dispatch", example_inputs=example, backend=backend, threads=2)
    n = 2 * 128 * 768
    assert (len(cost.rows), *totals(cost)) == (1, 13 * n, 4 * n, 4 * n)


def test_a_formula_may_be_quadratic_and_an_axis_a_multiple_of_its_name():
    cost = tosakit.cost(lambda x: x @ x.T, example_inputs=torch.zeros(6, 4), dims={"x": {0: 2 * Dim("seq_len")}})
    assert cost.flops == 2 * (2 * seq_len) ** 2 * 4
    assert cost.to_dict()["flops"] == "32*seq_len**2"
    assert "32*seq_len**2" in str(cost)


def test_a_size_that_a_stride_rounds_has_no_formula():
    model, example = torch.nn.Conv1d(2, 2, 3, stride=2), torch.zeros(1, 2, 32)
    with pytest.raises(tosakit.Error, match="no formula gives this model's cost at length="):
        tosakit.cost(model, example_inputs=example, dims={"input": (1, 2, "length")})


@pytest.mark.parametrize(
    ("dims", "message"),
    [({"y": ("n",)}, "no input 'y'"), ({"x": ("n", "m")}, "has 1 axes"), ({"x": ("n*n",)}, "cannot describe an axis")],
)
def test_mistaken_dims_are_refused(dims, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.cost(lambda x: x + x, example_inputs=torch.zeros(3), dims=dims)


def gpt2(**sizes):
    config = transformers.GPT2Config(**sizes, use_cache=False, attn_implementation="eager")
    return transformers.GPT2LMHeadModel(config), torch.zeros(1, min(config.n_positions, 128), dtype=torch.int64)


def resnet(**sizes):
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)), torch.zeros(1, 3, 224, 224)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (gpt2, {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 12}),
        (resnet, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
        pytest.param(gpt2, {"n_layer": 6}, marks=pytest.mark.slow),
        pytest.param(resnet, {"num_labels": 1000}, marks=pytest.mark.slow),
    ],
    ids=["small gpt2", "small resnet", "distilgpt2", "resnet50"],
)
def test_products_equal_torchs_own_count(make, sizes):
    model, example = make(**sizes)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(example)
    cost = tosakit.cost(model, example_inputs=example)
    assert 2 * cost.multiply_adds == counter.get_total_flops() > 0
    assert cost.flops > 2 * cost.multiply_adds
