"""Tiny configurations of real architectures, with random weights, against eager PyTorch."""

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats, integers, pytree, torch

hf = pytest.importorskip("transformers")
F, nn = torch.nn.functional, torch.nn

IDS, MASK = integers(0, 50, 2, 6), torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
TEXT, PICTURE = {"input_ids": IDS, "attention_mask": MASK}, {"pixel_values": floats(1, 3, 32, 32)}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def gpt2(**options):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, **options))


def distilbert():
    return hf.DistilBertForMaskedLM(hf.DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=24))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=16, num_labels=5, **ENCODER))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
    return hf.ResNetForImageClassification(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, use_cache=False, **ENCODER))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=50, num_key_value_heads=1, use_cache=False, **ENCODER))


def bert():
    return hf.BertModel(hf.BertConfig(vocab_size=50, attn_implementation="eager", **ENCODER))


def t5():
    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, use_cache=False)
    return hf.T5ForConditionalGeneration(config)


def whisper_encoder():
    sizes = {"num_mel_bins": 4, "d_model": 12, "max_source_positions": 5, "encoder_ffn_dim": 24, "decoder_ffn_dim": 8}
    return hf.WhisperModel(hf.WhisperConfig(encoder_layers=1, decoder_layers=1, **sizes)).encoder


class InvertedResidual(nn.Module):
    """MobileNetV3's block, with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        expand = [nn.Conv2d(3, 12, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU6(inplace=True)]
        self.body = nn.Sequential(*expand, nn.Conv2d(12, 12, 5, 1, 2, groups=12), nn.BatchNorm2d(12), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 12, 1), nn.Hardsigmoid())
        self.project = nn.Conv2d(12, 3, 1)

    def forward(self, x):
        y = self.body(x)
        return x + self.project(y * self.gate(y))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.bottom = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1), nn.PReLU(8))
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        skip = self.down(x)
        low = self.bottom(skip)
        return self.head(torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2, mode="bilinear")], 1))


def transformer():
    return nn.Transformer(8, 2, 1, 1, 16, batch_first=True)


STEPS = {"input": floats(2, 3, 4)}
TRANSLATION = {"src": floats(2, 6, 8), "tgt": floats(2, 3, 8), "src_key_padding_mask": MASK == 0}
COMMON = {
    "gpt2": (lambda: gpt2(use_cache=False), TEXT),
    "distilbert": (distilbert, TEXT),
    "vit": (vit, PICTURE),
    "resnet": (resnet, PICTURE),
}
OTHERS = {
    "llama": (llama, TEXT),
    "mixtral": (mixtral, TEXT),
    "bert": (bert, TEXT),
    "t5": (t5, TEXT | {"decoder_input_ids": IDS[:, :3]}),
    "whisper": (whisper_encoder, {"input_features": floats(1, 4, 10)}),
    "mobilenet": (InvertedResidual, {"x": floats(2, 3, 7, 7)}),
    "unet": (UNet, {"x": floats(1, 3, 8, 8)}),
    "lstm": (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), STEPS),
    "gru": (lambda: nn.GRU(4, 5), STEPS),
    "transformer": (transformer, TRANSLATION | {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(3)}),
}


def built(make):
    """Biases, gains and running statistics start as 0 or 1, which would hide their loss."""
    torch.manual_seed(0)
    model = make().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * 0.1
    return model


@pytest.mark.parametrize("name", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_agrees_on_other_inputs_than_it_was_traced_with(name):
    make, inputs = (COMMON | OTHERS)[name]
    model = built(make)
    examples = {key: x if "tgt" in key else torch.ones_like(x) for key, x in inputs.items()}
    got = tosakit.compile(model, examples, threads=1)(**inputs)
    assert_agree(got, pytree.tree_leaves(model(**inputs)), 1e-4)


@pytest.mark.slow
def test_the_gradients_of_a_transformer():
    assert tosakit.verify(built(lambda: gpt2(use_cache=False)), TEXT, gradients=True, threads=1).ok


def test_a_key_value_cache_comes_out_as_tensors():
    model = built(gpt2)
    outputs, (_, field) = tosakit.load(model, (IDS,)).signatures[0].outputs, model(IDS).keys()
    cache = [f"{field}.layers.{layer}.{part}" for layer in (0, 1) for part in ("keys", "values")]
    assert [spec.name for spec in outputs] == ["logits", *cache]


def test_a_convolutional_network_keeps_only_the_transpose_of_its_input():
    names = [op.name for op in tosakit.optimize(tosakit.load(built(resnet), PICTURE)).walk()]
    assert names.count("tosa.transpose") == 1
    assert "tosa.mul" not in names, "batch norm is folded into the convolutions"
