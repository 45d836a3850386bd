"""The samples that use PyTorch."""

import runpy
import subprocess

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import torch
from tests.environment import SAMPLES, require_tool


@pytest.mark.slow
def test_training_on_compiled_gradients_follows_torch(capsys):
    runpy.run_path(str(SAMPLES / "train_cnn.py"), run_name="__main__")
    _, ours, theirs = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.7 * ours[0]


@pytest.mark.slow
def test_a_chat_gets_the_models_own_answers(capsys):
    hf, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(50)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} w1 {% endfor %}"
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    ).eval()
    compiled = tosakit.as_transformers(tosakit.compile(tosakit.load(model, context=32), threads=1), model)

    def answers(model):
        runpy.run_path(str(SAMPLES / "chat.py"))["chat"](model, tokenizer, ["w5 w6", "w7\n"], 6)
        return capsys.readouterr().out.split()

    assert (ours := answers(compiled)) == answers(model)
    assert len(set(ours)) > 3, "a model that repeats one token proves little"


@pytest.mark.slow
def test_transcribing_from_c_gives_the_models_own_tokens(tmp_path):
    hf, build = pytest.importorskip("transformers"), runpy.run_path(str(SAMPLES / "transcribe/build.py"))
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 8, "max_source_positions": 50}
    torch.manual_seed(0)
    config = hf.WhisperConfig(vocab_size=50, pad_token_id=0, max_target_positions=12, init_std=0.5, **sizes)
    model = hf.WhisperForConditionalGeneration(config).eval()
    extractor = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    build["write_libraries"](tmp_path, model, extractor, None)
    build["write_vocabulary"](tmp_path, [b"%d " % token for token in range(50)], [1, 2], 49)
    libraries, program = [tmp_path / "libwhisper.a", tmp_path / "libmel.a", "-lm", "-lpthread"], tmp_path / "transcribe"
    subprocess.run(
        [require_tool("cc"), SAMPLES / "transcribe/transcribe.c", "-I", tmp_path, *libraries, "-o", program], check=True
    )

    recording = np.random.default_rng(0).integers(-9000, 9000, 20000, np.int16)
    lines = subprocess.run([program], input=recording.tobytes(), capture_output=True, check=True).stdout.splitlines()
    short = subprocess.run([program], input=recording[:9000].tobytes(), capture_output=True, check=True).stdout
    features, text = (
        extractor(recording[:9000] / 32768, sampling_rate=16000, return_tensors="pt").input_features,
        [1, 2],
    )
    while (
        len(text) < 12
        and (token := model(features, decoder_input_ids=torch.tensor([text])).logits[0, -1].argmax()) != 49
    ):
        text.append(int(token))
    assert (list(map(int, short.split())), len(lines)) == (text[2:], 2)
    assert len(set(text)) > 4
