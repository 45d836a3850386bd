"""One module for several sizes: a call picks by shape, and a shorter one gives the model's own result."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.commands import as_json, refusal
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input
from tests.models import accumulator, uniform

WEIGHT = uniform(64, 256, seed=1)
SEQ = {"dims": {"x": ("_", "seq", "_")}, "sizes": {"seq": [4, 8]}}


def sequence_model(ending=lambda graph, y: y):
    graph = Graph()
    x, options = graph.tensor(Input(uniform(1, 3, 256)), "x"), schema.FullyConnectedOptionsT(keepNumDims=True)
    y = graph.op("FULLY_CONNECTED", [x, WEIGHT, np.ones(64, np.float32)], options=options, layer="y")
    return graph.returns(ending(graph, y)).to_bytes()


def reduced(op):
    graph = Graph()
    x = graph.tensor(Input(uniform(1, 3, 1)), "x")
    return graph.returns(graph.op(op, [x, np.int32([1])], options=schema.ReducerOptionsT())).to_bytes()


@pytest.fixture(scope="module")
def padded():
    return tosakit.load(sequence_model(), **SEQ, pad=["seq"])


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_every_length_is_served_by_a_saved_module(padded, backend, tmp_path):
    padded.save(tmp_path / "m.mlirbc")
    assert (tmp_path / "m.mlirbc").stat().st_size < 1.2 * WEIGHT.nbytes
    tosakit.compile(tmp_path / "m.mlirbc", backend=backend, threads=1).save(tmp_path / "m.vmfb")
    model = tosakit.load_executable(tmp_path / "m.vmfb")
    for length in range(1, 9):
        x = uniform(1, length, 256, seed=length)
        np.testing.assert_allclose(model(x=x) if length % 2 else model(x), x @ WEIGHT.T + 1, atol=1e-4, strict=True)
    x = uniform(1, 19, 256)  # the rows do not mix, so a longer call is split
    np.testing.assert_allclose(model(x), x @ WEIGHT.T + 1, atol=1e-4, strict=True)


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_each_size_keeps_its_name_in_a_file(padded, suffix, tmp_path):
    padded.save(path := tmp_path / f"m{suffix}")
    assert tosakit.load(path).signatures == padded.signatures
    with pytest.raises(tosakit.Error, match="it has 'main', 'main_seq8'"):
        tosakit.load(path, signature="main_seq9")


def test_a_size_in_between_is_refused_without_pad():
    model = tosakit.compile(tosakit.load(reduced("MEAN"), **SEQ), threads=1)
    assert model(np.float32([[[1]] * 4 + [[3]] * 4])) == 2
    with pytest.raises(tosakit.Error, match=r"no compiled size takes x\[1, 5, 1\]"):
        model(uniform(1, 5, 1))


@pytest.mark.parametrize(("op", "right"), [("MEAN", np.mean), ("REDUCE_MAX", np.max), ("REDUCE_PROD", np.prod)])
def test_a_reduction_sees_only_the_true_length(op, right):
    model, x = tosakit.compile(reduced(op), **SEQ, pad="seq"), -abs(uniform(1, 5, 1))
    np.testing.assert_allclose(model(x), right(x, 1), rtol=1e-5, strict=True)
    with pytest.raises(tosakit.Error, match=r"takes x\[1, 9, 1\].*\[1, 8, 1\], or any .seq. from 1 to 8"):
        model(uniform(1, 9, 1))


def test_an_output_has_its_own_true_length():
    def doubled(graph, y):
        return graph.op("CONCATENATION", [y, y], options=schema.ConcatenationOptionsT(axis=1))

    model, x = tosakit.compile(sequence_model(doubled), **SEQ, pad=["seq"]), uniform(1, 3, 256)
    np.testing.assert_allclose(model(x), np.tile(x @ WEIGHT.T + 1, (1, 2, 1)), atol=1e-4, strict=True)


def test_sizes_and_signatures_share_the_state():
    model = tosakit.compile(tosakit.load(accumulator(), dims={"factor": ["n"]}, sizes={"n": [1, 3]}), threads=1)
    model(np.float32([1, 2, 3]))
    assert model.signatures["scaled"](np.float32([2])).tolist() == [22, 44, 66]
    assert model.signatures["scaled"](np.float32([1, 0, 2])).tolist() == [11, 0, 66]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": SEQ["dims"]}, "need the sizes"),
        ({"sizes": SEQ["sizes"]}, "no axis is called 'seq'"),
        (SEQ | {"sizes": {"seq": [0]}}, "positive sizes"),
        (SEQ | {"sizes": [4]}, "positive sizes"),
        (SEQ | {"sizes": {"seq": range(1, 1000)}}, "999 sizes"),
        (SEQ | {"pad": ["batch"]}, "cannot pad 'batch'"),
        (SEQ | {"dims": {"z": ("_", "seq")}}, "no input 'z'"),
        (SEQ | {"dims": {"x": ("_", "seq")}}, "has 3 axes"),
        (SEQ | {"dims": {"x": ("_", "_", "seq")}}, "at seq=4"),
        (SEQ | {"dims": {"x": ("_", "2*seq", "_")}, "pad": ["seq"]}, "a multiple of it"),
        ({"context": 8}, "needs a PyTorch model"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(sequence_model(), **options)


def test_the_flags(tmp_path):
    (model := tmp_path / "m.tflite").write_bytes(sequence_model())
    flags = ["--dims", "x=_,seq,_", "--sizes", "seq=4,8", "--pad", "seq"]
    written = as_json("import", model, *flags, "-o", tmp_path / "m.mlir")
    assert [signature["function"] for signature in written["signatures"]] == ["main", "main_seq8"]
    assert as_json("cost", tmp_path / "m.mlir", "--signature", "main_seq8")["multiply_adds"] == 8 * WEIGHT.size
    assert "not of the form" in refusal("import", model, "--sizes", "seq=4,,8")


def test_cost_counts_every_size(padded):
    cost = tosakit.cost(padded)
    assert (cost.multiply_adds, cost.parameter_bytes) == (4 * WEIGHT.size, WEIGHT.nbytes + 4 * 64)
    assert "At x: float32[1, 8, 256]: 263 k FLOPs" in str(cost)


def test_a_quantized_module_keeps_its_sizes_and_one_copy_of_its_weights(padded):
    module = tosakit.quantize(padded, calibration=[uniform(1, 3, 256, seed=seed) for seed in range(8)])
    assert len(module.bytecode()) < 1.5 * WEIGHT.size
    x = uniform(1, 7, 256, seed=9)
    np.testing.assert_allclose(tosakit.compile(module, threads=1)(x), x @ WEIGHT.T + 1, atol=0.5, strict=True)


def test_a_torch_encoder_takes_one_length_for_its_ids_and_its_mask():
    import torch

    torch.manual_seed(0)
    table = torch.randn(50, 8)

    def encoder(ids, mask):
        x = table[ids]
        return torch.softmax((x @ x.mT).masked_fill(mask[:, None] == 0, -1e9), -1) @ x

    example, shaping = (torch.tensor([[5, 6, 7]]), torch.ones(1, 3, dtype=torch.int64)), {"sizes": {"seq": [4, 8]}}
    shaping |= {"dims": {"ids": ("_", "seq"), "mask": ("_", "seq")}, "pad": ["seq"]}
    model = tosakit.compile(encoder, example, threads=1, **shaping)
    for length in (1, 4, 6):
        ids, mask = torch.arange(length)[None] + 9, torch.ones(1, length, dtype=torch.int64)
        np.testing.assert_allclose(model(ids, mask), encoder(ids, mask), atol=1e-5)
    with pytest.raises(tosakit.Error, match="the same in every input"):
        model(ids, mask[:, 1:])


@pytest.mark.slow
def test_a_causal_keras_model_may_be_padded():
    import keras

    model = keras.Sequential([keras.Input((None, 2), name="x"), keras.layers.Conv1D(3, 3, padding="causal")])
    shaping = {"dims": {"x": (1, "t", 2)}, "sizes": {"t": [4, 8]}, "pad": ["t"]}
    result = tosakit.verify(model, **shaping, threads=1)
    assert (result.verdict, result.calls) == ("match", 15)
