"""Attention is one kernel, whatever its mask, and it reads no key beyond the last that is visible."""

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.cpu.kernels.test_weights import assert_close, normal
from tests.compiler.cpu.stages import stage_names
from tosakit.compiler import tosa

MASKS = {
    "none": lambda scores, visible: scores,
    "select": lambda scores, visible: tosa.select(visible, scores, -np.inf),
    "fill": lambda scores, visible: tosa.select(~visible, np.finfo(np.float32).min, scores),
    "add": lambda scores, visible: scores + tosa.select(visible, np.float32(0), -np.inf),
}


def attend(mask, queries, keys, values, visible):
    heads, groups, rows, depth = queries.shape
    scores = (queries.reshape(heads, -1, depth) @ keys.transpose(0, 2, 1)).reshape(heads, groups, rows, -1)
    weights = tosa.softmax(MASKS[mask](scores * 0.3, visible))
    return weights.reshape(heads, groups * rows, -1) @ values


def expected(queries, keys, values, visible):
    scores = np.where(visible, np.einsum("hgrd,hkd->hgrk", queries.astype(float), keys) * 0.3, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    y = np.einsum("hgrk,hkd->hgrd", weights / weights.sum(-1, keepdims=True), values)
    return y.reshape(len(y), -1, y.shape[-1])


def case(groups, rows, length, depth, filled, width=None):
    visible = np.arange(length) < np.arange(filled - rows + 1, filled + 1)[:, None]
    keys, values = normal(2, length, depth, seed=1), normal(2, length, width or depth, seed=2)
    return [normal(2, groups, rows, depth), keys, values, visible]


def test_masks_and_odd_sizes():
    cases = [
        ("none", [*case(1, 19, 19, 12, 19, width=5)[:3], np.ones((19, 19), bool)]),
        ("select", case(3, 1, 64, 64, 21)),
        ("select", case(1, 1, 1100, 16, 1099)),
        ("fill", case(2, 13, 37, 20, 30, width=41)),
        ("add", case(1, 9, 43, 8, 43)),
        ("select", case(2, 23, 300, 8, 290)),
        ("add", case(1, 24, 70, 8, 60)),
    ]
    feeds = [array for _, arrays in cases for array in arrays]
    module = build(lambda *xs: [attend(mask, *xs[4 * i : 4 * i + 4]) for i, (mask, _) in enumerate(cases)], *feeds)
    names = [name for kernel in stage_names(module) for name in kernel]
    assert names.count("attention") == len(cases) and "matmul" not in names
    assert_close(run(module, *feeds, threads=2), [expected(*arrays) for _, arrays in cases])


@pytest.mark.parametrize("mask", ["select", "add"])
def test_the_empty_part_of_a_cache_is_not_read(mask):
    feeds = case(2, 3, 200, 16, 40)
    feeds[3][0] = False
    with np.errstate(invalid="ignore"):
        wanted = expected(*feeds)
    module = build(lambda *xs: attend(mask, *xs), *feeds)
    [blind] = run(module, *feeds)
    np.testing.assert_allclose(blind, wanted, atol=1e-5)  # a row that sees nothing is NaN
    feeds = case(2, 3, 200, 16, 40)
    wanted = expected(*feeds)
    feeds[2][:, 64:] = np.nan
    assert_close(run(module, *feeds), [wanted])


def test_a_row_that_an_earlier_mask_blinds_weighs_every_key():
    def model(queries, keys, values, future, padded):
        scores = tosa.select(future, lowest, tosa.select(padded, lowest, queries @ keys.transpose(0, 2, 1)))
        return tosa.softmax(scores) @ values

    lowest, positions = np.finfo(np.float32).min, np.arange(64)
    feeds = [*(normal(1, 64, 8, seed=seed) for seed in range(3)), positions > positions[:, None], positions < 1]
    module = build(model, *feeds)
    assert ("attention",) in stage_names(module)
    np.testing.assert_allclose(run(module, *feeds)[0][0, 0], feeds[2][0].mean(0), atol=1e-5)


def test_the_heads_of_a_batch_are_read_where_they_are():
    def model(queries, keys, values):
        heads = queries.transpose(0, 2, 1, 3), keys.transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3)
        return tosa.softmax(heads[0] @ heads[1] * 0.3) @ heads[2]

    feeds = [normal(2, 20, 3, 8, seed=seed) for seed in range(3)]
    module = build(model, *feeds)
    assert stage_names(module) == [("attention",)]
    queries, keys, values = (x.transpose(0, 2, 1, 3).reshape(6, 20, 8) for x in feeds)
    assert_close(run(module, *feeds), [expected(queries[:, None], keys, values, True).reshape(2, 3, 20, 8)])


def test_weights_that_are_needed_elsewhere_are_computed():
    def model(queries, keys, values):
        weights = tosa.softmax(queries @ keys.transpose(0, 2, 1))
        return weights @ values, weights

    module = build(model, *(normal(2, 20, 8, seed=seed) for seed in range(3)))
    assert ("attention",) not in stage_names(module)


def test_products_the_other_way_round():
    queries, keys, values, visible = feeds = case(3, 20, 20, 4, 20, width=5)

    def model(queries, keys, values, visible, scrambled=False):
        scores = (keys @ queries.transpose(0, 3, 2, 1).reshape(2, 4, 60)).reshape(2, 20, 20, 3).transpose(2, 0, 3, 1)
        weights = tosa.softmax(tosa.select(visible.reshape(20, 1, 1, 20), scores * 0.3, -np.inf))
        y = values.transpose(0, 2, 1) @ weights.transpose(*((1, 0, 3, 2) if scrambled else (1, 3, 0, 2))).reshape(
            2, 20, 60
        )
        return y.reshape(2, 5, 20, 3).transpose(0, 3, 2, 1).reshape(2, 60, 5)

    module = build(model, *feeds)
    assert ("attention",) in stage_names(module)
    assert ("attention",) not in stage_names(build(lambda *xs: model(*xs, scrambled=True), *feeds))
    assert_close(run(module, *feeds), [expected(queries, keys, values, visible)])
