"""A file that cannot be read gets an error that says why, and never a traceback, a signal or a hang."""

import gzip
import random
import re

import pytest

import tosakit
from tests.compiler.formats.examples import OLD_DENSE_LAYER, varied_module
from tests.environment import DIGITS, require_tool
from tosakit.compiler.formats import bytecode

MUTATIONS = 60


def edited(old, new):
    assert old in OLD_DENSE_LAYER
    return OLD_DENSE_LAYER.replace(old, new)


def calling(depth, callee):
    body = """(%x: tensor<f32>) -> tensor<f32> {{
        %y = call @f{}(%x) : (tensor<f32>) -> tensor<f32>
        return %y : tensor<f32>
    }}"""
    return "\n".join(f"func.func @f{i}{body.format(i + 1 if i < depth else callee)}" for i in range(depth + 1))


CAUSES = {
    "it is empty": b"",
    "compressed with gzip": gzip.compress(OLD_DENSE_LAYER.encode()),
    "a Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "an HTML page": "<!DOCTYPE html><html></html>",
    r"a TFLite model; name it \.tflite": DIGITS.read_bytes(),
    "no public function": "// nothing\nmodule {}",
    "line 7: ": OLD_DENSE_LAYER[: OLD_DENSE_LAYER.index("1, 1, 1, 4")],
    "line 8: use of undeclared SSA value": edited("%0, %w", "%9, %w"),
    r"not TOSA 1\.0:\n  tosa\.remould × 2, first on line 7": edited("tosa.reshape", "tosa.remould"),
    r"tosa\.reshape on line 7: cannot reshape f32\[1, 4\] to \[1, 1, 1, 5\]": edited("1, 1, 1, 4>", "1, 1, 1, 5>"),
    r"tosa\.conv2d on line 8: .*cannot slide": edited("stride = array<i64: 1, 1>", "stride = array<i64: 0, 1>"),
    r"declared as f32\[1, 1, 1, 2\], but its operands give f32\[1, 2, 1, 2\]": edited("0, 0, 0, 0>", "1, 0, 0, 0>"),
    "no version of TOSA has this op with .*groups": edited("{dilation", "{groups = 2, dilation"),
    "left out when the file was printed": edited("dense<[0.5, -0.5]>", "dense_resource<__elided__>"),
    "not UTF-8": edited("-> tensor<1x2xf32>\n", '-> tensor<1x2xf32> loc("caf\\E9")\n'),
    "is not UTF-8": edited('%b = "tosa.const"', '%b = "other.caf\\E9"'),
    "bf16 are not supported": edited("f32", "bf16"),
    "over the limit": "func.func @main(%x: tensor<99999x99999xf32>) { return }",
    "calls itself": calling(1, 1),
    "nested deeper": calling(40, 40),
    "MLIR cannot make sense of it": "module {" * 100_000,
    "no arithmetic on unsigned": """func.func @main(%x: tensor<2xui8>) {
        %0 = tosa.maximum %x, %x : (tensor<2xui8>, tensor<2xui8>) -> tensor<2xui8>
        return
    }""",
    "invalid TOSA from tosa.add at model.mlir:2": """func.func @main(%x: tensor<2xf32>, %y: tensor<2xi8>) {
        %0 = tosa.add %x, %y : (tensor<2xf32>, tensor<2xi8>) -> tensor<2xf32>
        return
    }""",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_error_names_the_cause(load_text, cause):
    with pytest.raises(tosakit.Error, match=f"(?s)cannot read .*model.mlir: .*{cause}"):
        load_text(CAUSES[cause])


def test_unreadable_bytecode_names_its_producer_and_the_remedy(load_text):
    data = varied_module().bytecode()
    other = data.replace(bytecode.Header.of(data).producer.encode(), b"MLIR19.1.7").replace(b"\0clamp\0", b"\0reluN\0")
    with pytest.raises(tosakit.Error, match=r"bytecode from 'MLIR19\.1\.7'.*write text instead"):
        load_text(other)


def mutate_bytes(data, rng):
    position, kind = rng.randrange(len(data)), rng.randrange(4)
    if kind == 0:
        return data[:position]
    if kind == 1:
        return data[:position] + data[position + rng.randrange(1, 9) :]
    return (
        data[:position]
        + bytes([rng.choice([0, 1, 255, data[position] ^ 1 << rng.randrange(8)])])
        + data[position + 1 :]
    )


def mutate_words(data, rng):
    """Mostly still MLIR, so that the damage gets past the parser."""
    numbers = [b"0", b"1", b"-1", b"7", b"65536", b"9223372036854775807"]
    pattern = rng.choice([rb"(?<=[ (\[<])-?\d+(?=[,\])>])", rb"(?<= )tosa\.\w+", rb"%\w+(?=,| :)", rb"[if]\d+(?=>)"])
    words = list(re.finditer(pattern, data))
    word, other = rng.choice(words), rng.choice(words)[0]
    return data[: word.start()] + (rng.choice(numbers) if other.lstrip(b"-").isdigit() else other) + data[word.end() :]


@pytest.mark.parametrize(
    ("suffix", "mutate", "count"),
    [
        (".mlir", mutate_words, 2 * MUTATIONS),
        (".mlir", mutate_bytes, MUTATIONS),
        (".mlirbc", mutate_bytes, MUTATIONS),
        (".tosa", mutate_bytes, MUTATIONS // 3),
    ],
)
@pytest.mark.slow
def test_mutated_files_load_or_are_refused(tmp_path, suffix, mutate, count):
    if suffix == ".tosa":
        require_tool("tosa-translate")
    path, refused = tmp_path / f"m{suffix}", 0
    varied_module().save(path)
    original = path.read_bytes()
    for seed in range(count):
        path.write_bytes(mutate(original, random.Random(seed)))
        try:
            module = tosakit.load(path)
        except tosakit.Error:
            refused += 1
        else:
            module.verify()
            assert module.signatures
    assert refused > count // 4
