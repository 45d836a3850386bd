"""Exported programs, in memory and as .pt2 files."""

import builtins
import io
import json
import zipfile
from collections import namedtuple

import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats, torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.offset = torch.nn.Linear(4, 3), torch.tensor([1.0, 2.0, 3.0])

    def forward(self, x, factor, *, shift):
        y = self.dense(x) * factor + self.offset + shift
        return {"flat": y.reshape(x.shape[0] * 3), "mean": y.sum(0) / x.shape[0]}


MODEL, SHIFT = Model(), floats(3)


@pytest.fixture(scope="module")
def exported():
    dynamic = {"x": {0: torch.export.Dim("batch", max=16)}, "factor": None, "shift": None}
    return torch.export.export(MODEL, (floats(2, 4), 3), {"shift": SHIFT}, dynamic_shapes=dynamic)


@pytest.fixture(scope="module")
def saved(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.pt2"
    torch.export.save(exported, path)
    return path


def edited(saved, folder, suffix, change):
    """A copy of the archive with one member changed."""
    path = folder / "edited.pt2"
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        assert any(name.endswith(suffix) for name in source.namelist())
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if name.endswith(suffix) else source.read(name))
    return path


def test_a_dynamic_size_follows_input_shapes(saved):
    module = tosakit.load(saved, input_shapes={"x": (5, 4)})
    assert [spec.name for spec in module.signatures[0].outputs] == ["flat", "mean"]
    x = floats(5, 4)
    assert_agree(tosakit.compile(module, threads=1)(x, shift=SHIFT), list(MODEL(x, 3, shift=SHIFT).values()))


def test_a_dynamic_size_follows_the_examples_or_else_the_export(exported):
    assert tosakit.load(exported).signatures[0].outputs[0].shape == (6,)
    assert tosakit.load(exported, (floats(7, 4), 3, {"shift": SHIFT})).signatures[0].outputs[0].shape == (21,)


@pytest.mark.parametrize("shape", [(17, 4), (2, 5)])
def test_a_shape_that_the_export_excludes_is_refused(exported, shape):
    with pytest.raises(tosakit.Error, match="does not allow these shapes"):
        tosakit.load(exported, input_shapes={"x": shape})


def test_verify_needs_only_the_file(saved):
    assert tosakit.verify(saved, layers=True).ok


class Toucher:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_examples_are_left_unread(saved, tmp_path):
    marker, buffer = tmp_path / "marker", io.BytesIO()
    torch.save(((Toucher(marker),), {}), buffer)
    module = tosakit.load(edited(saved, tmp_path, "sample_inputs/model.pt", lambda _: buffer.getvalue()))
    assert module.signatures[0].inputs[0].shape == (2, 4)
    assert not marker.exists()


def test_classes_of_other_packages_need_not_be_importable(saved, tmp_path):
    path = edited(saved, tmp_path, "models/model.json", lambda data: data.replace(b"builtins.dict", b"absent.Output"))
    assert [spec.name for spec in tosakit.load(path).signatures[0].outputs] == ["flat", "mean"]


def pickled_weights(data):
    table = json.loads(data)
    table["config"]["dense.weight"]["use_pickle"] = True
    return json.dumps(table)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("weights_config.json", pickled_weights, "pickled object"),
        ("models/model.json", lambda data: data.replace(b"Symbol(", b"print("), "not plain arithmetic"),
        ("models/model.json", lambda data: data.replace(b"torch.ops.aten.linear.default", b"os.getcwd"), "operator"),
        ("models/model.json", lambda data: data.replace(b'"as_int": 3', b'"as_int": "3"'), "where none belongs"),
        ("models/model.json", lambda data: data[:200], "damaged"),
        ("weight_0", lambda data: data[:8], "damaged"),
    ],
)
def test_an_unsafe_or_damaged_archive_is_refused(saved, tmp_path, suffix, change, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.load(edited(saved, tmp_path, suffix, change))


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    path = tmp_path / "model.pt2"
    torch.save(MODEL.state_dict(), path)
    with pytest.raises(tosakit.Error, match=r"torch\.save or TorchScript"):
        tosakit.load(path)
    path.write_bytes(saved.read_bytes()[:1000])
    with pytest.raises(tosakit.Error, match="cut short"):
        tosakit.load(path)


Pair = namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def both_forms(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return [program, folder / "model.pt2"]


def test_a_size_that_takes_another_branch_is_refused(tmp_path):
    model = Calls(lambda inputs: inputs["pair"].high.sum(0) * (-1 if inputs["pair"].high.shape[0] % 2 else 1))
    dynamic = ({"pair": Pair(None, {0: torch.export.Dim.AUTO})},)
    program = torch.export.export(model, ({"pair": Pair(floats(2), floats(6, 3))},), dynamic_shapes=dynamic)
    for source in both_forms(program, tmp_path):
        assert tosakit.load(source, input_shapes={"inputs_pair_high": (4, 3)})
        with pytest.raises(tosakit.Error, match=r"holds only where .*% 2"):
            tosakit.load(source, input_shapes={"inputs_pair_high": (5, 3)})


def test_an_argument_that_the_export_fixed_cannot_be_changed(exported, saved):
    for source in (exported, saved):
        with pytest.raises(tosakit.Error, match="exported with factor=3"):
            tosakit.load(source, (floats(2, 4), 4, {"shift": SHIFT}))


class Block(torch.nn.Module):
    activation = torch.nn.SiLU()

    def __init__(self, inner):
        super().__init__()
        self.inner, self.activation, self.forward = inner, Block.activation, self.fused

    def fused(self, x):
        return self.activation(self.inner(x))


def test_layers_keep_their_paths_where_forward_is_replaced(tmp_path):
    model, x = torch.nn.Sequential(Block(torch.nn.Linear(2, 2)), Block(Block(torch.nn.Linear(2, 2)))), floats(1, 2)
    for source in (model, *both_forms(torch.export.export(model, (x,)), tmp_path)):
        origins = [op.origin for op in tosakit.load(source, (x,)).walk() if op.name == "tosa.matmul"]
        assert [origin.layer for origin in origins] == ["0.inner", "1.inner.inner"]
        assert {origin.file for origin in origins} == {torch.nn.modules.linear.__file__}


class Wordy(torch.nn.Module):
    """Everything that its author can name holds `quokka`."""

    def __init__(self):
        super().__init__()
        self.quokka_layers = torch.nn.ModuleDict({"quokka-1": torch.nn.Linear(3, 3)})
        self.register_buffer("quokka_total", torch.zeros(3))

    def forward(self, quokka_x, quokka_mode):
        y = torch.einsum("qu,oka->uq", self.quokka_layers["quokka-1"](quokka_x), torch.ones(1, 1, 1))
        self.quokka_total += torch.vmap(torch.sum)(y)
        torch._assert_async(y.isfinite().all(), "quokka")
        y = torch.cond(y.sum() > 0, lambda y: y.clamp(max=torch.inf), lambda y: -y, (y,))
        return {"quokka/loss's": torch.nn.functional.gelu(y, approximate="tanh"), "τ": self.quokka_total + 1}


def test_no_text_of_the_file_reaches_generated_source(tmp_path, monkeypatch):
    x, sources = floats(2, 3), []
    model = Wordy()
    _, path = both_forms(torch.export.export(model, (x, "quokka")), tmp_path)

    def watch(function):
        def watched(source, *args, **kwargs):
            sources.append(source if isinstance(source, str) else "")
            return function(source, *args, **kwargs)

        return watched

    for name in ("exec", "eval", "compile"):
        monkeypatch.setattr(builtins, name, watch(getattr(builtins, name)))
    module = tosakit.load(path)
    monkeypatch.undo()
    assert any("aten.gelu" in source for source in sources)
    assert not [source for source in sources if "quokka" in source or "oka->" in source]
    (signature,) = module.signatures
    assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["quokka_x", "quokka/loss's", "τ"]
    assert_agree(tosakit.compile(module, threads=1)(x), list(model(x, "").values()))
