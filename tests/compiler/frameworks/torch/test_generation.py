"""Models that generate text with a cache, against the same model reading the whole text at once."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats, integers, torch
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.torch import import_model

hf = pytest.importorskip("transformers")
TEXT, LONG_TEXT = integers(3, 50, 1, 8), integers(3, 50, 1, 160)
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = GROUPED | {"sliding_window": 3}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 72}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
FAMILIES = {
    "gpt2": {},
    "gpt_bigcode": {"multi_query": True, "num_key_value_heads": 4},
    "bloom": {},
    "smollm3": WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2},
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "phi3": GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 72},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "mamba": {"state_size": 4},
    # These two take a range and a slice from the cache's length.
    "trocr": {"decoder_ffn_dim": 24, "init_std": 0.3},
    "bert": {"intermediate_size": 24, "is_decoder": True},
}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.3, "decoder_start_token_id": 1}
TRANSLATORS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": BART | {"max_position_embeddings": 24},
    "marian": BART | {"max_position_embeddings": 24},
    "whisper": BART | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 24},
}


def tiny(family, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 160}
    torch.manual_seed(0)
    settings = sizes | TOKENS | FAMILIES.get(family, GROUPED) | changes
    config = hf.AutoConfig.for_model(family, initializer_range=0.3, **settings)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def translator(family):
    torch.manual_seed(0)
    kind = hf.AutoModelForSpeechSeq2Seq if family == "whisper" else hf.AutoModelForSeq2SeqLM
    return kind.from_config(hf.AutoConfig.for_model(family, **TOKENS | TRANSLATORS[family])).eval()


@torch.no_grad()
def whole_text(model, text=TEXT):
    return model(text, use_cache=False).logits[0].float()


def one_by_one(exe):
    return np.concatenate([exe(token[None]) for token in TEXT.T])


def in_pieces(call, text, counts):
    return np.concatenate([call(piece) for piece in text[:, : sum(counts)].split(counts, 1)])


def quick_only(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("family", quick_only(FAMILIES, ["gpt2"]))
def test_calls_of_any_length_get_the_logits_of_the_text_so_far(family):
    """They cross a block, go round a ring, change longrope's frequencies, and end at the last position."""
    model = tiny(family)
    exe = tosakit.compile(tosakit.load(model, context=160), threads=1)
    for counts in ([1, 70, 1, 1, 5, 79, 3], [2, 100, 1]):
        expected = [whole_text(model, LONG_TEXT[:, :end])[-1] for end in np.cumsum(counts)]
        assert_agree(in_pieces(exe, LONG_TEXT, counts), torch.stack(expected), 1e-4)
        exe.reset()


@pytest.mark.parametrize(("family", "slots"), [("smollm3", [16, 100]), ("llama", [100, 100])])
def test_a_window_is_a_ring_if_the_mask_has_it_too(family, slots):
    model = tiny(family, num_hidden_layers=2, sliding_window=3)
    module = tosakit.load(model, input_shapes={"input_ids": (1, 1)}, context=100)
    assert [module.variables[f"state_keys_{layer}"].shape[1] for layer in range(2)] == slots


@pytest.mark.slow
def test_dynamic_frequencies_follow_the_length_as_they_do_with_the_models_own_cache():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, counts, cache = (
        tiny("llama", max_position_embeddings=8, rope_parameters=rope),
        [6, 1, 70, 1],
        hf.DynamicCache(),
    )
    exe = tosakit.compile(tosakit.load(model, context=80), threads=1)
    with torch.no_grad():
        expected = in_pieces(lambda ids: model(ids, past_key_values=cache).logits[:, -1], LONG_TEXT, counts)
    assert_agree(in_pieces(exe, LONG_TEXT, counts), torch.from_numpy(expected), 1e-4)


@pytest.mark.parametrize("family", quick_only(TRANSLATORS, ["t5"]))
def test_an_encoder_decoder_reads_each_source_once(family):
    model, counts = translator(family), [1, 5, 1, 17]
    exe = tosakit.compile(tosakit.load(model, context=24), threads=1)
    encode, decode = exe.signatures["encode"], exe.signatures["decode"]
    with pytest.raises(tosakit.Error, match='call "encode" first'):
        decode(TEXT)
    for length in (24, 7, 1):
        source = floats(1, 8, 40) if family == "whisper" else integers(3, 50, 1, length)
        with torch.no_grad():
            expected = model(source, decoder_input_ids=LONG_TEXT[:, :24], use_cache=False)
        assert_agree(encode(source), expected.encoder_last_hidden_state, 1e-4)
        assert_agree(in_pieces(decode, LONG_TEXT, counts), expected.logits[0, np.cumsum(counts) - 1], 1e-4)
    if family == "whisper":  # a recording of several windows, which `generate` cuts at the timestamps
        model.generation_config = hf.GenerationConfig(no_timestamps_token_id=30, decoder_start_token_id=1, **TOKENS)
        recording, options = floats(1, 8, 100), {"return_timestamps": True, "max_new_tokens": 8}
        options["attention_mask"] = (torch.arange(100) < 65)[None].long()
        generated = tosakit.as_transformers(exe, model).generate(recording, **options)
        assert torch.equal(generated, model.generate(recording, **options))
        # Its detector of silence reads the logits of the prompt's first token.
        compiled = tosakit.as_transformers(exe, model)
        logits = compiled(**compiled.prepare_inputs_for_generation(TEXT), input_features=source).logits
        assert_agree(logits.numpy(), model(source, decoder_input_ids=TEXT).logits.detach(), 1e-4)
    if family == "t5":
        tokenized = {"input_ids": TEXT, "attention_mask": torch.ones_like(TEXT)}
        generated = tosakit.as_transformers(exe, model).generate(**tokenized, min_new_tokens=6, max_new_tokens=6)
        assert torch.equal(generated, model.generate(TEXT, min_new_tokens=6, max_new_tokens=6))
        with pytest.raises(tosakit.Error, match="no padding tokens"):
            tosakit.as_transformers(exe, model).generate(TEXT, attention_mask=(torch.arange(8) < 5)[None])


@pytest.mark.slow
def test_an_encoder_with_a_result_of_its_own_kind_and_a_mask():
    torch.manual_seed(0)
    sizes = {
        f"{side}_num_{part}": 2 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")
    }
    config = hf.MoonshineConfig(hidden_size=32, intermediate_size=24, initializer_range=0.3, **sizes, **TOKENS)
    model, samples = hf.MoonshineForConditionalGeneration(config).eval(), floats(1, 8000)
    compiled = tosakit.as_transformers(tosakit.compile(tosakit.load(model, samples, context=24), threads=1), model)
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    assert torch.equal(compiled.generate(samples, **options), model.generate(samples, **options))
    with pytest.raises(tosakit.Error, match="no padding tokens or frames"):
        compiled.generate(samples, attention_mask=(torch.arange(8000) < 5000)[None].long(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("signature", ["encode", "decode"])
def test_verify_takes_either_half_of_an_encoder_decoder(signature):
    assert tosakit.verify(translator("whisper"), signature=signature, context=8).ok


@pytest.fixture(scope="module")
def llama():
    return tiny("llama", tie_word_embeddings=True, num_hidden_layers=2)


@pytest.fixture(scope="module")
def three_texts(llama):
    return tosakit.compile(tosakit.load(llama, context=160, sequences=3, logits_to_keep=70), threads=1)


def test_several_sequences_give_the_logits_of_their_last_tokens_and_can_be_reordered(llama, three_texts):
    texts, order = integers(3, 50, 3, 140), np.array([2, 0, 0])
    expected = torch.stack([whole_text(llama, text[None]) for text in texts])
    three_texts.reset()
    assert_agree(three_texts(texts[:, :3]), expected[:, :3], 1e-4)
    assert_agree(three_texts(texts[:, 3:139]), expected[:, 69:139], 1e-4)
    three_texts.signatures["reorder"](order)
    assert_agree(three_texts(texts[order, 139:]), expected[order, 139:], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "backend"),
    [
        ("smollm3", None, "iree"),
        ("smollm3", "float16-weights", "tuned"),
        ("lfm2", None, "tuned"),
        ("phi3", None, "tuned"),
    ],
)
def test_rings_convolutions_and_reread_texts_follow_a_reorder(family, scheme, backend):
    model, texts, order = tiny(family), integers(3, 50, 3, 0), np.array([2, 0, 0])
    module = tosakit.load(model, context=160, sequences=3)
    exe = tosakit.compile(tosakit.quantize(module, scheme) if scheme else module, backend=backend, threads=1)
    for new in LONG_TEXT[0, :159].split([2, 14, 1, 50, 1, 13, 1, 76, 1]):  # the ring has 80 slots
        exe.signatures["reorder"](order)
        new = torch.stack([new, new.flip(0) // 2, 49 - new])
        texts = torch.cat([texts[order], new], 1)
        expected = torch.stack([whole_text(model, text[None])[-1] for text in texts])
        assert_agree(exe(new), expected, 1e-2 if scheme else 1e-4)


def test_a_reorder_makes_no_copy_of_a_cache(llama):
    module = tosakit.load(llama, context=160, sequences=2)
    for each in (module, tosakit.optimize(tosakit.quantize(module, "float16-weights"))):
        size, ops = each.variables["state_keys_0"].size, (op for op in each.walk() if op.origin.op == "reorder")
        whole = {op.name for op in ops if any(x.size >= size for x in op.results)}
        assert whole == {"tosa.variable_read", "tosa.scatter"}


def test_a_call_that_is_refused_leaves_the_text_as_it_was(llama, three_texts):
    three_texts.reset()
    three_texts(TEXT[:, :5].repeat(3, 1))
    with pytest.raises(tosakit.Error, match="beyond the context of 160"):
        three_texts(LONG_TEXT.repeat(3, 1))
    with pytest.raises(tosakit.Error, match=r"embed_tokens.*outside 0 to 49"):
        three_texts(torch.cat([LONG_TEXT[:, :100], torch.tensor([[50]])], 1).repeat(3, 1))
    assert_agree(three_texts(TEXT[:, 5:].repeat(3, 1))[0], whole_text(llama)[5:], 1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_generate_gives_the_models_own_text(llama, three_texts, options):
    def generated(model, prompt):
        torch.manual_seed(1)
        return model.generate(prompt, min_new_tokens=6, max_new_tokens=6, **options)

    compiled = tosakit.as_transformers(three_texts, llama)
    first = generated(llama, TEXT)
    for prompt in (TEXT, torch.cat([first[:1], TEXT], 1), TEXT.repeat(1, 2), TEXT[:, 1:]):
        assert torch.equal(generated(compiled, prompt), generated(llama, prompt))
        three_texts(TEXT.repeat(3, 1))  # which the adapter does not know of
    with pytest.raises(tosakit.Error, match="sequences=4"):
        compiled.generate(TEXT, num_beams=4, max_new_tokens=1)


def test_the_adapter_scores_a_text_and_refuses_what_it_cannot_give(llama, three_texts):
    compiled = tosakit.as_transformers(three_texts, llama)
    assert_agree(compiled(TEXT).logits[0].numpy(), whole_text(llama), 1e-4)
    with pytest.raises(tosakit.Error, match="no attention weights"):
        compiled.generate(TEXT, max_new_tokens=1, output_attentions=True, return_dict_in_generate=True)
    with pytest.raises(tosakit.Error, match="no padding tokens"):
        compiled.generate(TEXT, attention_mask=(torch.arange(8) > 0)[None], max_new_tokens=1)


def test_generate_drops_no_input_and_loses_no_text(llama, three_texts):
    compiled, guided = tosakit.as_transformers(three_texts, llama), {"guidance_scale": 2.0, "max_new_tokens": 6}
    others = {"position_ids": TEXT, "inputs_embeds": floats(1, 8, 32), "past_key_values": hf.DynamicCache()}
    for name, value in others.items():
        with pytest.raises(tosakit.Error, match=f"takes no {name}"):
            compiled.generate(TEXT, max_new_tokens=1, **{name: value})
    with pytest.raises(tosakit.Error, match="assisted generation"):
        compiled.generate(TEXT, max_new_tokens=4, prompt_lookup_num_tokens=2)
    with pytest.raises(tosakit.Error, match="use_cache=False"):
        compiled.generate(TEXT, **guided)
    assert torch.equal(compiled.generate(TEXT, use_cache=False, **guided), llama.generate(TEXT, **guided))


def test_a_quantized_model_keeps_its_cache_in_float16(llama):
    module = tosakit.quantize(tosakit.load(llama, context=160), "float16-weights")
    assert {x.dtype.name for x in module.variables.values()} == {"float16", "int32"}
    exe, counts = tosakit.compile(module, threads=1), [70, 1, 1]
    assert_agree(in_pieces(exe, LONG_TEXT, counts), whole_text(llama, LONG_TEXT)[69:72], 1e-2)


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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba", "t5"])
def test_a_profile_names_the_layers(family):
    module = tosakit.load(translator(family) if family == "t5" else tiny(family), context=16)
    rows = [row for row in tosakit.profile(module, threads=1).rows if row.multiply_adds]
    assert len(rows) > 3 and all(row.layer for row in rows)


def test_verify_runs_the_model_with_its_own_cache(llama):
    assert tosakit.verify(llama, context=8).ok


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-5), (torch.float16, 2e-2)])
def test_narrow_checkpoints(dtype, tolerance):
    model = tiny("llama").to(dtype)
    exe = tosakit.compile(tosakit.load(model, context=8), threads=1)
    assert_agree(one_by_one(exe), whole_text(model.float()), tolerance)


def with_a_running_mean(model):
    model.model.layers[0].mlp.register_forward_hook(lambda layer, inputs, y: y.cumsum(1))
    return model


@pytest.mark.parametrize(
    ("make", "context", "message"),
    [
        (lambda: tiny("gpt2"), 161, "embeddings for 160 positions"),
        (lambda: tiny("gpt2").train(), 8, r"model\.eval\(\)"),
        (lambda: tiny("llama").model, 8, "AutoModelForCausalLM"),
        (lambda: tiny("bert", is_decoder=False), 8, "later ones|none of transformers' caches"),
        (lambda: with_a_running_mean(tiny("llama")), 8, "keeps more than its cache tells"),
        (lambda: torch.nn.Linear(2, 2), 8, "needs a causal language model"),
    ],
)
def test_refusals(make, context, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(make(), context=context)


@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_exportable_wrappers_import_as_they_are(exported):
    from transformers.integrations import executorch

    model = tiny("llama")
    model.generation_config.cache_implementation = "static"
    wrapper = executorch.TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=8)
    examples = {"input_ids": TEXT[:, :1], "cache_position": torch.tensor([0])}
    exe = tosakit.compile(wrapper.export(**examples) if exported else wrapper.model, examples, threads=1)
    got = [exe(TEXT[:, [position]], np.array([position]))[0] for position in range(8)]
    assert_agree(np.concatenate(got), whole_text(model))


def test_a_model_without_weights_has_the_ops_of_one_with_them(llama):
    def ops(model, **options):
        module = import_model(model, ImportOptions(input_shapes={"input_ids": (1, 1)}, context=8, **options))
        return [(op.name, [y.shape for y in op.results]) for op in module.walk() if op.name == "tosa.matmul"]

    with torch.device("meta"):
        empty = tiny("llama", tie_word_embeddings=True, num_hidden_layers=2)
        assert ops(empty, weightless=True) == ops(llama)
    with pytest.raises(tosakit.Error, match="on meta"):
        ops(empty)


@pytest.mark.slow
def test_weights_that_torchao_quantized_stay_int8():
    torchao = pytest.importorskip("torchao.quantization")
    model = tiny("llama")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    module = tosakit.load(model, context=8, sizes={"seq": [1]})
    assert (
        sum(op.name == "tosa.const" and op.result.dtype == np.int8 and op.result.size > 1 for op in module.walk()) == 8
    )
    assert_agree(one_by_one(tosakit.compile(module, threads=1)), whole_text(model))
