"""What we save loads back as it was."""

import subprocess

import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import tosakit
from tests.building import build, run
from tests.compiler.formats.arm import reference_outputs
from tests.compiler.formats.examples import OLD_DENSE_LAYER, varied_inputs, varied_module
from tests.environment import require_tool
from tosakit.compiler import tosa
from tosakit.compiler.formats import parsing
from tosakit.compiler.formats.bytecode import with_opaque_dialect
from tosakit.compiler.formats.saving import SUFFIXES, arm_tools, bytecode, stamp
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.versions import version_of


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    if request.param == ".tosa":
        require_tool("tosa-opt")
    return tmp_path / f"my mödel{request.param}"


def ops_of(module):
    return [(op.name, repr(op.operands), repr(op.results), op.origin) for op in module.walk()]


def test_a_round_trip_keeps_ops_origins_names_and_quantization(path):
    module = varied_module()
    before = str(module)
    module.save(path)
    loaded = tosakit.load(path)
    assert loaded.signatures == module.signatures
    assert ops_of(loaded) == ops_of(module)
    assert str(loaded).replace(" local_bound(false)", "").split() == before.split()
    assert str(module) == before
    assert f"IREE {version_of('iree-base-compiler')}".encode() in path.read_bytes()


def test_generic_text_is_read_by_us_and_by_a_tool_on_another_llvm(tmp_path):
    module, path = varied_module(), tmp_path / "generic.mlir"
    module.save(path, generic=True)
    assert ops_of(tosakit.load(path)) == ops_of(module)
    with pytest.raises(tosakit.Error, match=r"must end in \.mlir$"):
        module.save(tmp_path / "generic.tosa", generic=True)
    done = subprocess.run([require_tool("tosa-opt"), path], capture_output=True, text=True)
    assert (done.returncode, "= tosa.conv2d" in done.stdout) == (0, True), done.stderr


def test_tags_and_the_scales_of_inner_tensors_are_saved(path):
    module = build(lambda x: ~tosa.negate(x).quantized_as(0.1, -3), np.zeros(3, np.int8))
    for op in module.walk():
        op.tag(part='n"pü')
    module.save(path)
    (negate,) = [op for op in tosakit.load(path).walk() if op.name == "tosa.negate"]
    assert negate.tags == {"part": 'n"pü'}
    assert (negate.result.scale, negate.result.zero_point) == ((None, 0) if path.suffix == ".tosa" else (0.1, -3))


def test_text_keeps_the_scales_of_state_loops_and_branches(tmp_path):
    module = tosakit.Module()
    state = module.variable("state", np.zeros((), np.int8))
    with module.function("main", []) as function:
        x = state.read().quantized_as(0.5)
        (y,) = tosa.while_loop(lambda y: y < 9, lambda y: [y + 1], [x])
        (z,) = tosa.cond_if(x < 3, lambda z: [z], lambda z: [~z], [y.quantized_as(0.25)])
        function.returns([z.quantized_as(2)])
    module.save(tmp_path / "m.mlir")
    ops = tosakit.load(tmp_path / "m.mlir").functions[0].ops
    assert [op.result.scale for op in ops if op.results and op.result.scale] == [0.5, 0.25, 2]


def test_results_that_are_inputs_constants_or_repeated(path):
    x = np.arange(3, dtype=np.float32)
    build(lambda x: [x, (y := x + 1), y, tosa.const(np.float32(2))], x).save(path)
    assert [y.tolist() for y in run(tosakit.load(path), x)] == [[0, 1, 2], [1, 2, 3], [1, 2, 3], 2]


def test_a_custom_op_keeps_its_options(path):
    module = build(lambda x: tosa.custom("sort", [x], [((3,), np.float32)] * 2, axis='"-1"'), np.zeros(3, np.float32))
    module.save(path)
    assert str(tosakit.load(path)).count('implementation_attrs("{\\22axis\\22: \\22\\\\\\22-1\\\\\\22\\22}")') == 1


def test_arm_s_reference_model_runs_our_flatbuffer(tmp_path):
    module, inputs = varied_module(), varied_inputs()
    signature = module.signatures[0]
    renamed = TensorSpec("x", signature.inputs[0].shape, np.float32)  # its JSON reader takes no escapes
    module.functions[0].describe(type(signature)("main", "main", (renamed, signature.inputs[1]), signature.outputs))
    for ours, theirs in zip(run(module, *inputs), reference_outputs(module, inputs, tmp_path), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_several_signatures(tmp_path):
    module = build(lambda x: x + 1, np.zeros(2, np.float32))
    with module.function("de code", [TensorSpec("y", (3,), np.int32)]) as function:
        function.returns([function.arguments[0] * 2])
    module.save(tmp_path / "m.mlirbc")
    assert tosakit.load(tmp_path / "m.mlirbc").signatures == module.signatures
    (chosen,) = tosakit.load(tmp_path / "m.mlirbc", signature="de code").signatures
    assert (chosen.function, chosen.name, chosen.inputs[0].name) == ("main", "de code", "y")
    with pytest.raises(tosakit.Error, match="no signature 'x'; it has 'main', 'de code'"):
        tosakit.load(tmp_path / "m.mlirbc", signature="x")
    with pytest.raises(tosakit.Error, match=r"holds one function.*--signature"):
        module.save(tmp_path / "m.tosa")


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_stock_tools_read_our_files(tmp_path, suffix):
    varied_module().save(tmp_path / f"m{suffix}")
    for program in (find_tool("iree-opt"), require_tool("tosa-opt")):
        assert b"tosa.conv2d" in subprocess.run([program, tmp_path / f"m{suffix}"], capture_output=True).stdout


def test_stable_bytecode_opens_when_the_installed_dialect_rejects_it(tmp_path):
    """As today's files will meet a later dialect, here a file from an earlier dialect meets today's."""
    old = bytecode.write_stable(parsing.parse_text(OLD_DENSE_LAYER.encode())).replace(b"\0TOSA\0", b"\0tosa\0")
    (tmp_path / "old.mlirbc").write_bytes(old)
    assert subprocess.run([find_tool("iree-opt"), tmp_path / "old.mlirbc"], capture_output=True).returncode
    assert run(tosakit.load(tmp_path / "old.mlirbc"), np.float32([[1, 2, 3, 4]]))[0].tolist() == [[3, -1.5]]


def test_our_bytecode_needs_no_tosa_dialect(tmp_path):
    module = varied_module()
    module.save(tmp_path / "m.mlirbc")
    (tmp_path / "m.mlirbc").write_bytes(opaque := with_opaque_dialect((tmp_path / "m.mlirbc").read_bytes()))
    assert "tosa.conv2d" not in str(parsing.parse_bytecode(opaque))
    assert ops_of(tosakit.load(tmp_path / "m.mlirbc")) == ops_of(module)


def test_a_later_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(stamp, "FORMAT", stamp.FORMAT + 1)
        varied_module().save(path)
    with pytest.raises(tosakit.Error, match=r"format 2 \(tosakit .*upgrade tosakit"):
        tosakit.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, module = tmp_path / "m.tosa", build(tosa.exp, np.zeros(2, np.float32))
    path.write_bytes(b"old")
    with pytest.raises(tosakit.Error, match=r"must end in \.mlir, \.mlirbc or \.tosa"):
        module.save(tmp_path / "m.onnx")
    with monkeypatch.context() as patch, pytest.raises(tosakit.Error, match="pip install tosa-tools"):
        patch.setenv(arm_tools.LOCATION_VARIABLE, str(tmp_path))
        module.save(path)
    with pytest.raises(tosakit.Error, match=r"f64.*\.mlirbc"):
        build(tosa.exp, np.zeros(2)).save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.tosa", b"old")]
