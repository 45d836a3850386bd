"""Causal language models with a cache, against the same model reading the whole text at once."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, integers, torch
from tosakit.compiler.frameworks.torch.decoder import FAMILIES
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.torch import import_model

hf = pytest.importorskip("transformers")
TEXT = integers(0, 50, 1, 8)


def tiny(family, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 16}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if not family.startswith("gpt"):
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
    if family in ("mistral", "gemma3_text", "phi3", "starcoder2"):
        sizes["sliding_window"] = 3
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.3, **sizes | tokens | changes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def whole_text(model):
    with torch.no_grad():
        return model(TEXT, use_cache=False).logits[0].float()


def one_by_one(exe):
    return np.concatenate([exe(token[None]) for token in TEXT.T])


@pytest.mark.parametrize(
    "family", [name if name == "gpt2" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_each_token_gets_the_logits_of_the_text_so_far(family):
    model = tiny(family)
    exe = tosakit.compile(tosakit.load(model, context=8), threads=1)
    assert_agree(one_by_one(exe), whole_text(model))


@pytest.fixture(scope="module")
def llama():
    return tiny("llama", tie_word_embeddings=True)


@pytest.mark.parametrize("backend", ["tuned", pytest.param("iree", marks=pytest.mark.slow)])
def test_sizes_share_the_text_and_the_context_is_a_limit(llama, backend):
    module, expected = tosakit.load(llama, context=8, sizes={"seq": [1, 3]}), whole_text(llama)
    exe = tosakit.compile(module, backend=backend, threads=1)
    for _ in range(2):
        assert_agree(np.concatenate([exe(TEXT[:, :3]), exe(TEXT[:, 3:4]), exe(TEXT[:, 4:7])]), expected[[2, 3, 6]])
        with pytest.raises(tosakit.Error, match="beyond the context of 8 tokens"):
            exe(TEXT[:, :3])
        if backend == "tuned":
            assert_agree(exe(TEXT[:, 7:]), expected[7:])
        exe.reset()


def test_the_model_is_left_as_it_was_and_its_layers_are_named(llama):
    expected, layers = whole_text(llama), {op.origin.layer for op in tosakit.load(llama, context=4).walk()}
    assert {"model.layers.1.self_attn", "model.layers.0.mlp.up_proj", "lm_head"} <= layers
    assert torch.equal(whole_text(llama), expected)


def test_verify_runs_the_model_with_its_own_cache(llama):
    assert tosakit.verify(llama, context=8).ok


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-5), (torch.float16, 2e-2)])
def test_narrow_checkpoints(dtype, tolerance):
    model = tiny("llama", num_hidden_layers=1).to(dtype)
    exe = tosakit.compile(tosakit.load(model, context=8), threads=1)
    assert_agree(one_by_one(exe), whole_text(model.float()), tolerance)


@pytest.mark.parametrize(
    ("make", "context", "message"),
    [
        (lambda: tiny("gpt2"), 17, "embeddings for 16 positions"),
        (lambda: tiny("gpt2").train(), 8, r"model\.eval\(\)"),
        (lambda: tiny("llama").model, 8, "AutoModelForCausalLM"),
        (lambda: tiny("bloom"), 8, "this is 'bloom'"),
        (lambda: torch.nn.Linear(2, 2), 8, "needs a causal language model"),
    ],
)
def test_refusals(make, context, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(make(), context=context)


@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_exportable_wrappers_import_as_they_are(exported):
    from transformers.integrations import executorch

    model = tiny("llama", num_hidden_layers=1)
    model.generation_config.cache_implementation = "static"
    wrapper = executorch.TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=8)
    examples = {"input_ids": TEXT[:, :1], "cache_position": torch.tensor([0])}
    exe = tosakit.compile(wrapper.export(**examples) if exported else wrapper.model, examples, threads=1)
    got = [exe(TEXT[:, [position]], np.array([position]))[0] for position in range(8)]
    assert_agree(np.concatenate(got), whole_text(model))


def test_a_model_without_weights_has_the_ops_of_one_with_them(llama):
    def ops(model, **options):
        module = import_model(model, ImportOptions(context=8, **options))
        return [(op.name, [y.shape for y in op.results]) for op in module.walk() if op.name == "tosa.matmul"]

    with torch.device("meta"):
        empty = tiny("llama", tie_word_embeddings=True)
        assert ops(empty, weightless=True) == ops(llama)
    with pytest.raises(tosakit.Error, match="on meta"):
        ops(empty)


@pytest.mark.slow
def test_weights_that_torchao_quantized_stay_int8():
    torchao = pytest.importorskip("torchao.quantization")
    model = tiny("llama", num_hidden_layers=1)
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    module = tosakit.load(model, context=8)
    assert (
        sum(op.name == "tosa.const" and op.result.dtype == np.int8 and op.result.size > 1 for op in module.walk()) == 8
    )
    assert_agree(one_by_one(tosakit.compile(module, threads=1)), whole_text(model))
