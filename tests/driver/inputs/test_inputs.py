"""Input files as people have them are read rightly or refused, and outputs are written as NumPy reads them."""

import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tosakit
from tests.commands import as_json, refusal
from tests.environment import DIGIT, DIGITS, SAMPLES
from tosakit.inputs.data.array_files import InputReader, write_outputs
from tosakit.inputs.data.labels import best_guesses, read_labels
from tosakit.runtime.abi.signature import TensorSpec

A, B = np.arange(6, dtype=np.float32).reshape(1, 2, 3), np.arange(4, dtype=np.int32)
SPECS = [TensorSpec("a", A.shape, A.dtype), TensorSpec("b=c", B.shape, B.dtype)]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


def read(*arguments, specs=SPECS[:1], normalize=None, quantize=False):
    return InputReader(specs, normalize, quantize, say=lambda _: None).read(arguments)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("fortran.npy", npy(np.asfortranarray(A))),
        ("big-endian.npy", npy(A.astype(">f4"))),
        ("double.npy", npy(A.astype(np.float64))),
        ("half.npy", npy(A.astype(np.float16))),
        ("no batch.npy", npy(A[0])),
        ("misnamed.bin", npy(A)),
        ("x=é.NPY", npy(A)),
        ("raw.bin", A.astype("<f4").tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_is_read_in_any_form(name, contents):
    Path(name).write_bytes(contents)
    np.testing.assert_array_equal(read(name)[0], A, strict=True)


@pytest.mark.parametrize(
    "arguments",
    [["a.npy", "b.npy"], ["b=c=b.npy", "a.npy"], ["named.npz"], ["ordered.npz"], ["b=c=named.npz", "a=one.npz"]],
)
def test_several_inputs_go_by_order_or_by_name(arguments):
    np.savez_compressed("named.npz", **{"b=c": B, "unused": B, "a": A})
    np.savez("ordered.npz", A, B)
    np.savez("one.npz", whatever=A)
    for got, expected in zip(read(*arguments, specs=SPECS), (A, B), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.npy"], "'b=c' is missing"),
        (["a.npy", "b.npy", "b.npy"], "too many inputs"),
        (["a=a.npy", "a=a.npy"], "given twice"),
        (["z=a.npy"], "'z' does not exist"),
        (["b.npy", "a.npy"], r"must be float32\[1, 2, 3\], and b.npy holds int32\[4\]"),
        (["other.npz"], r"holds the arrays \['p', 'q'\]"),
        (["."], "a folder"),
    ],
)
def test_inputs_that_do_not_pair_up_are_refused(arguments, message):
    np.savez("other.npz", p=A, q=B)
    with pytest.raises(tosakit.Error, match=message):
        read(*arguments, specs=SPECS)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("transposed.npy", npy(A.transpose(0, 2, 1)), r"holds float32\[1, 3, 2\]$"),
        ("flat.npy", npy(A.ravel()), r"holds float32\[6\]$"),
        ("pixels.npy", npy(A.astype(np.uint8)), "not uint8"),
        ("text.npy", npy(A.astype(str)), "save an array of numbers"),
        ("cut.npy", npy(A)[:-1], "cut short"),
        ("header.npy", npy(A)[:20], "cut short"),
        ("empty.npy", b"", "empty"),
        ("cut.npz", b"PK\x03\x04" + bytes(30), "cut short"),
        ("pickle.npy", pickle.dumps(A), "pickle"),
        ("short.bin", bytes(23), "takes 24 bytes, and short.bin has 23"),
        ("table.csv", b"0,1,2\n3,4,5\n", "plain text"),
        ("fake.png", b"<html>", "not shaped like one image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_could_be_misread_is_refused(name, contents, message):
    Path(name).write_bytes(contents)
    with pytest.raises(tosakit.Error, match=message):
        read(name)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(("save", "name"), [(np.save, "objects.npy"), (np.savez, "objects.npz")])
def test_nothing_is_unpickled(save, name):
    save(name, np.full(A.shape, MakesAFolder()))
    with pytest.raises(tosakit.Error, match="never unpickles"):
        read(name)
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_changed_byte_never_gives_another_kind_of_error(save):
    file, random, refused = io.BytesIO(), np.random.default_rng(0), 0
    save(file, A)
    for position in range(len(file.getvalue())):
        damaged = bytearray(file.getvalue())
        damaged[position] ^= random.integers(1, 256)
        Path("damaged").write_bytes(damaged)
        try:
            assert read("damaged")[0].shape == A.shape
        except tosakit.Error:
            refused += 1
    assert refused > 100


def test_floats_are_quantized_only_when_asked():
    specs = [TensorSpec("q", A.shape, np.uint8, 0.02, 10)]
    with pytest.raises(tosakit.Error, match="--quantize"):
        read("a.npy", specs=specs)
    assert read("a.npy", specs=specs, quantize=True)[0].ravel().tolist() == [10, 60, 110, 160, 210, 255]


@pytest.mark.parametrize(
    ("spec", "normalize", "expected"),
    [
        (((1, 6, 5, 3), "float32"), "signed", PIXELS / 127.5 - 1),
        (((1, 3, 6, 5), "float32"), "unit", PIXELS.transpose(2, 0, 1) / 255),
        (((6, 5, 3), "float32"), "imagenet", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (((1, 6, 5, 3), "uint8", 1 / 128, 128), None, PIXELS),
        (((1, 6, 5, 3), "int8", 1 / 128, 0), None, PIXELS - 128.0),
        (((1, 6, 5, 3), "int8", 1 / 255, -128), "unit", PIXELS - 128.0),
        (((1, 6, 5), "float32"), "none", np.rint(PIXELS @ [0.299, 0.587, 0.114])),
    ],
)
def test_an_image_is_scaled_and_laid_out_for_the_input(spec, normalize, expected):
    Image.fromarray(PIXELS).save("download", "PNG")
    [got] = read("download", specs=[TensorSpec("image", *spec)], normalize=normalize)
    assert (got.shape, got.dtype) == spec[:2]
    np.testing.assert_allclose(got.reshape(expected.shape), expected, atol=1e-5)


def test_an_image_is_turned_upright_and_resized():
    sideways, exif = Image.fromarray(np.uint8([[0, 255]]).repeat(40, 0).repeat(40, 1)), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    sideways.save("photo.jpg", exif=exif)
    [got] = read("photo.jpg", specs=[TensorSpec("image", (1, 8, 10, 3), "uint8")])
    assert got[0, :2].max() < 5 and got[0, -2:].min() > 250


def test_sixteen_bit_pixels_are_not_clipped():
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    [got] = read("deep.png", specs=[TensorSpec("image", (6, 5), "uint8")])
    np.testing.assert_array_equal(got, PIXELS[..., 0])


def test_a_damaged_image_is_refused():
    Path("cut.png").write_bytes((SAMPLES / "digit.png").read_bytes()[:60])
    assert "cannot read the image cut.png" in refusal("run", DIGITS, "--input", "cut.png")


@pytest.mark.parametrize(
    "contents",
    [
        "café\n7 up\nc".encode(),
        "café\r\n7 up\r\nc\r\n\r\n".encode("utf-8-sig"),
        "café\n7 up\nc\n".encode("utf-16"),
        "0 café\n1: 7 up\n2\tc\n".encode(),
    ],
)
def test_labels_are_read_as_editors_save_them(contents):
    Path("labels.txt").write_bytes(contents)
    assert read_labels("labels.txt") == ["café", "7 up", "c"]


@pytest.mark.parametrize(("contents", "message"), [(b"\n", "is empty"), (b"caf\xe9", "not UTF-8")])
def test_a_label_file_that_cannot_be_read_is_refused(contents, message):
    Path("labels.txt").write_bytes(contents)
    assert message in refusal("run", DIGITS, "--input", DIGIT, "--labels", "labels.txt")


def test_scores_are_dequantized_and_a_count_off_by_one_is_refused():
    spec, scores = TensorSpec("y", (1, 3), "uint8", 0.5, 10), np.uint8([[10, 200, 12]])
    assert [(g.label, g.score) for g in best_guesses("abc", [spec], [scores])] == [("b", 95), ("c", 1), ("a", 0)]
    with pytest.raises(tosakit.Error, match="background class"):
        best_guesses("ab", [spec], [scores])


def test_run_names_the_five_best_classes():
    inputs = ["--input", SAMPLES / "digit.png", "--normalize", "unit", "--labels", SAMPLES / "digits.txt"]
    top = as_json("run", DIGITS, *inputs)["top"]
    assert len(top) == 5 and (top[0]["index"], top[0]["label"]) == (6, "six")


@pytest.mark.parametrize(
    ("names", "keys"), [(["file", "a/b:0"], ["file", "a/b:0"]), (["y", "y"], ["arr_0", "arr_1"])], ids=["odd", "alike"]
)
def test_every_output_is_saved_whatever_its_name(names, keys):
    write_outputs("out.npz", [TensorSpec(name, (), "int8") for name in names], [A, B])
    with np.load("out.npz") as saved:
        assert list(saved) == keys
        np.testing.assert_array_equal(saved[keys[1]], B)


def test_an_output_never_replaces_an_input():
    Path("x.npy").write_bytes(DIGIT.read_bytes())
    assert "also an input" in refusal("run", DIGITS, "--input", "image=x.npy", "-o", "./x.npy")
