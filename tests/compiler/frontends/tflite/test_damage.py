"""Damaged, mistaken and outsized files: each is refused, with its cause."""

import ast
import gzip
import io
import subprocess
import sys
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import Case, Graph, Input, Output, graph_of, rand, refusal
from tests.environment import DIGITS, ROOT
from tosakit.cli import main
from tosakit.compiler import tosa
from tosakit.runtime.base import limits

SOUND = DIGITS.read_bytes()
X = rand((2, 3))


def zipped(name, data):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(name, data)
    return archive.getvalue()


MISTAKES = {
    "empty": b"",
    "truncated": SOUND[: len(SOUND) // 2],
    "gzip": gzip.compress(SOUND),
    "line endings": SOUND.replace(b"\n", b"\r\n"),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML page": b"\n\n<!DOCTYPE html>\n<html><body>model.tflite</body></html>",
    "ONNX model": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x10\n\x00",
    "Edge TPU": graph_of(Case("edgetpu-custom-op", [Input(X)]))[0].to_bytes(),
    "filled with zeros": bytes(999),
    "unzip it": zipped("model.tflite", SOUND),
    "name it .keras": zipped("model.weights.h5", b""),
    "name it .mlir": b"module {\n}\n",
    "TFL3 is missing": bytes(range(256)),
}


def refused(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    output = capsys.readouterr()
    assert not output.out
    return output.err


@pytest.mark.parametrize("cause", MISTAKES)
@pytest.mark.parametrize("command", ["compile", "import", "verify", "cost"])
def test_a_mistaken_file(tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(MISTAKES[cause])
    message = refused(capsys, command, "m.tflite")
    assert "m.tflite" in message and cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["m.tflite"]


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".pt2", ".mlir", ".mlirbc", ".tosa", ".vmfb"])
def test_a_tflite_with_the_wrong_extension(tmp_path, capsys, suffix):
    path = tmp_path / f"m{suffix}"
    path.write_bytes(SOUND)
    assert "name it .tflite" in refused(capsys, "bench", path)


def test_no_cut_goes_unnoticed():
    model = sum_of_two().to_bytes()
    whole = str(tosakit.load(model))
    for size in range(len(model)):
        try:
            assert str(tosakit.load(model[:size])) == whole  # it lost nothing but padding
        except tosakit.Error as error:
            assert size < 8 or "truncated" in str(error)


def sum_of_two():
    """Tensors 0 and 1 are an input and a constant, and 2 and 3 are computed."""
    graph = Graph()
    return graph.returns(graph.op("RELU", [graph.op("ADD", [Input(X), X])]))


def scales(count, axis=0, scale=0.5, zero_point=0):
    return schema.QuantizationParametersT(
        scale=[scale] * count, zeroPoint=[zero_point] * count, quantizedDimension=axis
    )


DAMAGE = [
    ("operator", {"inputs": [0, 99]}, "tensor 99 is out of range"),
    ("operator", {"inputs": [0, -2]}, "tensor -2 is out of range"),
    ("operator", {"outputs": [-1]}, "tensor -1 is out of range"),
    ("operator", {"opcodeIndex": 7}, "operator code 7 is out of range"),
    ("operator", {"inputs": [0, 3]}, "cycle"),
    ("operator", {"inputs": [0, 2]}, "cycle"),
    ("operator", {"inputs": [0]}, "input 1 is missing"),
    ("subgraph", {"outputs": [4]}, "tensor 4 is out of range"),
    ("subgraph", {"outputs": []}, "no output"),
    ("constant", {"buffer": 5}, "buffer 5 is out of range"),
    ("constant", {"buffer": 0}, "weights stripped"),
    ("constant", {"shape": [3, 3]}, "needs 36 bytes, but its buffer has 24"),
    ("constant", {"shape": [-2, -3]}, "has the shape [-2, -3]"),
    ("constant", {"shape": [3, 2]}, "cannot broadcast"),
    ("constant", {"type": 99}, "unknown type 99"),
    ("constant", {"type": schema.TensorType.INT32, "quantization": scales(3)}, "3 scales for axis 0"),
    ("constant", {"type": schema.TensorType.INT32, "quantization": scales(1, 0, np.nan)}, "not valid"),
    ("constant", {"type": schema.TensorType.INT32, "quantization": scales(1, zero_point=-(2**63))}, "not valid"),
    ("buffer", {"data": None, "offset": 10_000, "size": 24}, "a buffer ends at byte 10,024"),
    ("model", {"version": 4}, "schema version 4"),
    ("model", {"subgraphs": []}, "no subgraph"),
    ("model", {"signatureDefs": [schema.SignatureDefT([], [], "s", 3)]}, "subgraph 3 is out of range"),
]


@pytest.mark.parametrize(("part", "fields", "cause"), DAMAGE)
def test_a_damaged_structure(part, fields, cause):
    graph = sum_of_two()
    tables = {"model": graph.model, "subgraph": graph.table, "buffer": graph.model.buffers[1]}
    tables |= {"operator": graph.table.operators[0], "constant": graph.table.tensors[1]}
    vars(tables[part]).update(fields)
    assert cause in refusal(graph)


def calls(depth, width=1, last=None):
    """Each subgraph calls the next `width` times. The deepest calls `last`, if any."""
    graph = None
    for level in range(depth + 1):
        graph, callee = Graph(graph), level + 1 if level < depth else last
        x = graph.tensor(Input(X))
        for _ in range(width * (callee is not None)):
            x = graph.op("STABLEHLO_COMPOSITE", [x], None, schema.StableHLOCompositeOptionsT("call", callee))
        graph.returns(x)
    return graph


def test_calls_that_lead_nowhere():
    assert "subgraph 9 is out of range" in refusal(calls(1, last=9))
    assert "calls itself" in refusal(calls(2, last=1))
    assert "calls itself" in refusal(Case("WHILE", [Input(X)]))  # without options, it names subgraph 0


def test_nesting_up_to_the_limit_is_imported():
    assert tosakit.load(calls(limits.MAX_NESTING).to_bytes()).signatures[0].outputs[0].shape == X.shape


def many_ops(count):
    """One op, listed again and again."""
    builder = flatbuffers.Builder()
    operator = schema.OperatorT().Pack(builder)
    schema.SubGraphStartOperatorsVector(builder, count)
    for _ in range(count):
        builder.PrependUOffsetTRelative(operator)
    operators = builder.EndVector()
    schema.SubGraphStart(builder)
    schema.SubGraphAddOperators(builder, operators)
    subgraph = schema.SubGraphEnd(builder)
    schema.ModelStartSubgraphsVector(builder, 1)
    builder.PrependUOffsetTRelative(subgraph)
    subgraphs = builder.EndVector()
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, 3)
    schema.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(schema.ModelEnd(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def outsized():
    huge_input, big = sum_of_two(), 2**20
    huge_input.table.tensors[0].shape = [big, big]
    cases = [
        Case("RESHAPE", [Input([1.0]), [1] * 17]),
        Case("FILL", [[big, big], np.float32(1)], [Output()]),
        Case("TILE", [X, [big, big]]),
        Case("PAD", [X, [[0, big], [0, big]]]),
        Case("RANGE", [np.int32(0), np.int32(2**30), np.int32(1)]),
        Case("RESIZE_BILINEAR", [Input(rand((1, 2, 2, 1))), [2**30, 2**30]]),
        Case("ONE_HOT", [Input([0]), np.int32(2**30), 1.0, 0.0], [Output()]),
    ]
    graphs = [huge_input, calls(limits.MAX_NESTING + 1), calls(2000), calls(30, 2), *(graph_of(x)[0] for x in cases)]
    return [many_ops(limits.MAX_OPS + 1), *(graph.to_bytes() for graph in graphs)]


UNDER_CAPS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from tosakit.cli import main
from tosakit.compiler import tosa
print([main(["compile", path]) for path in sys.argv[1:]])
"""


def test_what_is_over_a_limit_is_refused_within_a_gigabyte(tmp_path):
    models = {f"{number}.tflite": model for number, model in enumerate(outsized())}
    for name, model in models.items():
        (tmp_path / name).write_bytes(model)
    done = subprocess.run([sys.executable, "-c", UNDER_CAPS, *models], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{[2] * len(models)}\n", done.stderr
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    assert [line for line in errors if "limit" not in line] == [] and len(errors) == len(models)


def test_the_docs_state_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name, value in vars(limits).items() if name[:4] == "MAX_" and f"| {value:,} |" not in page] == []


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case("RELU", [Input(X), X]), "it takes 1 inputs, but is given 2"),
        (Case("CONV_2D", [Input(X), X]), "input 0 must have 4 axes"),
        (Case("GATHER", [Input(X), X]), "input 1 has the type float32"),
        (Case("SOFTMAX", [Input(rand(3, "int8"), 0.1)], [Output()]), "its input is quantized, and its output float32"),
        (Case("ARG_MAX", [Input(X), [0, 1]]), "its axis must have 1 elements, not 2"),
        (Case("AudioSpectrogram", [Input(X)]), "its option window_size must be a number"),
    ],
)
def test_an_op_says_what_it_takes(case, cause):
    assert cause in refusal(case)


def test_a_fault_in_a_lowering_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(tosa, "clamp", lambda: None)
    with pytest.raises(TypeError) as caught:
        tosakit.load(sum_of_two().to_bytes())
    assert "importing ADD" in caught.value.__notes__[0]


@pytest.mark.parametrize("damage", ["mutate", pytest.param("misfit", marks=pytest.mark.slow)])
def test_damaged_files_give_no_traceback_signal_or_hang(damage):
    command = [sys.executable, "-m", "tests.compiler.frontends.tflite.fuzzing", damage, "4000"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = ast.literal_eval(done.stdout)
    assert min(outcomes[kind] for kind in ("imported", "FileError", "UnsupportedError")) > 100
