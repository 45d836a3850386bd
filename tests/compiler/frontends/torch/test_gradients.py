"""`gradients=True` against torch's autograd."""

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import Suite, assert_agree, floats, integers, torch

F, nn = torch.nn.functional, torch.nn
IMAGE = (2, 2, 5, 6)


def written(x):
    y = x * 2
    y[1] = x[0].exp()
    return y


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, cotangent: -cotangent)


def stopped(x):
    with torch.no_grad():
        scale = x.exp()
    return [x * scale, x * x.detach(), Reversed.apply(x)]


def cases(dtype):
    def of(*shape):
        return floats(*shape, dtype=dtype)

    return {
        "dense": (lambda x, w, b: F.gelu(F.linear(x, w, b)), of(2, 3, 4), of(5, 4), of(5)),
        "loss": (F.cross_entropy, of(3, 5), integers(0, 5, 3)),
        "max_pool": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1), of(*IMAGE)),
        "average_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), of(*IMAGE)),
        "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), of(*IMAGE), of(2)),
        "embedding": (F.embedding, torch.tensor([[1, 3, 1]]), of(4, 3)),
    }


MORE = {
    "layer_norm": (lambda x, w: F.layer_norm(x, (6,), w), floats(3, 6), floats(6)),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), *floats(2, 1, 2, 3, 4)),
    "adaptive": (lambda x: [F.adaptive_avg_pool2d(x, (2, 4)), F.adaptive_max_pool2d(x, 2)], floats(*IMAGE)),
    "upsample": (lambda x: [F.interpolate(x, (7, 9), mode=mode) for mode in ("nearest", "bilinear")], floats(*IMAGE)),
    "padding": (
        lambda x: [F.pad(x, (2, 1, 0, 1), mode) for mode in ("reflect", "replicate", "circular")],
        floats(*IMAGE),
    ),
    "unfold_and_fold": (lambda x: F.fold(F.unfold(x, 3, padding=1) ** 2, (5, 6), 3, padding=1), floats(*IMAGE)),
    "indexing": (lambda x, i: [x[i], x[1:, ::2], x.amax(0)], floats(3, 4), torch.tensor([2, 0, 2])),
    "in_place": (written, floats(2, 3)),
    "shrinking": (lambda x: [F.softshrink(x), F.hardshrink(x)], floats(9)),
    "stopped": (stopped, floats(4)),
    "unused_input": (lambda x, y: x * x, floats(3), floats(2)),
}
SUITES = {
    "float32": Suite(cases(torch.float32) | MORE, gradients=True),
    "float64": Suite(cases(torch.float64), gradients=True),
}


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype, suite in SUITES.items() for name in suite])
@pytest.mark.slow
def test_op(dtype, name):
    SUITES[dtype].check(name)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.unused, self.head = nn.Embedding(5, 3), nn.Linear(1, 1, bias=False), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)

    def forward(self, ids, offset):
        logits = self.head(self.embed(ids) + offset)
        return {"logits": logits, "best": logits.argmax(-1)}


def test_outputs_come_first_then_float_inputs_then_parameters():
    model, ids, offset = Tied(), torch.tensor([1, 4]), floats(3)
    module = tosakit.load(model, (ids, offset), gradients=True)
    (signature,) = module.signatures
    assert [spec.name for spec in signature.inputs] == ["ids", "offset", "cotangent_logits", "cotangent_best"]
    names = ["logits", "best", "grad_offset", "grad_embed.weight", "grad_unused.weight", "grad_head.bias"]
    assert [spec.name for spec in signature.outputs] == names
    assert all(parameter.grad is None for parameter in model.parameters())

    cotangent = floats(2, 5)
    got = tosakit.compile(module, threads=1)(ids, offset, cotangent, torch.zeros(2, dtype=torch.int64))
    outputs = model.requires_grad_()(ids, offset.requires_grad_())
    gradients = torch.autograd.grad(outputs["logits"], [offset, *model.parameters()], cotangent, materialize_grads=True)
    assert_agree(got, [*outputs.values(), *gradients])


def test_a_backward_op_keeps_the_layer_of_its_forward_op():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh())
    origins = {op.origin for op in tosakit.load(model, (floats(1, 1, 4, 4),), gradients=True).walk()}
    assert {("0", "aten.convolution_backward"), ("1", "aten.tanh_backward")} <= {(x.layer, x.op) for x in origins}


def test_an_exported_program_is_differentiated_unless_it_stops_gradients():
    class Model(nn.Module):
        def forward(self, x, stop):
            return written(x) * (x.detach() if stop else x)

    plain, stopping = (torch.export.export(Model(), (floats(2, 3), stop)) for stop in (False, True))
    x, cotangent = floats(2, 3).requires_grad_(), floats(2, 3)
    y = Model()(x, False)
    got = tosakit.compile(tosakit.load(plain, gradients=True), threads=1)(x.detach(), cotangent)
    assert_agree(got, [y, *torch.autograd.grad(y, x, cotangent)])
    with pytest.raises(tosakit.Error, match="detach or no_grad"):
        tosakit.load(stopping, gradients=True)


@pytest.mark.parametrize("by_another_name", [False, True])
def test_an_exported_program_that_lost_its_own_backward_is_refused(by_another_name):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, cotangent):
            return cotangent

    class Model(nn.Module):
        def forward(self, x):
            if by_another_name:
                return rounded(x)
            return Rounded.apply(x)

    rounded = Rounded.apply
    with pytest.raises(tosakit.Error, match="lost the backward"):
        tosakit.load(torch.export.export(nn.Sequential(Model()), (floats(2),)), gradients=True)


def test_verify_compares_gradients_with_autograd():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    assert tosakit.verify(model, (floats(5, 3),), gradients=True).ok
    assert model[1].num_batches_tracked == 0
