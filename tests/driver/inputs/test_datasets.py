"""A data set gives the same calls however it is stored, and says which item is at fault."""

import io
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import tosakit
from tests.building import build
from tosakit.inputs.data.datasets import DataSet
from tosakit.runtime.abi.signature import Padding, Signature, TensorSpec

X = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
Y = np.array([2, 0, 1, 1, 0])


def taking(*specs, classes=3, padding=()):
    inputs = tuple(TensorSpec(*spec) for spec in specs or [("x", (1, 2, 3), "float32")])
    return [Signature("main", "main", inputs, (TensorSpec("y", (1, classes), "float32"),), padding)]


def read(data, signatures=None, **options):
    return list(DataSet(data, say=lambda _: None, **options).samples(signatures or taking()))


def saved(save, name, *arrays, **named):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save(name, *arrays, **named)
    return name


def wav(name, samples, rate=16000, channels=1, width=2):
    with wave.open(name, "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(bytes(samples))
    return name


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


UNLABELLED = {
    "npy": lambda: saved(np.save, "x.npy", X),
    "npy with a batch": lambda: saved(np.save, "x.npy", X[:, None].astype(">f8")),
    "fortran": lambda: saved(np.save, "x.npy", np.asfortranarray(X)),
    "raw": lambda: saved(lambda name: X.tofile(name), "x.bin"),
    "stream": lambda: io.BytesIO(X.tobytes()),
    "array": lambda: X,
    "generator": lambda: ([x[None]] for x in X),
    "numbered files": lambda: Path([saved(np.save, f"d/f{5 * i}.npy", x) for i, x in enumerate(X)][-1]).parent,
}
LABELLED = {
    "npz": lambda: saved(np.savez_compressed, "x.npz", images=X, labels=Y),
    "npz by position": lambda: saved(np.savez, "x.npz", X, Y[:, None]),
    "pairs": lambda: list(zip(X, Y, strict=True)),
    "mappings": lambda: [{"x": x, "label": y, "id": "a"} for x, y in zip(X, Y, strict=True)],
    "nested": lambda: [[[x], y] for x, y in zip(X, Y, strict=True)],
    "columns": lambda: {"x": X, "labels": Y},
    "loader": lambda: iter([[X[:2], Y[:2]], [X[2:4], Y[2:4]], [X[4:], Y[4:]]]),
}


@pytest.mark.parametrize("form", UNLABELLED | LABELLED)
def test_every_form_gives_the_same_calls_however_often_it_is_read(form):
    data = DataSet((UNLABELLED | LABELLED)[form]())
    next(data.samples(taking()))
    for _ in range(2):
        samples = list(data.samples(taking()))
        np.testing.assert_array_equal([sample.arrays[0] for sample in samples], X[:, None], strict=True)
        assert [sample.label for sample in samples] == (list(Y) if form in LABELLED else [None] * 5)


def test_items_are_gathered_into_the_models_batch():
    samples = read(saved(np.savez, "x.npz", x=X, y=Y), taking(("x", (2, 2, 3), "float32")))
    assert [sample.labels for sample in samples] == [(2, 0), (1, 1), (0,)]
    np.testing.assert_array_equal(samples[2].arrays[0], X[[4, 4]])


def test_a_generator_may_reuse_its_buffer():
    buffer = np.zeros((2, 3), np.float32)
    [sample] = read((np.add(x, 0, out=buffer) for x in X), taking(("x", X.shape, "float32")))
    np.testing.assert_array_equal(sample.arrays[0], X)


def test_one_hot_targets_are_not_taken_for_class_numbers():
    assert [sample.label for sample in read(saved(np.savez, "x.npz", x=X, y=np.eye(3)[Y]))] == [None] * 5


def test_each_item_picks_its_size():
    padding = (Padding("seq", ((0, 1),), ()),)
    sizes = [*taking(("ids", (1, 2), "int64"), padding=padding), *taking(("ids", (1, 4), "int64"), padding=padding)]
    assert [s.arrays[0].tolist() for s in read([[7], [7, 8, 9]], sizes)] == [[[7, 0]], [[7, 8, 9, 0]]]


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["ant", "bee", "cat"], None, [0, 1, 2]),
        (["ant", "cat"], None, [None, None]),
        (["0", "2"], None, [0, 2]),
        (["1", "2", "3"], None, [None] * 3),
        (["Big_cat", "n01"], ["n01 ant", "lion, big cat", "bee"], [1, 0]),
    ],
)
def test_subfolders_are_labels_and_litter_is_skipped(folders, labels, expected):
    for folder in [*folders, "__MACOSX", ".thumbnails"]:
        saved(Image.new("L", (9, 7), 255).save, f"d/{folder}/a.PNG")
        for litter in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
            Path("d", folder, litter).write_text("litter")
    samples = read("d", taking(("x", (1, 6, 6, 1), "float32")), labels=labels, normalize="unit")
    assert [(sample.label, sample.arrays[0].min()) for sample in samples] == [(label, 1) for label in expected]


def test_labels_with_a_class_too_many_would_shift_every_folder():
    saved(np.save, "d/bee/a.npy", X[0])
    Path("labels.txt").write_text("background\nant\nbee\ncat\n")
    with pytest.raises(tosakit.Error, match="4 labels, and no output has that many"):
        read("d", labels="labels.txt")


def test_python_chooses_how_images_are_scaled():
    saved(Image.new("L", (6, 6), 51).save, "d/a.png")
    module, seen = build(lambda x: x + x, np.zeros((1, 6, 6, 1), np.float32)), []

    def device(x):
        seen.append(x)
        return x + x

    device.inputs, device.outputs = module.signatures[0].inputs, module.signatures[0].outputs
    with pytest.warns(UserWarning, match="scaled to 0..1"):
        assert tosakit.verify(module, dataset=tosakit.DataSet("d", normalize="unit"), executable=device)
    np.testing.assert_allclose(seen, np.full((1, 1, 6, 6, 1), 0.2))
    with pytest.raises(tosakit.Error, match="normalize is one of"):
        tosakit.DataSet("d", normalize="0..1")


def test_stacked_pixels_are_scaled_only_on_request():
    name, pixels = saved(np.save, "x.npy", X.astype(np.uint8)), X[:, None] / 255
    np.testing.assert_allclose([sample.arrays[0] for sample in read(name, normalize="unit")], pixels, rtol=1e-6)
    with pytest.raises(tosakit.Error, match=r"x.npy\[0\].*--normalize"):
        read(name)


@pytest.mark.parametrize(
    ("width", "data"), [(1, [192, 0, 128, 160]), (2, [0, 64, 0, 128, 0, 0, 0, 32]), (3, b"\0\0@\0\0\x80\0\0\0\0\0 ")]
)
def test_a_recording_is_cut_into_frames(width, data):
    samples = read(wav("a.wav", data, width=width), taking(("x", (1, 3), "float32")))
    assert [sample.arrays[0].tolist() for sample in samples] == [[[0.5, -1, 0]], [[0.25, 0, 0]]]


@pytest.mark.parametrize(("name", "kind"), [("a.wav", "FLOAT"), ("a.flac", "PCM_24")])
def test_stereo_is_laid_out_for_the_input(name, kind):
    soundfile.write(name, [[0.5, -0.5], [0.25, -1], [0, 0]], 8000, kind)
    [sample] = read(name, taking(("x", (2, 3), "int16")), sample_rate=8000)
    assert sample.arrays[0].tolist() == [[16384, 8192, 0], [-16384, -32768, 0]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (list, "is empty"),
        (lambda: ".", "is empty: . holds no images"),
        (lambda: "absent", "no such file or folder"),
        (lambda: 3, "not int"),
        (lambda: [X[0, 0], X[0, 0] * np.nan], "item 1 of the data set holds NaN in 'x'"),
        (lambda: saved(np.save, "x.npy", X[..., :2]), r"x.npy\[0\] of the data set is float32\[2, 2\]"),
        (lambda: saved(np.savez, "x.npz", a=X, b=X), "name them after the inputs"),
        (lambda: saved(np.savez, "x.npz", x=X, labels=Y[:4]), "along the first axis"),
        (lambda: saved(np.save, "x.npy", np.array([None])), "never unpickles"),
        (lambda: io.BytesIO(bytes(30)), "ends 6 bytes into frame 2"),
        (lambda: Path(saved(lambda n: Path(n).write_text("<html>"), "d/bad.npy")).parent, "d/bad.npy is an HTML"),
        (lambda: wav("a.wav", bytes(8), rate=44100), "44100 Hz, not 16000"),
        (lambda: wav("a.wav", bytes(8), channels=2), "has 2 channel"),
        (lambda: wav("a.wav", b""), "holds no samples"),
        (lambda: saved(lambda name: Path(name).write_text("text"), "a.wav"), "cannot read the recording a.wav"),
    ],
)
def test_a_fault_is_named(data, message):
    with pytest.raises(tosakit.Error, match=message):
        read(data(), taking(("x", (1, 3), "float32")))


def test_a_stack_is_never_in_memory_at_once():
    name = saved(np.savez_compressed, "x.npz", x=np.zeros((200, 10_000), np.float32))
    tracemalloc.start()
    count = sum(1 for _ in DataSet(name).samples(taking(("x", (1, 10_000), "float32"))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < 1_000_000


@pytest.mark.parametrize("data", [np.float32(1), np.zeros(()), b"x", 5])
def test_a_single_value_is_no_data_set(data):
    with pytest.raises(tosakit.Error, match="a path or an iterable"):
        DataSet(data)
