"""The float ops that ONNX Runtime's optimizer writes."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import Graph, assert_agrees, floats


def test_fused_layers():
    g = Graph()
    image, x, ids = g.input(floats(1, 2, 4, 4)), g.input(floats(2, 3, 8)), g.input(np.int32([[1, 4, 2], [0, 3, 3]]))
    tables, mask = (floats(5, 8), floats(4, 8), floats(5, 8)), np.int32([[1, 1, 0], [1, 0, 0]])
    outputs = [
        g.ms_FusedConv(image, floats(2, 2, 1, 1), floats(2), image, activation="Clip", activation_params=[-0.5, 1.0]),
        g.ms_FusedConv(image, floats(3, 2, 2, 2), activation="HardSigmoid", activation_params=[0.3, 0.4]),
        g.ms_FusedGemm(g.Flatten(x), floats(4, 24), floats(4), transB=1, activation="LeakyRelu", activation_alpha=0.2),
        g.ms_FusedMatMul(x, x, transB=1, alpha=0.5),
        g.ms_FusedMatMul(x, x, transA=1, transBatchA=1, transBatchB=1),
        *(g.ms_BiasGelu(x, floats(8)), g.ms_FastGelu(x, floats(8)), g.ms_Gelu(x), g.ms_QuickGelu(x)),
        g.ms_SkipLayerNormalization(x, floats(3, 8), floats(8), floats(8), floats(8), outputs=4)[::3],
        g.ms_SkipSimplifiedLayerNormalization(x, x, floats(8), floats(8), epsilon=1e-3),
        g.SimplifiedLayerNormalization(x, floats(8)),
        g.ms_EmbedLayerNormalization(ids, ids, *tables, floats(8), floats(8), mask, outputs=3),
    ]
    assert_agrees(g.model(*outputs), g.arrays)


def test_fused_attention():
    g = Graph()
    x, past = g.input(floats(2, 3, 8)), g.input(floats(2, 2, 4, 4))
    counts, flags = g.input(np.int32([3, 1])), g.input(np.int32([[1, 0, 1], [1, 1, 0]]))
    packed, angles = (x, floats(8, 24) / 3, floats(24)), floats(9, 2)
    outputs = [
        g.ms_Attention(*packed, counts, num_heads=2),
        g.ms_Attention(*packed, flags, None, floats(1, 2, 3, 3), num_heads=2, scale=0.3),
        g.ms_Attention(*packed, None, floats(2, 2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=2),
        g.ms_MultiHeadAttention(x, x, x, floats(24), flags, num_heads=2),
        g.ms_MultiHeadAttention(x, past, past, num_heads=2),
        g.ms_MultiHeadAttention(x, x, x, None, None, None, past, past, num_heads=2, unidirectional=1, outputs=3),
        g.ms_RotaryEmbedding(x, [[0, 5, 2], [1, 1, 8]], np.cos(angles), np.sin(angles)),
        g.ms_RotaryEmbedding(past, [3], np.cos(angles), np.sin(angles), interleaved=1),
    ]
    assert_agrees(g.model(*outputs), g.arrays)


def test_grouped_attention_writes_its_cache_at_each_items_length():
    g = Graph()
    token, past, last = g.input(floats(2, 1, 128)), g.input(floats(2, 2, 6, 16)), g.input(np.int32([6, 3]))
    prompt, angles = [g.input(floats(1, 5, 16 * heads)) for heads in (4, 2, 2)], floats(9, 8)
    tables, heads = (np.cos(angles), np.sin(angles)), {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    outputs = [
        g.ms_GroupQueryAttention(token, None, None, past, past, last, np.int32(7), *tables, do_rotary=1, **heads),
        g.ms_GroupQueryAttention(*prompt, None, None, np.int32([4]), np.int32(5), local_window_size=2, **heads),
    ]
    assert_agrees(g.model(*outputs), g.arrays)


def test_what_a_fused_op_cannot_do_is_refused():
    g = Graph()
    y = g.ms_Attention(g.input(floats(1, 3, 8)), floats(8, 24), floats(24), num_heads=2, do_rotary=1)
    with pytest.raises(tosakit.Error, match="its do_rotary is not supported"):
        tosakit.load(g.model(y))
