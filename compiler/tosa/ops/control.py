"""Loops, conditionals, state, and ops outside TOSA."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir
from numpy.typing import DTypeLike

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.bounded import follows_lengths, has_lengths, scope_with
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.graph import Op, Tensor, ops_within
from tosakit.compiler.tosa.core.length_rules import RULES
from tosakit.compiler.tosa.core.sizes import varies
from tosakit.compiler.tosa.core.types import DType, Shape
from tosakit.runtime.base.errors import BuildError, UnsupportedError

Body = Callable[..., Sequence[Tensor]]
CUSTOM_DOMAIN = "tosakit"


def _kinds(tensors: Sequence[Tensor]) -> list[tuple[Shape, DType]]:
    return [(x.shape, x.dtype) for x in tensors]


def _fill(region: ir.Region, inputs: Sequence[Tensor], body: Body) -> list[tuple[Shape, DType]]:
    argument_types = [types.tensor_type(*kind) for kind in _kinds(inputs)]
    block = ir.Block.create_at_start(region, argument_types, [ir.Location.current] * len(inputs))
    with ir.InsertionPoint(block), scope_with({}):
        results = body(*map(Tensor, block.arguments))
        create("yield", results, [])
    return _kinds(results)


def while_loop(condition: Callable[..., Tensor], body: Body, carried: Sequence[Tensor]) -> list[Tensor]:
    """Both functions take the carried tensors. TOSA lets them use constants, but no other outer tensor."""
    if has_lengths():
        return list(RULES["while_loop"](condition, body, carried))
    op = create("while_loop", carried, _kinds(carried), regions=2)
    _fill(op.mlir.regions[0], carried, lambda *values: [condition(*values).reshape(())])
    if (kinds := _fill(op.mlir.regions[1], carried, body)) != _kinds(carried):
        raise BuildError(f"a loop must keep its shapes and types, but {_kinds(carried)} become {kinds}")
    return op.results


def cond_if(condition: Tensor, then: Body, otherwise: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Both branches take `inputs`, and return tensors of the same shapes and types."""
    if condition.constant is not None:
        return list((then if condition.constant.item() else otherwise)(*inputs))
    if has_lengths():
        return list(RULES["cond_if"](condition, then, otherwise, inputs))
    # The result types are known only once the branches exist, so they are built in a draft and moved.
    operands = [condition.reshape(()), *inputs]
    draft = create("cond_if", [], [], regions=2).mlir
    kinds, other = (_fill(draft.regions[i], inputs, branch) for i, branch in enumerate((then, otherwise)))
    if kinds != other:
        raise BuildError(f"the branches of a conditional must agree, but they return {kinds} and {other}")
    op = create("cond_if", operands, kinds, regions=2)
    for source, target in zip(draft.regions, op.mlir.regions, strict=True):
        source.blocks[0].append_to(target)
    draft.erase()
    return op.results


def captured_by(op: Op) -> list[ir.Value]:
    """The values from outside that the op's regions use, which TOSA forbids."""
    _, *inner = ops_within(op)
    defined = {value for item in inner for value in item.mlir.results}
    defined |= {value for item in (op, *inner) for block in item.regions for value in block.mlir.arguments}
    return list(dict.fromkeys(value for item in inner for value in item.mlir.operands if value not in defined))


@dataclass(frozen=True)
class Variable:
    """State that persists between calls. `Module.variable` declares one."""

    name: str
    shape: Shape
    dtype: DType

    def read(self) -> Tensor:
        return create("variable_read", [], [(self.shape, self.dtype)], name=self.name).result

    def write(self, value: Tensor) -> None:
        if varies(*value.shape):
            raise UnsupportedError(f"the state {self.name!r} would become {value}, and state keeps one shape")
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise BuildError(f"cannot store {value} in a variable of {self.dtype.name}{list(self.shape)}")
        create("variable_write", [value], [], name=self.name)


@follows_lengths
def custom(
    name: str, inputs: Sequence[Tensor], results: Sequence[tuple[Sequence[int], DTypeLike]], **options: Any
) -> list[Tensor]:
    """A `tosa.custom` in tosakit's domain, with a (shape, dtype) for each result and `options` as JSON."""
    kinds = [(shape, np.dtype(dtype)) for shape, dtype in results]
    attrs = {"operator_name": name, "domain_name": CUSTOM_DOMAIN, "implementation_attrs": json.dumps(options)}
    return create("custom", inputs, kinds, 0, **attrs).results


def custom_options(op: Op) -> dict[str, Any]:
    """Those that `custom` was given."""
    try:
        return dict(json.loads(op.attrs["implementation_attrs"] or "{}"))
    except (ValueError, TypeError):
        raise BuildError(f"{op.origin}: the options of a custom op must be a JSON object") from None
