"""TOSA as other producers and people write it."""

import codecs

import numpy as np
import pytest

import tosakit
from tests.building import run
from tests.compiler.formats.examples import OLD_DENSE_LAYER, varied_module
from tosakit.runtime.abi.signature import TensorSpec


def test_the_old_listing(load_text):
    executable = tosakit.compile(load_text(OLD_DENSE_LAYER))
    assert executable(x=np.float32([[1, 2, 3, 4]])).tolist() == [[3.0, -1.5]]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),  # as PowerShell redirects
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: text.replace("\n", ' // tosa.add "{ caf\xe9\n').encode("latin-1"),
        lambda text: text.rstrip().encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "trailing-spaces", "comments", "no-final-newline"],
)
def test_how_the_text_is_stored_changes_nothing(load_text, respell):
    text = str(varied_module())
    assert str(load_text(respell(text))) == text


def test_binary_metadata_is_passed_over(load_text):
    text = OLD_DENSE_LAYER.replace("module {", r'module attributes {tfl.metadata = {M = "\1C\00\FF"}} {')
    assert str(load_text(text)) == str(load_text(OLD_DENSE_LAYER))


def test_generic_form(load_text):
    module = varied_module()
    assert str(load_text(module.mlir.operation.get_asm(print_generic_op_form=True))) == str(module)


def test_ops_are_kept_as_written_and_know_their_lines(load_text):
    module = load_text("""func.func @forward(%x: tensor<2xf32>) -> tensor<2xf32> {
      %shape = tosa.const_shape {values = dense<2> : tensor<1xindex>} : () -> !tosa.shape<1>
      %same = tosa.reshape %x, %shape : (tensor<2xf32>, !tosa.shape<1>) -> tensor<2xf32>
      %y = tosa.identity %same : (tensor<2xf32>) -> tensor<2xf32> loc("head")
      return %y : tensor<2xf32>
    }""")
    assert (module.signatures[0].function, module.signatures[0].name) == ("main", "forward")
    assert [str(op.origin) for op in module.walk() if op.operands and op.results] == [
        "tosa.reshape at model.mlir:3",
        "tosa.identity in layer 'head'",
    ]


DYNAMIC = """func.func @main(%x: tensor<?x2x3xf32> {tf_saved_model.index_path = ["x"]}) -> tensor<*xf32> {
  %0 = tosa.reshape %x {new_shape = array<i64: -1, 6>} : (tensor<?x2x3xf32>) -> tensor<?x6xf32>
  %1 = tosa.slice %0 {start = array<i64: 0, 1>, size = array<i64: -1, 4>} : (tensor<?x6xf32>) -> tensor<?x?xf32>
  %batch = tosa.dim %1 {axis = 0 : i32} : (tensor<?x?xf32>) -> !tosa.shape<1>
  %rest = tosa.const_shape {values = dense<2> : tensor<2xindex>} : () -> !tosa.shape<2>
  %shape = tosa.concat_shape %batch, %rest : (!tosa.shape<1>, !tosa.shape<2>) -> !tosa.shape<3>
  %2 = tosa.reshape %1, %shape : (tensor<?x?xf32>, !tosa.shape<3>) -> tensor<?x2x2xf32>
  %3 = tensor.cast %2 : tensor<?x2x2xf32> to tensor<*xf32>
  return %3 : tensor<*xf32>
}"""


def test_dynamic_shapes(load_text):
    assert load_text(DYNAMIC).signatures[0].outputs[0].shape == (1, 2, 2)
    assert load_text(DYNAMIC, input_shapes={"x": (5, 2, 3)}).signatures[0].outputs[0].shape == (5, 2, 2)
    with pytest.raises(tosakit.Error, match="only a dynamic size can be set"):
        load_text(DYNAMIC, input_shapes={"x": (5, 3, 2)})
    with pytest.raises(tosakit.Error, match="no input 'y'; its inputs are 'x'"):
        load_text(DYNAMIC, input_shapes={"y": (5, 2, 3)})
    with pytest.raises(tosakit.Error, match="--input-shape x="):
        load_text(DYNAMIC.replace("?x2x3", "?x?x3"))


def test_quantized_types_become_the_signature_s(load_text):
    module = load_text("""!u = tensor<3x!quant.uniform<u8:f32, 0.0078125:200>>
    !s = tensor<3x!quant.uniform<i8<-127:127>:f32, 1.5e-2:-3>>
    func.func @main(%x: !u) -> !s attributes {tf.entry_function = {inputs = "in:0", outputs = "out:0"}} {
      %0 = tosa.rescale %x {input_zp = 200 : i32, output_zp = -3 : i32, multiplier = array<i32: 1073741824>,
        shift = array<i8: 31>, scale32 = true, double_round = false, per_channel = false} : (!u) -> !s
      return %0 : !s
    }""")
    assert module.signatures[0].inputs == (TensorSpec("in:0", (3,), np.uint8, 0.0078125, 200),)
    assert module.signatures[0].outputs == (TensorSpec("out:0", (3,), np.int8, 0.015, -3),)
    assert run(module, np.uint8([0, 200, 254]))[0].tolist() == [-103, -3, 24]


@pytest.mark.parametrize(
    ("elements", "kind", "expected"),
    [
        ("dense_resource<weights>", "2xf32", [1.0, -2.0]),
        ('dense_resource<"a.b c">', "2xi4", [7, -2]),
        ("dense<[-8, 7]>", "2xi4", [-8, 7]),
        ("dense<-1>", "2xi4", [-1, -1]),
        ('dense<"0x0501">', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ("dense<[1, 200]>", "2xui8", [1, -56]),
        ("dense<[1, -2]>", "2xsi64", [1, -2]),
    ],
)
def test_constants_become_dense_and_signless(load_text, elements, kind, expected):
    module = load_text(f"""func.func @main() -> tensor<{kind}> {{
      %0 = "tosa.const"() <{{values = {elements} : tensor<{kind}>}}> : () -> tensor<{kind}>
      return %0 : tensor<{kind}>
    }}
    {{-# dialect_resources: {{ builtin: {{ weights: "0x040000000000803F000000C0", "a.b c": "0x01000000070E" }} }} #-}}
    """)
    assert module.functions[0].results[0].numpy().tolist() == expected


def test_calls_old_state_and_regions_that_use_outer_values(load_text):
    module = load_text("""!t = tensor<f32>
    ml_program.global private mutable @calls(dense<0.0> : !t) : !t
    tosa.variable @last : !t
    func.func @twice(%x: !t) -> !t {
      %0 = tosa.add %x, %x : (!t, !t) -> !t
      return %0 : !t
    }
    func.func @main(%x: !t, %limit: !t) -> (!t, !t) {
      %one = arith.constant dense<1.0> : !t
      %calls = ml_program.global_load @calls : !t
      %more = tosa.add %calls, %one : (!t, !t) -> !t
      ml_program.global_store @calls = %more : !t
      %grown = tosa.while_loop (%y = %x) : (!t) -> !t {
        %go = tosa.greater %limit, %y : (!t, !t) -> tensor<i1>
        tosa.yield %go : tensor<i1>
      } do {
      ^bb0(%y: !t):
        %next = func.call @twice(%y) : (!t) -> !t
        tosa.yield %next : !t
      }
      %last = tosa.variable.read @last : !t
      %again = tosa.greater %more, %one : (!t, !t) -> tensor<i1>
      %chosen = tosa.cond_if %again -> (!t) {
        tosa.yield %last : !t
      } else {
        tosa.yield %one : !t
      }
      tosa.variable.write @last, %grown : !t
      return %grown, %chosen : !t, !t
    }""")
    assert [signature.name for signature in module.signatures] == ["main"]
    executable = tosakit.compile(module)
    assert [list(executable(np.float32(3), np.float32(limit))) for limit in (20, 5)] == [[24, 1], [6, 24]]


def test_a_foreign_gather_fails_outside_its_buffer(load_text):
    module = load_text("""func.func @main(%x: tensor<1x3x1xf32>, %i: tensor<1x2xi32>) -> tensor<1x2x1xf32> {
      %0 = tosa.gather %x, %i : (tensor<1x3x1xf32>, tensor<1x2xi32>) -> tensor<1x2x1xf32>
      return %0 : tensor<1x2x1xf32>
    }""")
    with pytest.raises(tosakit.Error, match="an index is outside 0 to 2"):
        run(module, np.float32([[[5], [6], [7]]]), np.int32([[-(10**9), 10**9]]))
