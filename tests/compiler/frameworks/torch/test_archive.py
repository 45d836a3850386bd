"""Exported programs, in memory and as .pt2 files."""

import io
import json
import zipfile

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
        ("models/model.json", lambda data: data.replace(b'"shift"', b'"a=print()"'), "read as code"),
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
