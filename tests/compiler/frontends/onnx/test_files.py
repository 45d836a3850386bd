"""ONNX files as users have them, whole or damaged, through each command."""

import random
import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.compiler.frontends.onnx.harness import Graph, body, floats, in_onnx_runtime, onnx
from tests.environment import require_tool
from tosakit.compiler.frontends import custom_ops
from tosakit.passes import tosa

X = floats(1, 3, 8, 8)


def classifier():
    g = Graph()
    y = g.Relu(g.Conv(g.input(X, ["batch", 3, 8, 8], "image"), floats(8, 3, 3, 3) / 4, floats(8), name="stem"))
    y = g.Flatten(g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]))
    return g.model(g.Gemm(y, floats(4, 72) / 8, floats(4), transB=1))


def saved(model, path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, size_threshold=0, **options)
    return path


def with_external_data(model, path):
    return saved(model, path, save_as_external_data=True, location="weights.bin")


def test_a_path_bytes_and_a_proto_give_one_module(tmp_path):
    model = classifier()
    sources = (
        model,
        model.SerializeToString(),
        saved(model, tmp_path / "a.ONNX"),
        with_external_data(model, tmp_path / "b.onnx"),
    )
    shuffled = onnx.ModelProto.FromString(model.SerializeToString())
    shuffled.graph.node.reverse()
    assert len({str(tosakit.load(source)) for source in (*sources, shuffled)}) == 1


def test_verify_bench_and_cost(tmp_path):
    path = with_external_data(classifier(), tmp_path / "model.onnx")
    report = commands.as_json("verify", path, "--layers")
    assert (report["verdict"], report["reference"]) == ("match", "ONNX Runtime")
    assert [layer["op"] for layer in report["layers"]] == ["Conv", "Relu", "MaxPool", "Flatten", "Gemm"]
    assert "ONNX Runtime" in commands.tosakit("bench", path, "--seconds", "0.05").out
    assert {"Conv", "HannWindow", "com.microsoft::QGemm"} < {
        op["name"] for op in commands.as_json("ops", "--onnx")["ops"]
    }
    assert "stem" in commands.tosakit("cost", path).out


@pytest.mark.through_iree
@pytest.mark.slow
def test_new_external_weights_are_compiled_again(tmp_path):
    path = with_external_data(classifier(), tmp_path / "model.onnx")
    assert np.any(tosakit.compile(path)(X))
    (tmp_path / "weights.bin").write_bytes(bytes((tmp_path / "weights.bin").stat().st_size))
    assert not np.any(tosakit.compile(path)(X))


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path = with_external_data(classifier(), tmp_path / "inner/model.onnx")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    assert "'weights.bin' is missing" in commands.refusal("import", path, "-o", tmp_path / "out.mlir")
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "short.bin").write_bytes(outside.read_bytes()[:-4])
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(tosakit.Error, match="give the model's path"):
        tosakit.load(model)
    for location in "../weights.bin", str(outside), "link.bin", "short.bin":
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(tosakit.Error, match="cut short" if "short" in location else "outside its folder"):
            tosakit.load(path)


def test_hugging_faces_links_are_followed(tmp_path):
    path = with_external_data(classifier(), tmp_path / "blobs/model.onnx")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(path.with_name(name).rename(path.with_name(name[:3])))
    assert tosakit.verify(snapshot / "model.onnx", layers=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line endings"),
    ],
)
def test_a_damaged_file_is_named_for_what_it_is(tmp_path, damage, message):
    (path := tmp_path / "model.onnx").write_bytes(damage(classifier().SerializeToString()))
    assert message in commands.refusal("compile", path, "-o", tmp_path / "model.vmfb")


def test_one_error_lists_every_missing_op_and_a_custom_op_supplies_one(monkeypatch):
    monkeypatch.setattr(custom_ops, "_declared", {})
    g = Graph()
    x = g.input(X)
    y = g.Shift(g.Relu(x), None, domain="mine", byHowMuch=2.0)
    branch = body(lambda b: [b.ms_Inverse(y)])
    with pytest.raises(tosakit.Error, match=r"2 unsupported ops:\n  mine::Shift x1.*\n  com.microsoft::Inverse x2"):
        tosakit.load(g.model(g.If(True, then_branch=branch, else_branch=branch)))
    tosakit.custom_op("Shift")(lambda op: op.inputs[0] + op.options["byHowMuch"] * (op.inputs[1] is None))
    tosakit.custom_op("Relu")(lambda op: tosa.abs(op.inputs[0]))  # which would be TFLite's
    np.testing.assert_array_equal(tosakit.compile(g.model(y))(X), np.maximum(X, 0) + 2)
    tosakit.custom_op("ai.onnx::Relu")(lambda op: tosa.abs(op.inputs[0]))
    assert "tosa.abs" in str(tosakit.load(g.model(y)))


def test_limits_and_opsets():
    g = Graph()
    with pytest.raises(tosakit.Error, match="over the limit of 2,147,483,647 elements"):
        tosakit.load(g.model(g.Expand(g.input(X), [1 << 40, 1, 1, 1])))
    for opset in (6, 99):
        g = Graph(opset)
        with pytest.raises(tosakit.Error, match=f"its opset is {opset}"):
            tosakit.load(g.model(g.Add(g.input(X), 1.0)))


def test_a_sum_that_cancels_is_judged_against_float64():
    g = Graph()
    x = g.input(floats(4, 4096))
    report = tosakit.verify(g.model(g.ReduceSum(g.Concat(g.Add(x, 1e3), g.Sub(-1e3, x), axis=1), [1])))
    assert report.verdict == "close" and report.outputs[0].reference_float64_error > 0


def test_a_random_result_is_not_compared(tmp_path):
    g = Graph()
    with pytest.raises(tosakit.Error, match="result is random"):
        tosakit.verify(g.model(g.RandomNormalLike(g.input(X))))


def mutated(model, rng):
    """Mostly a field at a time, since a changed byte seldom parses."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    odd = rng.choice([0, -1, 1, 2, 3, 7, -9, 255, 1 << 20, 1 << 31, -(1 << 31), (1 << 63) - 1, -(1 << 63)])
    node, weight = rng.choice(model.graph.node), rng.choice(model.graph.initializer or [onnx.TensorProto()])
    names = [name for each in model.graph.node for name in (*each.input, *each.output)]
    match rng.randrange(7):
        case 0 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.f = odd, odd
            if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = odd
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 2:
            node.op_type = rng.choice(sorted(each.name for each in onnx.defs.get_all_schemas()))
        case 3 if weight.data_type == onnx.TensorProto.INT64 and weight.raw_data:
            values = np.frombuffer(weight.raw_data, np.int64).copy()
            values[rng.randrange(values.size)] = odd
            weight.raw_data = values.tobytes()
        case 4:
            weight.dims[:] = rng.choice([[*weight.dims, 1], weight.dims[::-1], [odd]])
        case 5 if model.graph.input:
            kind = rng.choice(model.graph.input).type.tensor_type
            kind.elem_type = rng.choice([kind.elem_type, rng.randrange(28)])
            rng.choice(kind.shape.dim or [kind.shape.dim.add()]).dim_value = odd
        case _:
            data = bytearray(model.SerializeToString())
            data[rng.randrange(len(data))] = rng.randrange(256)
            return bytes(data)
    return model.SerializeToString()


def test_mutations_give_a_module_or_an_error(tmp_path):
    g = Graph()
    x = g.Resize(g.Pad(g.input(X), [0, 0, 1, 1, 0, 0, 1, 1], mode="edge"), None, None, [1, 3, 4, 6], mode="linear")
    x = g.Reshape(g.Slice(g.Tile(x, [1, 2, 1, 1]), [1], [5], [1], [2]), [8, 1, -1])
    step = body(lambda b, turn, holds, y: [holds, b.Softmax(y), turn], np.int64, bool, np.float32)
    y = g.GRU(x, floats(1, 6, 6), floats(1, 6, 2), hidden_size=2)
    models, rng = [classifier(), g.model(g.Loop(6, True, y, body=step, outputs=2))], random.Random(0)
    refusals = 0
    for _ in range(150):
        (path := tmp_path / "model.onnx").write_bytes(mutated(rng.choice(models), rng))
        try:
            tosakit.load(path)
        except tosakit.Error:
            refusals += 1
    assert 50 < refusals < 140


@pytest.mark.slow
def test_compiling_needs_neither_torch_nor_onnx_runtime(tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, onnxruntime=None); import tosakit; tosakit.compile(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, saved(classifier(), tmp_path / "model.onnx")], check=True)


@pytest.mark.slow
def test_a_quantized_model_reaches_a_c_library_and_vela(tmp_path):
    model = classifier()
    module = tosakit.quantize(model, "int8", [X, *(floats(1, 3, 8, 8) for _ in range(15))])
    tosakit.export(module, tmp_path / "c", emit="c", name="net")
    executable = tosakit.compile(module)
    assert np.abs(executable(X) - in_onnx_runtime(model, [X])[0]).max() < 0.15
    assert tosakit.verify(module, executable=tmp_path / "c")
    tosakit.partition(module, "ethos-u55-128").export(tmp_path)
    command = [require_tool("vela"), tmp_path / "npu0.tosa", "--accelerator-config", "ethos-u55-128"]
    done = subprocess.run([*command, "--output-dir", tmp_path], capture_output=True, text=True, check=True)
    assert "CPU operators = 0" in done.stdout
