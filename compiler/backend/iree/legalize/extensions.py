"""The `tosa.custom` ops that IREE has a counterpart for."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.iree.legalize.inline import inline_elementwise, inline_text, type_of
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.ops.control import custom_options

_ARITHMETIC = {  # for floats, and for integers
    "add": ("addf", "addi"),
    "mul": ("mulf", "muli"),
    "max": ("maximumf", "maxsi"),
    "min": ("minimumf", "minsi"),
}


@legalizes("tosakit.top_k")
def top_k(op: Op) -> list[Tensor]:
    (x,), (values, positions) = op.operands, op.results
    element = types.element_name(x.dtype)
    if x.dtype.kind == "f":
        lowest = -np.inf
        compare = f"""%above = arith.cmpf ugt, %a, %b : {element}
                      %number = arith.cmpf ord, %b, %b : {element}
                      %first = arith.andi %above, %number : i1"""
    else:
        lowest = np.iinfo(x.dtype).min
        compare = f"%first = arith.cmpi sgt, %a, %b : {element}"
    kinds = f"{type_of(values)}, {type_of(positions)}"
    return inline_text(
        f"""%top:2 = iree_linalg_ext.topk dimension(1) ins(%x : {type_of(x)}) outs(%values, %positions : {kinds}) {{
            ^bb0(%a: {element}, %b: {element}):
              {compare}
              iree_linalg_ext.yield %first : i1
            }} -> {kinds}""",
        [f"%top#0 : {type_of(values)}", f"%top#1 : {type_of(positions)}"],
        x=x,
        values=tosa.full(values.shape, lowest, x.dtype),
        # A tie goes to the lower position, so even the lowest value displaces these.
        positions=tosa.full(positions.shape, np.iinfo(np.int32).max, np.int32),
    )


@legalizes("tosakit.scatter_reduce")
def scatter_reduce(op: Op) -> Tensor:
    values, rows, updates = op.operands
    count, element = values.shape[0], types.element_name(values.dtype)
    padded = tosa.pad(values, [(0, 1), (0, 0)])  # the extra row takes what is out of range
    rows = tosa.select((rows < 0) | (rows > count), count, rows)
    combiner = custom_options(op)["combiner"]
    if combiner == "replace":
        body = f"iree_linalg_ext.yield %update : {element}"
    else:
        body = f"""%both = arith.{_ARITHMETIC[combiner][values.dtype.kind == "i"]} %old, %update : {element}
                   iree_linalg_ext.yield %both : {element}"""
    (result,) = inline_text(
        f"""%result = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)
                ins(%updates, %rows : {type_of(updates)}, {type_of(rows)}) outs(%values : {type_of(padded)}) {{
            ^bb0(%update: {element}, %old: {element}):
              {body}
            }} -> {type_of(padded)}""",
        [f"%result : {type_of(padded)}"],
        values=padded,
        rows=rows,
        updates=updates,
    )
    return result[:count]


@legalizes("tosakit.bitcast")
def bitcast(op: Op) -> Tensor:
    source, target = (types.element_name(x.dtype) for x in (op.operands[0], op.result))
    return inline_elementwise(f"arith.bitcast %x0 : {source} to {target}", op.operands, op.result)
