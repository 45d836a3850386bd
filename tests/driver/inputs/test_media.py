"""Pictures, recordings and labels reach a model as it wants them, and what nothing says is asked for."""

import io
import struct
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import soundfile
from ai_edge_litert import schema_py_generated as schema
from PIL import Image, ImageOps

import tosakit
from tests.commands import as_json, refusal
from tests.compiler.frontends.tflite.flatbuffer import Graph, Input
from tosakit.inputs.data.array_files import InputReader
from tosakit.inputs.data.datasets import DataSet
from tosakit.inputs.data.detections import detections
from tosakit.inputs.data.labels import classes_of_folders, read_labels
from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.abi.signature import Length, Signature, TensorSpec
from tosakit.runtime.sizes import open_inputs

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
RAMP = np.linspace(0, 1, 48).reshape(6, 8)
TONE = 0.4 * np.sin(np.arange(8000) ** 1.3 / 50)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, shape, dtype="float32", *quantization, normalize=None, **said):
    spec = TensorSpec("x", shape, dtype, *quantization, metadata=Metadata(**said))
    return InputReader([spec], normalize, False, say=lambda _: None).read([name])[0]


def described(shape, *, mean=(), deviation=(), rate=0, labels=None):
    """A model that negates its input, with metadata as tflite-support writes it."""
    builder = flatbuffers.Builder()

    def table(offsets, **numbers):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for kind, (field, value) in numbers.items():
            getattr(builder, f"Prepend{kind}Slot")(field, value, 0)
        return builder.EndObject()

    def one(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    scaling = table({at: builder.CreateNumpyVector(np.float32(part)) for at, part in enumerate([mean, deviation])})
    content = table({1: table({}, Uint32=(0, rate))}, Uint8=(0, 4))
    given = table({3: content, 4: one(table({1: scaling}, Uint8=(0, 1)))})
    returned = table({6: one(table({0: builder.CreateString("names.txt")}, Int8=(2, 2)))})
    builder.Finish(table({3: one(table({2: one(given), 3: one(returned)}))}), b"M001")
    graph = Graph()
    graph.returns(graph.op("NEG", [Input(np.zeros(shape, np.float32))]))
    graph.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(graph.model.buffers))]
    graph.model.buffers.append(schema.BufferT(data=np.frombuffer(builder.Output(), np.uint8)))
    file = io.BytesIO(graph.to_bytes())
    if labels:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("names.txt", labels)
    return file.getvalue()


def test_metadata_travels_through_saved_tosa_into_a_module():
    Image.new("RGB", (2, 2), (30, 20, 10)).save("a.png")
    model = described((1, 1, 1, 3), mean=[10, 4, 1], deviation=[2], labels='r"ed\r\ngrün\r\nblue\r\n')
    tosakit.load(model).save("m.mlir")
    tosakit.compile("m.mlir").save("m.vmfb")
    result = as_json("run", "m.vmfb", "--input", "a.png")
    assert np.ravel(result["outputs"][0]["values"]).tolist() == [-10, -8, -4.5]
    assert [guess["label"] for guess in result["top"]] == ["blue", "grün", 'r"ed']
    overruled = as_json("run", "m.vmfb", "--input", "a.png", "--normalize", "none")
    assert np.ravel(overruled["outputs"][0]["values"]).tolist() == [-30, -20, -10]


def test_damaged_metadata_never_stops_an_import():
    model = described((1, 3), mean=[1], deviation=[2], rate=8000, labels="a\nb\nc")
    assert tosakit.load(model).signatures[0].inputs[0].metadata == Metadata((1,), (2,), 8000)
    start, end = model.index(b"M001") - 4, model.index(b"names.txt") + 80
    for position in [*range(start, end, 3), *range(model.index(b"PK\3\4"), len(model), 5)]:
        assert tosakit.load(model[:position] + b"\xf3" + model[position + 1 :]).signatures


@pytest.mark.parametrize("spec", [("float32",), ("int16", 2**-15), ("uint8", 0.0187, 114), ("int8", 1 / 127, 0)])
def test_a_scaling_that_nothing_states_is_asked_for(spec):
    Image.fromarray(PIXELS).save("a.png")
    with pytest.raises(tosakit.Error, match=r"does not say how pixels are scaled.*--normalize"):
        read("a.png", (1, 6, 5, 3), *spec)


def test_the_models_scaling_applies_to_quantized_inputs_and_to_arrays_of_bytes():
    Image.fromarray(PIXELS).save("a.png")
    np.save("a.npy", PIXELS.transpose(2, 0, 1))
    unit, signed = {"mean": (0,) * 3, "deviation": (255,)}, {"mean": (127.5,), "deviation": (127.5,)}
    np.testing.assert_array_equal(read("a.png", (6, 5, 3), "int8", 1 / 127, **unit), np.rint(PIXELS / 255 * 127))
    np.testing.assert_array_equal(read("a.png", (6, 5, 3), "uint8", 1 / 128, 128, **signed), PIXELS)
    np.testing.assert_allclose(read("a.npy", (3, 6, 5), **unit), PIXELS.transpose(2, 0, 1) / 255, rtol=1e-6)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PIXELS).save(name, exif=exif)
    with Image.open(name) as file:
        upright = np.asarray(ImageOps.exif_transpose(file))
    np.testing.assert_array_equal(read(name, upright.shape, "uint8"), upright)


def test_a_tag_of_an_odd_type_does_not_hide_the_orientation():
    tags = struct.pack("<IH" + "HHI4s" * 2, 8, 2, 274, 3, 1, b"\6", 282, 2, 3, b"72")
    Image.fromarray(PIXELS).save("a.png", exif=b"Exif\0\0II*\0" + tags + bytes(4))
    np.testing.assert_array_equal(read("a.png", (5, 6, 3), "uint8"), np.rot90(PIXELS, -1))


def tiff(bits, levels, black_is_zero=1):
    whole = np.rint(levels * (2**bits - 1)).astype("<u2")
    strip = (whole if bits == 16 else np.packbits((whole.reshape(-1, 1) >> np.arange(bits)[::-1]) & 1)).tobytes()
    tags = {256: 8, 257: 6, 258: bits, 259: 1, 262: black_is_zero, 273: 8, 277: 1, 278: 6, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("12.tif", tiff(12, RAMP)),
        ("16.tif", tiff(16, RAMP)),
        ("negative.tif", tiff(16, 1 - RAMP, black_is_zero=0)),
        ("16.pgm", b"P5 8 6 65535\n" + np.rint(RAMP * 65535).astype(">u2").tobytes()),
        ("12.pgm", b"P5 8 6 4095\n" + np.rint(RAMP * 4095).astype(">u2").tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_greys_keep_their_range_and_their_precision(name, contents):
    Path(name).write_bytes(contents)
    np.testing.assert_allclose(read(name, (6, 8, 3), normalize="unit"), np.dstack([RAMP] * 3), atol=2e-4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_ground_is_white_unless_the_model_takes_alpha(mode):
    ink = np.zeros((5, 5, 4), np.uint8)
    ink[..., 3] = 255 * np.eye(5)
    Image.fromarray(ink).convert(mode).save("a.png")
    np.testing.assert_array_equal(read("a.png", (5, 5), normalize="unit"), 1 - np.eye(5))
    np.testing.assert_array_equal(read("a.png", (5, 5, 4), "uint8"), ink)


@pytest.mark.parametrize(("name", "kind"), [("a.wav", "GSM610"), ("a.mp3", "MPEG_LAYER_III"), ("a.ogg", "VORBIS")])
def test_stretches_of_a_compressed_recording_are_those_of_one_read(name, kind):
    soundfile.write(name, TONE, 16000, kind)
    with soundfile.SoundFile(name) as recording:
        whole = recording.read(recording.frames)
    signature = Signature("main", "main", (TensorSpec("x", (1, 300), "float32"),), ())
    got = np.concatenate([sample.unpadded[0][0] for sample in DataSet(name).samples([signature])])
    np.testing.assert_allclose(got, np.pad(whole, (0, -whole.size % 300)), atol=1e-6)


def test_the_end_of_a_recording_is_never_dropped():
    soundfile.write("a.wav", TONE, 16000, "FLOAT")
    np.testing.assert_allclose(read("a.wav", (8001,)), [*TONE, 0], atol=1e-7)
    with pytest.raises(tosakit.Error, match="has 8000 samples, and a call takes 7999; give it as --dataset"):
        read("a.wav", (7999,))


def test_an_mp3_that_goes_on_past_its_stated_length_is_refused():
    loud_then_quiet = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 8000), (0, 40000))
    soundfile.write("a.mp3", loud_then_quiet, 16000, bitrate_mode="VARIABLE", compression_level=0.1)
    whole = Path("a.mp3").read_bytes()
    Path("tagged.mp3").write_bytes(whole + b"TAG" + bytes(125))
    assert read("tagged.mp3", (48000,))[:8000].std() > 0.2
    for contents in (whole * 2, whole[whole.index(whole[:2], 30) :]):  # joined, and without its first frame
        Path("b.mp3").write_bytes(contents)
        with pytest.raises(tosakit.Error, match="goes on past the length"):
            read("b.mp3", (100000,))


def test_a_recording_has_the_models_own_rate():
    Path("m.tflite").write_bytes(described((1, 8000), rate=8000))
    soundfile.write("right.wav", TONE, 8000, "FLOAT")
    soundfile.write("usual.wav", TONE, 16000)
    values = as_json("run", "m.tflite", "--input", "right.wav")["outputs"][0]["values"]
    np.testing.assert_allclose(values, [-TONE], atol=1e-7)
    assert "metadata asks for 8000" in refusal("run", "m.tflite", "--input", "usual.wav")


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("2 cat\n0 dog\n1 owl", ["dog", "owl", "cat"]),
        ("index;name\n\n3;cat\n\n0;dog", ["dog", "", "", "cat"]),
        ("1. owl\n0. dog", ["dog", "owl"]),
        ("2 cat\n1 dog\n3 owl", ["1 dog", "2 cat", "3 owl"]),
        ("20 euros\n5 euros", ["20 euros", "5 euros"]),
        ("cola\nwater\n0 sugar", ["cola", "water", "0 sugar"]),
    ],
)
def test_numbered_labels_mean_their_numbers(text, labels):
    Path("labels.txt").write_text(text)
    assert read_labels("labels.txt") == labels


def test_numbers_that_could_mean_either_class_are_refused():
    Path("labels.txt").write_text("0 dog\n1 owl\n1 cat")
    with pytest.raises(tosakit.Error, match="number 1 twice, the second time in '1 cat'"):
        read_labels("labels.txt")
    rows = np.array([[0, 0, 1, 1, 0.5, 1], [0, 0, 1, 1, 0.25, 0]])
    with pytest.raises(tosakit.Error, match="numbered from 1"):
        detections(["1 dog", "3 owl"], [TensorSpec("y", rows.shape, rows.dtype)], [rows])


def test_the_models_labels_name_the_folders_of_a_data_set():
    outputs = [TensorSpec("y", (1, 2), "float32", metadata=Metadata(labels=("owl", "cat")))]
    assert classes_of_folders(["cat", "owl"], None, outputs) == {"cat": 1, "owl": 0}
    assert classes_of_folders(["cat", "night"], None, outputs) == {}


def test_no_silence_is_added_where_a_call_may_be_shorter():
    soundfile.write("a.wav", TONE, 16000)
    time = Length("time", ((0, 1),), least=10, step=10)
    signature = Signature("main", "main", (TensorSpec("x", (1, 3990), "float32"),), (), lengths=(time,))
    assert [sample.unpadded[0].shape for sample in DataSet("a.wav").samples([signature])] == [(1, 3990)] * 2 + [(1, 20)]
    sizes = [Signature("main", "main", (TensorSpec("x", (n,), "float32"),), ()) for n in (4000, 16000, 9000)]
    assert InputReader(open_inputs(sizes), None, False, say=print).read(["a.wav"])[0].shape == (9000,)
