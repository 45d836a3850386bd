"""The conditions on sizes under which a program was exported. torch keeps them as Python, which is read, not run."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tosakit.compiler.tosa.core import sizes

_OPERATORS: dict[type, Callable[..., Any]] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow}
_OPERATORS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le}
_OPERATORS |= {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg}
_OPERATORS |= {ast.Not: operator.not_, ast.And: min, ast.Or: max}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs, "round": round, "int": int}
_FUNCTIONS |= {"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc, "math.sqrt": math.sqrt}
_FUNCTIONS |= {"torch.sym_min": min, "torch.sym_max": max, "torch.sym_float": float, "float": float}
# Where a size varies, a truth value is 1 or 0 at each length.
_VARYING: dict[Any, Callable[..., Any]] = {
    operator.eq: sizes.is_equal,
    operator.ne: lambda a, b: 1 - sizes.is_equal(a, b),
    operator.le: sizes.is_at_most,
    operator.lt: lambda a, b: 1 - sizes.is_at_most(b, a),
    operator.ge: lambda a, b: sizes.is_at_most(b, a),
    operator.gt: lambda a, b: 1 - sizes.is_at_most(a, b),
    operator.not_: lambda x: sizes.is_equal(x, 0),
    min: sizes.minimum,
    max: sizes.maximum,
}


@dataclass(frozen=True)
class Dense:
    """What a guard reads of a tensor."""

    shape: Sequence[int]

    def size(self) -> Sequence[int]:
        return self.shape

    def stride(self) -> Sequence[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    return (_VARYING.get(function, function) if sizes.varies(*operands) else function)(*operands)


def holds(guard: str, inputs: Mapping[tuple[Any, ...], Any]) -> int:
    """1 or 0. `L['x']['k']` is `inputs['x', 'k']`. A guard that is anything but arithmetic on sizes does not hold."""

    def path(node: ast.expr) -> tuple[Any, ...]:
        match node:
            case ast.Name("L"):
                return ()
            case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
                return (*path(owner), key)
        raise ValueError(node)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _applied(_OPERATORS[type(op)], value(left), value(right))
            case ast.UnaryOp(unary, operand):
                return _applied(_OPERATORS[type(unary)], value(operand))
            case ast.BoolOp(logical, operands):
                return reduce(partial(_applied, _OPERATORS[type(logical)]), map(truth, operands))
            case ast.IfExp(condition, then, otherwise):
                return value(then if int(truth(condition)) else otherwise)
            case ast.Subscript(ast.Call(ast.Attribute(owner, "size" | "stride" as method), []), ast.Constant(axis)):
                return getattr(inputs[path(owner)], method)()[axis]
            case ast.Call(ast.Attribute(_, "storage_offset"), []):
                return 0
            case ast.Call(function, operands):
                return _applied(_FUNCTIONS[ast.unparse(function)], *map(value, operands))
        return operator.index(inputs[path(node)])

    def truth(node: ast.expr) -> int:
        return sizes.integer(_applied(operator.ne, value(node), 0))

    try:
        return truth(ast.parse(guard, mode="eval").body)
    except (SyntaxError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return 0
