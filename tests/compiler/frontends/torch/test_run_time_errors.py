"""A call fails wherever eager PyTorch raises, and only there."""

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats

torch = pytest.importorskip("torch")
F = torch.nn.functional

X = floats(5, 3)
ROWS = torch.ones(2, 3)
CASES = {
    "embedding": lambda i: F.embedding(i, X),
    "embedding_bag": lambda i: F.embedding_bag(i, X, torch.tensor([0])),
    "index": lambda i: X[i],
    "take": lambda i: X[:, 0].take(i),
    "index_select": lambda i: X.index_select(0, i),
    "gather": lambda i: X.gather(0, i[:, None]),
    "scatter": lambda i: X.scatter(0, i[:, None], 9.0),
    "scatter_add": lambda i: X.scatter_add(0, i[:, None], ROWS),
    "scatter_reduce": lambda i: X.scatter_reduce(0, i[:, None], ROWS, "mean"),
    "index_put": lambda i: X.index_put((i,), ROWS),
    "index_copy": lambda i: X.index_copy(0, i, ROWS),
    "index_add": lambda i: X.index_add(0, i, ROWS),
    "masked_scatter": lambda i: X[0].masked_scatter(torch.cat([i, i[1:]]) > 2, X[1, :1]),
    "floor_divide": lambda i: i.flip(0) // i,
    "remainder": lambda i: i.flip(0) % i,
}
EDGES = [0, 4, 5, -1, -5, -6, 2**32 + 1, -(2**40), 2**63 - 1]


@pytest.mark.parametrize("backend", ["tuned", pytest.param("iree", marks=pytest.mark.slow)])
def test_a_call_fails_exactly_where_torch_raises(backend):
    def model(*positions):
        return [case(i) for case, i in zip(CASES.values(), positions, strict=True)]

    good = [torch.tensor([2, 1]) for _ in CASES]
    executable = tosakit.compile(model, tuple(good), backend=backend)
    for position, name in enumerate(CASES):
        failures = 0
        for edge in EDGES:
            given = [*good[:position], torch.tensor([2, edge]), *good[position + 1 :]]
            try:
                expected = model(*given)
            except (IndexError, RuntimeError):
                failures += 1
                with pytest.raises(tosakit.Error, match=name if name != "take" else "take|index"):
                    executable(*given)
            else:
                assert_agree(executable(*given), expected)
        assert failures


def test_the_error_names_the_layer_and_no_file():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4))
    with pytest.raises(tosakit.Error) as raised:
        tosakit.compile(model, (torch.tensor([1]),))([10])
    assert str(raised.value) == "aten.embedding in layer '0': an index is outside 0 to 9"


def test_what_the_graph_proves_is_not_checked():
    def model(x, i):
        return X[x.argmax(0, True)], X[x.topk(2).indices], X[i.clamp(0, 4)], X[i & 3], i // (i.clamp(0, 9) + 1)

    assert '"require"' not in str(tosakit.load(model, (floats(5), torch.tensor([1]))))
    assert '"require"' in str(tosakit.load(model, (floats(6), torch.tensor([1]))))
