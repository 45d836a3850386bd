"""Splitting a model for a device, writing the parts, and running them together."""

import itertools
import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.building import build
from tests.commands import as_json, refusal
from tests.commands import tosakit as command
from tests.compiler.formats.arm import reference_outputs
from tests.compiler.frontends.tflite.flatbuffer import Graph, Output
from tests.compiler.frontends.tflite.quantizing import result, tensor, weights_and_bias
from tests.environment import DIGITS, require_tool
from tests.models import accumulator
from tests.passes.harness import ints
from tests.passes.interpreter import interpret
from tosakit.compiler.tosa.ops import checks
from tosakit.passes import Module, tosa
from tosakit.runtime.abi.signature import TensorSpec

ADDER = tosakit.Device(name="adder", ops=["add"], types=["int32"], passes="none")


def in_numpy(part, *arrays):
    return interpret(part.module, *arrays)


def classifier(dtype="uint8"):
    """Dense, softmax, dense."""
    graph, x = Graph(), tensor((1, 12), dtype)
    options, shares = schema.FullyConnectedOptionsT(), result(dtype, 2**-8, -128)
    first = [graph.tensor(x, "levels"), *weights_and_bias(x, (6, 12), per_channel=False)]
    y = graph.op("FULLY_CONNECTED", first, result(dtype, 0.06), options, layer="hidden")
    y = graph.op("SOFTMAX", [y], shares, schema.SoftmaxOptionsT(1.0), layer="shares")
    second = [y, *weights_and_bias(tensor((1, 6), dtype, 2**-8, -128), (4, 6), per_channel=False)]
    return graph.returns(graph.op("FULLY_CONNECTED", second, result(dtype, 0.004), options, layer="scores")).to_bytes()


def squashed():
    graph = Graph()
    y = graph.op("TANH", [tensor((1, 300), "int16")], Output("int16", 2**-15), layer="squash")
    return graph.returns(y).to_bytes()


@pytest.fixture
def files(tmp_path):
    require_tool("tosa-opt")
    (tmp_path / "m.tflite").write_bytes(classifier())
    ops = '"conv2d", "rescale", "sub", "mul", "add", "cast"'
    (tmp_path / "npu.toml").write_text(f'ops = [{ops}]\ntypes = ["int8", "int32"]\npasses = "default,xor-to-rescale"')
    return tmp_path


@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_the_ops_has_fewer_parts(seed):
    random = np.random.default_rng(seed)
    nodes = [(bool(random.integers(2)), random.integers(0, at + 1, 2).tolist()) for at in range(6)]

    def body(x):
        made = [x]
        for on_device, (a, b) in nodes:
            made.append(made[a] + made[b] if on_device else made[a] * made[b])
        return made[1:]

    def parts_in(order):
        return sum(on_device for on_device, _ in itertools.groupby(nodes[at][0] for at in order))

    orders = itertools.permutations(range(6))
    valid = (o for o in orders if all(x == 0 or o.index(x - 1) < o.index(at) for at in o for x in nodes[at][1]))
    x = ints(5, dtype=np.int32)
    module = build(body, x)
    split = tosakit.partition(module, ADDER)
    assert sum(part.target == "adder" for part in split.parts) == min(map(parts_in, valid))
    tensors = {"x0": x}
    for part in split.parts:
        assert {op.name for op in part.module.walk()} & {"tosa.add", "tosa.mul"} == {
            "tosa.add" if part.target == "adder" else "tosa.mul"
        }
        outputs = in_numpy(part, *(tensors[spec.name] for spec in part.inputs))
        tensors |= dict(zip((spec.name for spec in part.outputs), outputs, strict=True))
    np.testing.assert_equal([tensors[port["tensor"]] for port in split.to_dict()["outputs"]], interpret(module, x))


def test_a_source_op_stays_whole_and_parts_keep_names_and_scales(files):
    index = as_json("partition", files / "m.tflite", "--device", files / "npu.toml", "-o", files / "out")
    assert index == json.loads((files / "out/partition.json").read_text())
    assert sorted(path.name for path in (files / "out").glob("*.tosa")) == ["npu0.tosa", "npu1.tosa"]
    first, host, last = index["parts"]
    assert (host["layers"], [entry["source_op"] for entry in index["rejected"]]) == (["shares"], ["SOFTMAX"])
    assert first["outputs"] == host["inputs"] and host["outputs"] == last["inputs"]
    (spec,) = tosakit.load(files / "out/npu1.tosa").signatures[0].inputs
    assert (spec.name, spec.scale, spec.zero_point) == ("shares", 2**-8, -128)
    assert first["inputs"][0] | {"tensor": "levels"} == index["inputs"][0] and first["inputs"][0]["dtype"] == "uint8"
    whole = tosakit.compile(files / "out/partitioned.mlirbc")
    assert tosakit.verify(files / "m.tflite", executable=whole).verdict == "match"


def test_verify_checks_a_simulator_and_finds_its_fault(files):
    split, called = tosakit.partition(classifier(), files / "npu.toml"), []

    def reference_model(part, *arrays):
        called.append(part.name)
        return reference_outputs(part.module, arrays, files)

    def faulty(part, *arrays):
        return reference_model(part, *arrays)[0] ^ 1

    for simulator, verdict in ((reference_model, "match"), (faulty, "differs")):
        chain = tosakit.compile(split, callbacks={"npu": simulator})
        assert tosakit.verify(classifier(), executable=chain).verdict == verdict
    assert called[:4] == ["npu0", "npu1"] * 2


def test_another_partition_replaces_only_its_own_files(files):
    arguments = "partition", files / "m.tflite", "-o", files / "out", "--device"
    command(*arguments, files / "npu.toml")
    (files / "out/notes.txt").write_text("mine")
    assert "npu0  ethos-u55-128" in command(*arguments, "ethos-u55-128").out
    left = {"notes.txt", "npu0.tosa", "partition.json", "partitioned.mlirbc"}
    assert {path.name for path in (files / "out").iterdir()} == left
    again = "partition", files / "out/npu0.tosa", "--device", "ethos-u55-128", "-o", files / "out"
    assert "among the files to replace" in refusal(*again)
    (files / "out/mine.tosa").write_text("mine")
    assert "holds mine.tosa" in refusal(*arguments, "ethos-u55-128")
    assert {path.name for path in (files / "out").iterdir()} == left | {"mine.tosa"}


def test_state_passes_between_calls_as_tensors():
    module = Module()
    total, unread = (module.variable(name, np.int32([10, 20])) for name in ("total", "unread"))
    with module.function("main", [TensorSpec("x", (2,), np.int32)]) as function:
        (x,) = function.arguments
        total.write(total.read() + x)
        unread.write(x)
        doubled = total.read() * 2
        total.write(doubled + x)
        function.returns([doubled, x, tosa.const([7]), doubled])
    split = tosakit.partition(module, ADDER)
    assert not any(part.module.variables for part in split.parts)
    assert [(state["name"], state["initial"]) for state in split.to_dict()["state"]] == [("state_total", [10, 20])]
    chain, x = tosakit.compile(split, callbacks={"adder": in_numpy}), np.int32([1, 2])
    np.testing.assert_equal(chain(x), ([22, 44], x, [7], [22, 44]))
    np.testing.assert_equal(chain(x=x)[0], [48, 96])
    chain.reset()
    np.testing.assert_equal(chain(x)[0], [22, 44])


def test_an_inexact_layer_is_stated_and_one_on_the_host_stays_exact():
    split = tosakit.partition(squashed(), "ethos-u85-256")
    ((layer, steps),) = [(entry.origin.layer, entry.steps) for entry in split.approximations]
    (check,) = tosakit.verify(squashed(), executable=tosakit.compile(split)).outputs
    assert layer == "squash" and 0 < check.error <= steps == split.drift[0].seen < split.drift[0].allow
    assert f"moved by up to {steps}" in split.summary()
    no_tables = tosakit.Device(name="npu", ops=["rescale"], types=["int16", "int32"], passes="plain-tables")
    with pytest.warns(UserWarning, match="no layer of the model can run on npu"):
        split = tosakit.partition(squashed(), no_tables)
    assert not split.approximations and tosakit.verify(squashed(), executable=tosakit.compile(split)).verdict == "match"


def test_a_custom_op_runs_through_a_callback():
    def body(x):
        low, high = tosa.custom("extremes", [x * 2.0], [((), np.float32)] * 2)
        return tosa.custom("extremes", [x - low + high], [((), np.float32)] * 2)[1] + 1.0

    x = np.float32([3, -1, 2])
    module = build(body, x)
    assert tosakit.compile(module, callbacks={"extremes": lambda part, x: (x.min(), x.max())})(x) == 12
    with pytest.raises(tosakit.Error, match=r"must return float32\[\], float32\[\], not float32\[3\]"):
        tosakit.compile(module, callbacks={"extremes": lambda part, x: x})(x)
    with pytest.raises(tosakit.Error, match=r"no such custom op; it has 'extremes'"):
        tosakit.compile(module, callbacks={"extreme": max})


def test_what_cannot_be_split_says_why():
    with pytest.raises(tosakit.Error, match="choose one of 'add', 'scaled' with --signature"):
        tosakit.partition(accumulator(), ADDER)
    assert "`tosakit quantize` makes an integer model" in command("partition", DIGITS, "--device", "ethos-u55-128").err


def test_import_warns_of_a_file_that_an_accelerator_would_not_take(files):
    target = "import", files / "m.tflite", "-o", files / "m.tosa"
    assert "no passes ran" in command(*target).err
    assert "warning" not in command(*target, "--device", "ethos-u55-128").err
    assert "outside npu, such as tosa.reduce_max of SOFTMAX" in command(*target, "--device", files / "npu.toml").err
    build(lambda x: x + x, np.zeros(2, np.int64)).save(files / "wide.mlir")
    err = command("import", files / "wide.mlir", "--passes", "default", "-o", files / "m.tosa").err
    assert "1 op is outside TOSA 1.0" in err and "no passes" not in err
    assert "no passes ran" in command("extract", DIGITS, "--to", "digits/conv1/Relu", "-o", files / "part.tosa").err


def test_the_host_checks_the_indices_that_the_device_looks_up():
    def body(ids):
        with tosa.Origin("embedding", "Embedding", 0).location():
            return tosa.gather(tosa.const(ints(1, 10, 4)), checks.positions(ids, 10))

    split = tosakit.partition(build(body, np.int32([[1, 2]])), "ethos-u85-256")
    assert (sorted(part.name for part in split.parts), split.rejected) == (["host0", "npu0"], {})
    model = tosakit.compile(split, callbacks={"ethos-u85-256": in_numpy})
    np.testing.assert_array_equal(model(np.int32([[9, 0]])), ints(1, 10, 4)[:, [9, 0]])
    with pytest.raises(tosakit.Error, match=r"embedding.*outside 0 to 9"):
        model(np.int32([[10, 0]]))
