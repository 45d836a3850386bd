"""`tosakit.export` writes what the command does."""

import numpy as np
import pytest

import tosakit
from tests.commands import tosakit as command
from tests.environment import DIGIT, DIGITS


def test_a_vmfb_goes_into_the_folder_and_runs(tmp_path):
    (file,) = tosakit.export(DIGITS, tmp_path / "new/folder", name="digits").files
    assert file == tmp_path / "new/folder/digits.vmfb"
    assert tosakit.load_executable(file)(np.load(DIGIT)).argmax() == 6


def test_a_small_library_is_the_commands_own(tmp_path):
    files = tosakit.export(DIGITS, tmp_path / "ours", emit="c", name="net", small=True, self_test=False).files
    command("compile", DIGITS, "--emit", "c", "--name", "net", "--small", "--no-self-test", "-o", tmp_path / "theirs")
    assert {x.name: x.read_bytes() for x in files} == {x.name: x.read_bytes() for x in (tmp_path / "theirs").iterdir()}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"emit": "rust"}, "cannot emit 'rust'"), ({"emit": "c", "name": "a b"}, "a b")],
)
def test_a_mistake_is_named_and_nothing_is_written(options, complaint, tmp_path):
    with pytest.raises(tosakit.Error, match=complaint):
        tosakit.export(DIGITS, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
