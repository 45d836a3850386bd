"""A language model's cost as formulas in its new and its cached tokens."""

import inspect

import numpy as np
import pytest
import sympy

import tosakit
from tosakit.passes import Module, build, tosa
from tosakit.runtime.abi.signature import TensorSpec

WIDTH, HEADS, SHARED_HEADS, LAYERS = 16, 4, 2, 1
SEQ, CACHED = sympy.symbols("seq cached")
BYTES_PER_TOKEN = 2 * LAYERS * SHARED_HEADS * (WIDTH // HEADS) * 4  # keys and values


def llama():
    hf = pytest.importorskip("transformers")
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": SHARED_HEADS}
    config = hf.LlamaConfig(vocab_size=50, hidden_size=WIDTH, intermediate_size=24, num_hidden_layers=LAYERS, **heads)
    config._attn_implementation = "eager"
    return hf.LlamaForCausalLM(config).eval()


@pytest.mark.slow
def test_the_formulas_give_torchs_count_for_a_prompt_and_for_a_step():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model, cache, cached = llama(), None, 0
    cost = tosakit.cost(model, context="cached")
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for new in (37, 1):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            cache = model(torch.zeros(1, new, dtype=torch.long), **{key: cache}, logits_to_keep=1)[1]
        assert 2 * cost.multiply_adds.subs({SEQ: new, CACHED: cached}) == counter.get_total_flops()
        cached += new
    growth = [sympy.diff(count, CACHED) for count in (cost.activation_bytes_read, cost.bytes_written)]
    assert growth == [BYTES_PER_TOKEN + LAYERS * SEQ, SEQ]  # the mask has a byte for each pair of tokens
    numbers = tosakit.cost(model, (torch.zeros(1, 40, dtype=torch.long),), context=300)
    at = {SEQ: 40, CACHED: 260}
    assert cost.peak_activation_bytes.subs(at) == numbers.peak_activation_bytes > 300 * BYTES_PER_TOKEN
    assert cost.flops.subs(at) == numbers.flops and "One step: " in str(cost)


@pytest.mark.parametrize("old_is_read", [False, True])
def test_a_scatter_into_state_moves_only_its_rows_unless_the_old_state_is_needed(old_is_read):
    module = Module()
    cache = module.variable("cache", np.zeros((1, 100, 4), np.float32))
    specs = [TensorSpec("at", (1, 1), np.int32), TensorSpec("row", (1, 1, 4), np.float32)]
    with module.function("main", specs) as function:
        old = cache.read()
        new = tosa.scatter(old, *function.arguments)
        cache.write(new)
        function.returns([tosa.reduce_sum(old if old_is_read else new, 1)])
    cost = tosakit.cost(module, "op")
    (scatter,) = (row for row in cost.rows if row.op == "tosa.scatter")
    assert (scatter.bytes_read, scatter.bytes_written) == ((1620, 1600) if old_is_read else (20, 16))
    assert cost.peak_activation_bytes // 1600 == 1 + old_is_read


def test_peak_memory_is_the_larger_of_what_may_peak():
    module = build(
        lambda x, at: tosa.reduce_sum(x * x, 0) + tosa.cast(at, np.float32), np.zeros((8, 4), "f"), np.zeros(4, "i")
    )
    peak = tosakit.cost(module, "op", activation_bytes="a").peak_activation_bytes
    for width in (1, 2, 4):
        assert peak.subs("a", width) == tosakit.cost(module, "op", activation_bytes=width).peak_activation_bytes


def test_a_model_without_weights_costs_the_same():
    torch = pytest.importorskip("torch")

    def cost_on(device):
        with torch.device(device):
            layers = [torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)]
            x = torch.zeros(3, 8)
        layers[3].weight = layers[0].weight
        return tosakit.cost(torch.nn.Sequential(*layers).eval(), x).to_dict()

    assert cost_on("meta") == cost_on("cpu")
