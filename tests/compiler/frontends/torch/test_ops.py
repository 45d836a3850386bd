"""ATen ops against eager PyTorch."""

import math

import pytest

from tests.compiler.frontends.torch.harness import Suite, floats, integers, torch

F = torch.nn.functional


def each(*names):
    """The named torch functions, with their results stacked so that they share a kernel."""
    return lambda *inputs: torch.stack([getattr(torch, name)(*inputs) for name in names])


def written(x, y):
    x = x.clone()
    x[1:, ::2] = y
    x[0].mul_(2)
    return x


EDGES = torch.tensor([0.0, -0.0, 0.5, 1.5, -2.5, 1.0, -1.0, 3.0, math.inf, -math.inf, math.nan])
NUMERATORS = torch.tensor([49.0, -49.0, 7.5, -7.5, 0.0, 41.0, 1000.3, 5.0])
DENOMINATORS = torch.tensor([49.0, 7.0, -2.0, -2.0, 3.0, 41.0, 0.1, math.inf])
WIDE = integers(-(2**40), 2**40, 3, 5)

ELEMENTWISE = Suite(
    {
        "negative_base": (lambda x: [x**3, torch.pow(x, 2.0), x**-2, x**17], torch.tensor([-2.0, 0.5, -1.5])),
        "power_of_tensors": (torch.pow, torch.tensor([-2.0, -2, -2, 3, 0, 0]), torch.tensor([3.0, 2, 0.5, -1, 0, 2])),
        "integer_power": (torch.pow, torch.tensor([2, -3, 1, -1, 5]), torch.tensor([40, 3, -2, -3, -1])),
        "exact_gelu": (lambda x: [F.gelu(x), F.gelu(x, approximate="tanh")], torch.linspace(-3, 3, 25)),
        "rounding": (each("round", "floor", "ceil", "trunc", "sign", "angle"), EDGES),
        "classes": (each("isnan", "isinf", "isfinite", "signbit", "logical_not"), EDGES),
        "inverse_functions": (each("asin", "acos", "atan", "asinh", "acosh", "atanh"), EDGES),
        "growth": (each("sinh", "cosh", "expm1", "log1p", "log2", "sqrt"), EDGES),
        "near_zero": (each("expm1", "log1p", "sinh", "atanh", "asinh", "tan"), floats(8) * 1e-6),
        "atan2": (torch.atan2, EDGES[:, None], EDGES),
        "float_division": (each("floor_divide", "fmod"), NUMERATORS, DENOMINATORS),
        "float_remainder": (torch.remainder, NUMERATORS, DENOMINATORS),
        "integer_division": (each("floor_divide", "remainder", "fmod"), WIDE, torch.tensor([7, -7, 3, -1000, 1])),
        "divided_counts": (lambda x: (x / 41).long(), torch.arange(0, 410, 41)),
        "rounded_quotients": (lambda x: [(x / 41).floor(), (x / 41).int()], torch.arange(0.0, 410, 41)),
        "fake_quantization": (
            lambda x, scales, zero_points: [
                torch.fake_quantize_per_tensor_affine(x, 0.5, 3, 0, 7),
                torch.fake_quantize_per_channel_affine(x, scales, zero_points, 0, -8, 7),
            ],
            *(torch.arange(-12, 12).reshape(2, 12) / 4, torch.tensor([0.5, 0.3]), torch.tensor([1, -2]).int()),
        ),
        "promotion": (lambda i, x: [i + 0.5, i * x, i > 0.5, x.double() + i, i / 2], integers(-3, 3, 4), floats(4)),
        "masks": (lambda a, b: [a + b, a * b, a ^ ~b, torch.where(a, 1, 0.5)], floats(6) > 0, floats(6) > 0),
        "to_integer": (lambda x: [x.long(), x.to(torch.int8), x.bool()], torch.tensor([-1.9, -0.5, 0, 0.5, 2.7])),
        "uint8": (lambda x: [x / 255, x + 100, x > 127, x >> 1], torch.tensor([0, 127, 128, 255], dtype=torch.uint8)),
        "float16": (lambda x, y: torch.softmax(x @ y, -1) * 3, floats(3, 8).half(), floats(8, 4).half()),
        "clamps": (lambda x, y: [x.clamp(1, -1), x.clamp(min=y), F.hardtanh(x), x.long().clamp(0)], *floats(2, 9) * 3),
        "activations": (
            lambda x: torch.stack(
                [f(x) for f in (F.silu, F.mish, F.elu, F.selu, F.softplus, F.hardswish, F.leaky_relu)]
            ),
            floats(16) * 4,
        ),
        "float64": (each("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "sqrt", "rsqrt"), EDGES.double()),
        "float64_range": (each("tanh", "erf", "sigmoid", "sin", "cos", "atan"), floats(200, dtype=torch.float64) * 4),
        "float64_power": (lambda x, y: x.abs() ** y, *floats(2, 20, dtype=torch.float64)),
    }
)

MOVEMENT = Suite(
    {
        "views": (
            lambda x: [x.transpose(0, 2).reshape(4, -1), x[:, 1, None].expand(2, 3, 4), x[-1, ::2]],
            floats(2, 3, 4),
        ),
        "splits": (lambda x: [*x.split([1, 0, 4], 1)[::2], *x.chunk(2, 1), x.unbind(0)[1]], floats(2, 5)),
        "joins": (lambda x, i: [torch.cat([x, x[:0], i]), torch.stack([x, x], -1)], floats(2, 3), integers(0, 9, 1, 3)),
        "reorders": (lambda x: [x.flip(0, 1), x.roll((1, -2), (0, 1)), x.repeat(2, 1, 2), x.tril(1)], floats(3, 4)),
        "in_place": (written, floats(3, 5), floats(2, 3)),
        "strided": (lambda x: [x.t().as_strided((2, 2), (1, 4), 1), x.diagonal(1), x.unfold(1, 2, 2)], floats(3, 4)),
        "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), floats(1, 8, 2, 3)),
        "embedding": (F.embedding, integers(0, 7, 2, 3), floats(7, 4)),
        "gather": (lambda x, i: x.gather(1, i), WIDE, integers(0, 5, 2, 7)),
        "index": (lambda x, i: [x[i], x[:, i, -i], x[i, :, i], x[:, [2, 0]]], floats(3, 3, 3), integers(-2, 3, 2, 2)),
        "index_select": (lambda x, i: x.index_select(1, i), floats(2, 5, 3), integers(0, 5, 4)),
        "one_hot": (lambda i: F.one_hot(i, 5), integers(0, 5, 3)),
        "scatter": (lambda x, i, y: x.scatter(1, i, y), floats(3, 5), torch.tensor([[4, 0], [1, 2]]), floats(3, 3)),
        "scatter_add": (lambda x, i, y: x.scatter_add(0, i, y), floats(3, 2), integers(0, 3, 6, 2), floats(6, 2)),
        "scatter_mean": (
            lambda x, i, y: x.scatter_reduce(0, i, y, "mean", include_self=False),
            *(floats(9), torch.tensor([1, 7, 1, 3]), floats(4)),
        ),
        "index_put": (lambda x, i, y: x.index_put((i,), y, True), floats(6, 2), torch.tensor([5, -1, 0]), floats(3, 2)),
        "flat": (lambda x, i, y: [x.take(i), x.put(i, y)], floats(2, 3), torch.tensor([4, -1]), floats(2)),
        "index_reduce": (lambda x, i: x.index_reduce(1, i, x * 2, "amax"), floats(2, 3), torch.tensor([2, 0, 2])),
        "diagonal": (lambda x, y: x.diagonal_scatter(y, 1), floats(3, 4), floats(3)),
        "masked_put": (lambda x: x.index_put((x > 0,), torch.tensor(2.0)), floats(3, 4)),
        "masked_scatter": (lambda x, y: x.masked_scatter(x > 0, y), floats(3, 4), floats(12)),
    }
)

TIES = torch.tensor([[1.0, 3, 3, -2, -2], [0, 0, 5, 5, 0]])
REDUCTIONS = Suite(
    {
        "sums": (lambda x: [x.sum(), x.mean((0, 2), True), x.prod(1), x.amin(-1), x.logsumexp(1)], floats(2, 3, 4)),
        "counts": (lambda m: [m.sum(1), m.any(0), m.all(), m.cumsum(1)], floats(3, 7) > 0),
        "spread": (lambda x: [x.var(1), x.std(0, correction=0), x.norm(dim=1), F.normalize(x)], floats(3, 6)),
        "first_of_ties": (lambda x: [*x.max(1), *x.min(1), x.argmax(), x.long().argmin(1, True)], TIES),
        "histogram": (lambda x: x.histc(4, -2, 3), TIES),
        "running": (lambda x: [x.cumsum(1), x.cumprod(0)], floats(3, 9)),
        "stable_sort": (lambda x: [*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)], TIES),
        "top_k": (lambda x, i: [*x.topk(3), *x.topk(2, 0, largest=False), *i.topk(2)], floats(3, 8), WIDE),
        "softmax": (lambda x: [x.softmax(0), x.log_softmax(-1)], floats(3, 5) * 30),
        "norms": (
            lambda x, w: [
                F.layer_norm(x, (3, 4)),
                F.group_norm(x, 2, w, w),
                F.rms_norm(x, (4,), w),
                F.instance_norm(x),
            ],
            *(floats(2, 4, 3, 4), floats(4)),
        ),
        "products": (
            lambda a, b: [a @ b, a[0, 0] @ b, torch.einsum("bij,jk->kib", a, b), torch.addmm(b[0], a[0], b, beta=2)],
            *(floats(2, 3, 4), floats(4, 5)),
        ),
        "bilinear": (F.bilinear, floats(2, 3), floats(2, 4), floats(5, 3, 4), floats(5)),
        "summed_products": (torch.addbmm, floats(5), floats(2, 3, 4), floats(2, 4, 5)),
        "spectrogram": (lambda x: torch.stft(x, 8, window=torch.hann_window(8), return_complex=True).abs(), floats(24)),
        "integer_product": (torch.matmul, integers(-99, 99, 2, 3), integers(-99, 99, 3, 4)),
        "grouped_attention": (
            lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
            *(floats(1, 4, 3, 8), floats(1, 2, 5, 8)),
        ),
        "query_that_sees_nothing": (
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            *(floats(1, 2, 3, 4), torch.tensor([[True, False, True], [False] * 3, [True] * 3])),
        ),
        "distances": (lambda x: [torch.cdist(x, x[:2] + 1), torch.cdist(x, x, p=1), F.pdist(x)], floats(4, 3)),
        "bags": (
            lambda i, w, offsets: [F.embedding_bag(i, w, offsets, mode=mode) for mode in ("sum", "mean", "max")],
            *(integers(0, 6, 7), floats(6, 3), torch.tensor([0, 2, 2, 6])),
        ),
        "spectrum": (lambda x: [torch.fft.rfft(x).abs(), torch.fft.irfft(torch.fft.rfft(x) * 2)], floats(2, 12)),
    }
)

IMAGE = (1, 2, 7, 6)
IMAGES = Suite(
    {
        "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), floats(*IMAGE)),
        "max_pool_indices": (lambda x: F.max_pool2d(x, 2, 1, 1, 2, return_indices=True), floats(*IMAGE).round()),
        "average_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), floats(*IMAGE)),
        "average_without_padding": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), floats(*IMAGE)),
        "pad_then_average": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3), floats(*IMAGE)),
        "other_ranks": (lambda x: [F.max_pool1d(x[0], 2), F.avg_pool3d(x, (2, 3, 2), padding=1)], floats(*IMAGE)),
        "adaptive": (lambda x: [F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (2, 4))], floats(*IMAGE)),
        "nearest": (lambda x: [F.interpolate(x, (8, 10)), F.interpolate(x, (7, 3))], floats(1, 2, 4, 5)),
        "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), floats(1, 2, 4, 5)),
        "aligned": (lambda x: F.interpolate(x, (5, 9), mode="bilinear", align_corners=True), floats(*IMAGE)),
        "odd_factor": (lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"), floats(*IMAGE)),
        "antialiased": (lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True), floats(*IMAGE)),
        "grid_sample": (
            lambda x, grid: F.grid_sample(x, grid, align_corners=False),
            floats(*IMAGE),
            floats(1, 3, 3, 2),
        ),
        "unfold": (lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)), floats(2, 2, 7, 6)),
        "fold": (lambda x: F.fold(x, (7, 6), (2, 3), (2, 1), (1, 0), (1, 2)), floats(2, 12, 14)),
        **{
            f"pad_{mode}": (lambda x, mode=mode: F.pad(x, (2, 1, -1, 3), mode), floats(*IMAGE))
            for mode in ("constant", "reflect", "replicate", "circular")
        },
    }
)


@pytest.mark.parametrize("name", list(ELEMENTWISE))
def test_elementwise(name):
    ELEMENTWISE.check(name)


@pytest.mark.parametrize("name", list(MOVEMENT))
def test_movement(name):
    MOVEMENT.check(name)


@pytest.mark.parametrize("name", list(REDUCTIONS))
def test_reductions(name):
    REDUCTIONS.check(name)


@pytest.mark.parametrize("name", list(IMAGES))
def test_images(name):
    IMAGES.check(name)
