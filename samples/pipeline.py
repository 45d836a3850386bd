"""Mix built-in passes, a rule, a whole-module pass and one of MLIR's, and check the numbers after each."""

from pathlib import Path

import numpy as np
from my_rule import pool_first

import tosakit
from tosakit.passes import module_pass, rewrite, tosa

SAMPLES = Path(__file__).parent


@module_pass
def prune_largest_layer(module, *, below=1e-3):
    """Zero the small weights of the convolution that has the most."""

    def prune(conv):
        x, weight, *rest = conv.operands
        kept = np.where(abs(weight.numpy()) < below, 0, weight.numpy())
        return tosa.rebuild(conv, [x, tosa.const(kept), *rest])

    convolutions = [op for op in module.walk() if op.name == "tosa.conv2d"]
    rewrite(max(convolutions, key=lambda op: op.operands[1].size), prune)


def show(report, module):
    if report.hits or report.op_changes:
        print(f"  {report.name}: hits {report.hits}, {report.op_changes}")


model = tosakit.load(SAMPLES / "digits.tflite")
print("Exact passes:")
model = tosakit.optimize(model, ["default", pool_first, "cse"], verify_each=True, on_pass=show)
print("The digit is a", tosakit.compile(model, passes="none")(np.load(SAMPLES / "digit.npy")).argmax())

print("Pruning:")
try:
    tosakit.optimize(model, [prune_largest_layer.with_options(below=0.05)], verify_each=True, on_pass=show)
except tosakit.Error as error:
    print(" ", error)
