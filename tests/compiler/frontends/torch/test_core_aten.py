"""Every op that torch tags as Core ATen, called directly, against eager PyTorch."""

import math

import pytest

from tests.compiler.frontends.torch.harness import Suite, floats, integers, pytree, torch

aten = torch.ops.aten
X, Y, ROW = floats(3, 4), floats(3, 4), floats(4)
UNIT, WHOLE = X.sigmoid(), integers(-50, 50, 3, 4)
PICKS = torch.tensor([[2, 0], [1, 3], [0, 1]])
IMAGE, VOLUME, POOLED, FILTERS = floats(1, 4, 5, 6), floats(1, 1, 3, 4, 4), floats(1, 4, 2, 3), floats(4, 4, 2, 2)
EDGES = torch.tensor([0.0, 1.0, math.inf, -math.inf, math.nan])
POOL = ([2, 2], [2, 2], [0, 0])
CONVOLUTION = ([2, 2], [0, 0], [1, 1], False, [0, 0], 1)
ALL = [True] * 3

# The names of ops, and the arguments that each of them is called with. A final dict holds keywords.
ARITHMETIC = {
    "abs asinh atan ceil cos cosh elu erf exp expm1 floor gelu hardtanh leaky_relu neg reciprocal": (X * 2,),
    "relu round sigmoid sign sin sinh tanh trunc": (X * 2,),
    "acos asin atanh log log10 log1p log2 rsqrt sqrt tan": (UNIT,),
    "acosh": (UNIT + 1,),
    "isinf isnan logical_not": (EDGES,),
    "add.Tensor sub.Tensor mul.Tensor div.Tensor fmod.Tensor remainder.Tensor atan2 maximum minimum": (X, ROW),
    "add.Scalar sub.Scalar mul.Scalar div.Scalar fmod.Scalar remainder.Scalar fill.Scalar full_like": (X, 0.3),
    "div.Tensor_mode": (X * 9, ROW, {"rounding_mode": "floor"}),
    "div.Scalar_mode": (WHOLE, -7, {"rounding_mode": "trunc"}),
    "eq.Tensor ne.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor": (X.round(), Y.round()),
    "eq.Scalar ne.Scalar ge.Scalar gt.Scalar le.Scalar lt.Scalar": (X.round(), 0),
    "logical_and logical_or logical_xor": (X.round(), Y > 0),
    "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor": (WHOLE, WHOLE.flip(0)),
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": (WHOLE, 21),
    "bitwise_not": (WHOLE,),
    "pow.Scalar": (1.5, X),
    "pow.Tensor_Scalar": (UNIT, 1.5),
    "pow.Tensor_Tensor": (UNIT, ROW),
    "clamp": (X, -0.5, 0.2),
    "clamp.Tensor": (X, ROW, Y),
    "where.self": (Y > 0, X, ROW),
    "_to_copy": (X * 9, {"dtype": torch.int32}),
    "native_dropout": (X, 0.5, False),
}
MOVEMENT = {
    "alias clone diagonal": (X,),
    "copy": (X, ROW),
    "as_strided": (X, [2, 3], [5, 2], 1),
    "cat": ([X, Y], 1),
    "constant_pad_nd": (X, [2, -1], 0.5),
    "expand repeat": (X[:1], [2, 3, 4]),
    "flip permute": (X, [1, 0]),
    "view": (X, [2, 6]),
    "squeeze.dim unsqueeze": (IMAGE, 0),
    "squeeze.dims": (VOLUME, [0, 2]),
    "select.int": (X, 1, -2),
    "select_scatter": (X, ROW, 0, 1),
    "slice.Tensor": (X, 1, -3, 9, 2),
    "slice_scatter": (X, Y[:, :2], 1, 1, 4, 2),
    "split_with_sizes": (X, [1, 3], 1),
    "reflection_pad1d": (X, [2, 1]),
    "reflection_pad2d replication_pad2d": (IMAGE, [2, 1, 0, 3]),
    "reflection_pad3d replication_pad3d": (VOLUME, [2, 1, 0, 1, 1, 0]),
    "embedding": (Y.t(), PICKS),
    "embedding_dense_backward": (floats(3, 2, 5), PICKS, 4, 3, False),
    "gather": (X, 1, PICKS),
    "index.Tensor": (X, [None, PICKS]),
    "index_select": (X, 1, PICKS[:, 1]),
    "index_put": (X, [None, PICKS[0]], Y[:, :2]),
    "masked_scatter": (X, Y > 0, IMAGE),
    "scatter.src scatter_add": (X, 1, PICKS, Y),
    "scatter.value": (X, 1, PICKS, 7),
    "scatter_reduce.two": (X, 1, PICKS // 2, Y, "amax"),
    "col2im": (floats(1, 8, 6), [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
}
REDUCTIONS = {
    "amax amin argmax argmin mean prod sort var.correction _pdist_forward": (X,),
    "any any.dims": (X > 1,),
    "any.dim": (X > 1, 0),
    "cumsum max.dim min.dim prod.dim_int": (X, 1),
    "mean.dim sum.dim_IntList var.dim": (IMAGE, [1, 3]),
    "topk": (X, 2),
    "_softmax _log_softmax": (X, 0, False),
    "_cdist_forward": (X, Y, 3.0, None),
    "_embedding_bag": (Y.t(), PICKS.flatten(), torch.tensor([0, 2])),
    "_fft_r2c": (X, [1], 0, True),
    "mm": (X, Y.t()),
    "addmm": (ROW, X.t(), Y),
    "bmm": (X[None], Y.t()[None]),
}
LAYERS = {
    "convolution": (IMAGE, FILTERS, ROW, *CONVOLUTION),
    "convolution_backward": (POOLED, IMAGE, FILTERS, [4], *CONVOLUTION, ALL),
    "adaptive_avg_pool1d avg_pool1d": (X, [3]),
    "_adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices": (IMAGE, [2, 4]),
    "_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices": (VOLUME, [2, 3, 2]),
    "_adaptive_avg_pool2d_backward": (POOLED, IMAGE),
    "avg_pool2d_backward": (POOLED, IMAGE, *POOL, False, True, None),
    "max_pool2d_with_indices_backward": (
        *(POOLED, IMAGE, *POOL, [1, 1], False),
        aten.max_pool2d_with_indices(IMAGE, *POOL)[1],
    ),
    "_native_batch_norm_legit.no_stats": (IMAGE, ROW, X[0], True, 0.1, 1e-5),
    "_native_batch_norm_legit": (IMAGE, ROW, X[0], X[1], UNIT[0], False, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (IMAGE, ROW, X[0], X[1], UNIT[0], 0.1, 1e-5),
    "native_group_norm": (IMAGE, ROW, X[0], 1, 4, 30, 2, 1e-5),
    "native_group_norm_backward": (IMAGE.flip(1), IMAGE, X[:1, :2], UNIT[:1, :2], ROW, 1, 4, 30, 2, ALL),
    "native_layer_norm": (X, [4], ROW, Y[0], 1e-5),
    "native_layer_norm_backward": (Y, X, [4], Y[:, :1], UNIT[:, :1], ROW, Y[0], ALL),
    "grid_sampler_2d": (IMAGE, floats(1, 2, 3, 2), 0, 2, True),
    "upsample_bilinear2d.vec": (IMAGE, [7, 4], False, None),
    "upsample_nearest2d.vec": (IMAGE, None, [1.5, 2.0]),
}

NOT_IN_THE_TABLES = {
    "refused, as random or of no static shape": "rand randn randperm nonzero _local_scalar_dense",
    "evaluated by torch at import": "arange.start_step empty.memory_format empty_strided full scalar_tensor",
    "sizes, which are numbers at import": "sym_is_contiguous sym_numel sym_size.int sym_storage_offset sym_stride.int",
    "turned into their functional forms by torch.export": "atan2.out resize_",
    "complex operand, tested as irfft": "_fft_c2r",
}


def case(name, arguments):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    *args, kwargs = arguments if isinstance(arguments[-1], dict) else (*arguments, {})

    def call(*tensors):
        given = (x.clone() if name == "_native_batch_norm_legit" else x for x in tensors)  # it may write its statistics
        results = pytree.tree_leaves(op(*pytree.tree_map_only(torch.Tensor, lambda _: next(given), args), **kwargs))
        results = results[:1] if name == "_embedding_bag" else results  # the others are torch's own bookkeeping
        return [torch.view_as_real(y) if y.is_complex() else y for y in results if y.numel()]

    return call, *(x.contiguous() for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor))


SUITES = [
    Suite({name.replace(".", "-"): case(name, args) for names, args in table.items() for name in names.split()})
    for table in (ARITHMETIC, MOVEMENT, REDUCTIONS, LAYERS)
]


def test_every_core_op_is_accounted_for():
    core = set()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if torch.Tag.core in getattr(getattr(aten, packet), overload or "default").tags:
                core.add(name.removeprefix("aten::"))
    listed = {name.replace("-", ".") for suite in SUITES for name in suite}
    assert core == listed | set(" ".join(NOT_IN_THE_TABLES.values()).split())


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "name"), [pytest.param(suite, name, id=name) for suite in SUITES for name in suite])
def test_op(suite, name):
    suite.check(name)
