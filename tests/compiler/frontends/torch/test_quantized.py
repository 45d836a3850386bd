"""Models that PyTorch's own tools quantized."""

import copy

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import Suite, assert_agree, floats, integers, torch

pytestmark = pytest.mark.filterwarnings("ignore")
pytest.importorskip("torch.ao.quantization.fx._decomposed")
nn, pt2e, ao = torch.nn, torch.ops.quantized_decomposed, torch.ao.quantization
TIES = torch.cat([torch.arange(-12, 12) / 4, torch.tensor([1e30, -1e30, torch.inf, -torch.inf])]).reshape(4, 7)
SCALES, ZEROS = torch.tensor([0.5, 0.25, 0.1, 2]), torch.tensor([1, 0, -3, 4])
IMAGE = floats(1, 3, 9, 9)


def there_and_back(kind, *grid, extra=()):
    def model(x):
        q = getattr(pt2e, f"quantize_{kind}")(x, *grid)
        return q, getattr(pt2e, f"dequantize_{kind}")(q, *grid, *extra)

    return model


def dynamic(x):
    scale, zero_point = pt2e.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
    q = pt2e.quantize_per_tensor.tensor(x, scale, zero_point, -128, 127, torch.int8)
    by_token = pt2e.choose_qparams_per_token_asymmetric(x, torch.int8)
    symmetric = pt2e.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8)
    return q, scale.float(), zero_point, by_token[0].float(), by_token[1], symmetric[0].float()


def stored_weights(dtype, low, high):
    weights = integers(low, high + 1, 4, 32).to(dtype)
    return lambda x: x @ pt2e.dequantize_per_channel(weights, SCALES, ZEROS.abs(), 0, low, high, dtype)


OPS = Suite(
    {
        "int8": (there_and_back("per_tensor", 0.5, 3, -128, 127, torch.int8), TIES),
        "uint8": (there_and_back("per_tensor", 0.5, 3, 0, 255, torch.uint8), TIES),
        "half_of_int8": (there_and_back("per_tensor", 0.5, 3, 0, 127, torch.int8), TIES),
        "int16": (there_and_back("per_tensor", 0.5, 1, -32768, 32767, torch.int16), TIES),
        "channels": (there_and_back("per_channel", SCALES, ZEROS, 0, -7, 7, torch.int8), TIES),
        "tokens": (
            there_and_back("per_token", SCALES[:, None], ZEROS[:, None], -128, 127, torch.int8, extra=[torch.float32]),
            TIES,
        ),
        "given_bytes": (lambda q: pt2e.dequantize_per_tensor(q, 0.5, 9, 0, 255, q.dtype), integers(0, 256, 9).byte()),
        "dynamic": (dynamic, floats(3, 9)),
        "int8_product": (torch._int_mm, integers(-128, 128, 3, 8).char(), integers(-128, 128, 8, 5).char()),
        "uint8_product": (torch._int_mm, integers(0, 256, 3, 8).byte(), integers(-128, 128, 8, 5).char()),
        "fake": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 3, 0, 255), TIES[:3]),
        "fake_channels": (
            lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS.int(), 0, -8, 7),
            floats(4, 5),
        ),
        "uint8_weights": (stored_weights(torch.uint8, 0, 255), floats(2, 4)),
        "uint4_weights": (stored_weights(torch.uint8, 0, 15), floats(2, 4)),
    }
)


@pytest.mark.parametrize("name", OPS)
def test_ops(name):
    OPS.check(name)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(200, 16)]
    return nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())


def products(module):
    """The dtypes that the convolutions and matrix products take."""
    return {op.operands[0].dtype.name for op in module.walk() if op.name in ("tosa.conv2d", "tosa.matmul")}


def weight_bytes(module):
    return sum(op.result.numpy().nbytes for op in module.walk() if op.name == "tosa.const" and op.result.size > 64)


def assert_integer_and_close(source, model):
    module = tosakit.optimize(tosakit.load(source, (IMAGE,)))
    assert products(module) == {"int8"}
    assert sum(op.name == "tosa.cast" and op.result.dtype == np.int8 for op in module.walk()) == 1, "only the input"
    assert_agree(tosakit.compile(module, threads=1)(IMAGE), model(IMAGE), 0.03)  # a few steps of 127


def prepared_for_qat(version):
    model = network()
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    model = ao.prepare_qat(ao.fuse_modules_qat(model, [["1", "2"], ["3", "4"]]))
    model(floats(16, 3, 9, 9))
    return model.eval()


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_fake_quantization_becomes_integer_layers(version):
    model = prepared_for_qat(version)
    with pytest.raises(tosakit.Error, match="disable_observer"):
        tosakit.load(model, (IMAGE,))
    assert_integer_and_close(model.apply(ao.disable_observer), model)


def test_eager_mode_quantization_is_refused_with_the_remedy():
    for model in (ao.convert(prepared_for_qat(1)), ao.quantize_dynamic(network())):
        with pytest.raises(tosakit.Error, match=r"eager-mode quantization.*PT2E"):
            tosakit.load(model, (IMAGE,))


def test_pt2e_becomes_integer_layers(tmp_path):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    model = prepare_pt2e(torch.export.export(network().eval(), (IMAGE,)).module(), quantizer)
    model(IMAGE)
    model = convert_pt2e(model)
    torch.export.save(torch.export.export(model, (IMAGE,)), tmp_path / "model.pt2")
    assert weight_bytes(tosakit.load(model, (IMAGE,))) < 1.1 * sum(x.numel() for x in network().parameters())
    assert_integer_and_close(tmp_path / "model.pt2", model)


@pytest.mark.parametrize(
    ("scheme", "product", "bytes_each"),
    [("int8", "float32", 1), ("dynamic", "int8", 1), ("int4", "float32", 0.5), ("dynamic_int4", "float32", 0.5)],
)
def test_torchao_keeps_its_weights_small(scheme, product, bytes_each):
    torchao = pytest.importorskip("torchao.quantization")
    groups = torchao.PerGroup(64)
    config = {
        "int8": torchao.Int8WeightOnlyConfig(),
        "dynamic": torchao.Int8DynamicActivationInt8WeightConfig(),
        "int4": torchao.IntxWeightOnlyConfig(torch.int4, groups),
        "dynamic_int4": torchao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups),
    }[scheme]
    model, x = nn.Sequential(nn.Linear(128, 24)).eval(), floats(2, 3, 128)
    torchao.quantize_(model, config)
    module = tosakit.load(model, (x,))
    assert (products(module), weight_bytes(module)) == ({product}, 128 * 24 * bytes_each)
    assert_agree(tosakit.compile(module, threads=1)(x), model(x))
    assert tosakit.verify(model, (x,)).ok


def test_torchao_int4_weights_of_a_bfloat16_model():
    torchao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(128, 24)).eval().bfloat16(), floats(2, 128).bfloat16()
    torchao.quantize_(model, torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(64)))
    module, weight = tosakit.load(model, (x,)), model[0].weight
    assert (weight_bytes(module), weight.dtype) == (128 * 24 / 2, torch.bfloat16)
    exact = weight.qdata * weight.scale.float().repeat_interleave(64, 1)
    assert_agree(tosakit.compile(module, threads=1)(x.float()), x.float() @ exact.T + model[0].bias.float())


def test_float16_weights_stay_float16():
    model = network().half().eval()
    module = tosakit.load(model, (IMAGE.half(),))
    assert weight_bytes(module) == 2 * sum(x.numel() for x in model.parameters() if x.ndim > 1)
    expected = copy.deepcopy(model).float()(IMAGE.half().float())
    assert_agree(tosakit.compile(module, threads=1)(IMAGE.half()).astype(np.float32), expected, 4e-3)
