"""torch's symbolic numbers as the builder's sizes, and back."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.sizes import Size, Symbol, Term, VaryingSize
from tosakit.compiler.tosa.core.types import Shape
from tosakit.runtime.base.errors import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OTHER_SIZES = "the model decides something by its sizes, and was traced for the other outcome"
_FEWEST_TO_FIX = 5  # a condition that leaves one of fewer lengths may be a special case, not a fixed size


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


# By the name of sympy's class. A truth value is 1 or 0.
_ON_SIZES: dict[str, Callable[..., int]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(sizes.maximum),
    "Min": _folded(sizes.minimum),
    "And": _folded(sizes.minimum),
    "Or": _folded(sizes.maximum),
    **dict.fromkeys(["Pow", "PowByNatural"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    "Abs": abs,
    "Identity": lambda x: x,
    "Not": lambda x: 1 - x,
    "Equality": sizes.is_equal,
    "Unequality": lambda a, b: 1 - sizes.is_equal(a, b),
    "StrictGreaterThan": lambda a, b: 1 - sizes.is_at_most(a, b),
    "StrictLessThan": lambda a, b: 1 - sizes.is_at_most(b, a),
    "GreaterThan": lambda a, b: sizes.is_at_most(b, a),
    "LessThan": sizes.is_at_most,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **{name: _ON_SIZES[name] for name in ("Add", "Mul", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Abs", "Identity")},
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], np.float_power),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], np.true_divide),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], np.trunc),
    **dict.fromkeys(["FloorToInt", "floor"], np.floor),
    **dict.fromkeys(["CeilToInt", "ceiling"], np.ceil),
    "Max": _folded(np.maximum),
    "Min": _folded(np.minimum),
    "RoundToInt": np.rint,
    "ToFloat": np.float64,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "OpaqueUnaryFn_log2": np.log2,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictGreaterThan": np.greater,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "LessThan": np.less_equal,
}
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Add": _folded(tosa.add),
    "Mul": _folded(tosa.mul),
    "Max": _folded(tosa.maximum),
    "Min": _folded(tosa.minimum),
    "Pow": tosa.power,
    "FloatPow": tosa.power,
    "IntTrueDiv": tosa.divide,
    "FloatTrueDiv": tosa.divide,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": tosa.sqrt,
    "OpaqueUnaryFn_log2": lambda x: tosa.log(x) / math.log(2),
}


class Bindings:
    """What the symbols of one of torch's shape environments stand for."""

    def __init__(self) -> None:
        self.known: dict[sympy.Symbol, int] = {}

    def size(self, value: Any) -> int:
        """Of an integer, or of a truth value as 1 or 0."""
        expr = value.node.expr if isinstance(value, SYMBOLIC) else value
        if not isinstance(expr, sympy.Basic) or not expr.free_symbols:
            return int(bool(expr)) if isinstance(expr, sympy.logic.boolalg.BooleanAtom) else int(expr)
        if not expr.free_symbols <= self.known.keys():
            raise VaryingSize()
        if expr.is_Symbol:
            return self.known[expr]
        if (name := type(expr).__name__) in _ON_SIZES and all(map(_is_whole, expr.args)):
            return _ON_SIZES[name](*map(self.size, expr.args))
        size, *others = (self.known[symbol] for symbol in expr.free_symbols)
        if others:
            raise VaryingSize(size, *others)
        with np.errstate(all="ignore"):
            return sizes.mapped(lambda values: self._evaluated(expr, values), size)

    def shape(self, like: Any) -> Shape | None:
        """None for what is no tensor, and for one with a size that torch has only just named."""
        if not isinstance(like, torch.Tensor):
            return None
        if any(type(size) is not int and not size.node.expr.free_symbols <= self.known.keys() for size in like.shape):
            return None
        return tuple(size if type(size) is int else self.size(size) for size in like.shape)

    def tensor(self, value: Any) -> Tensor:
        """A number as a scalar of the type that torch would give it."""
        if isinstance(value, torch.SymFloat):
            return self._real(value.node.expr)
        return tosa.const(self.size(value), np.bool_ if isinstance(value, torch.SymBool) else np.int64)

    def assume(self, condition: Any, complaint: str) -> None:
        """Refuse the calls in which it does not hold."""
        expr = condition.node.expr if isinstance(condition, torch.SymBool) else condition
        if not isinstance(expr, sympy.Basic):
            expr = sympy.sympify(bool(expr))
        if not sizes.assume_at_most(1, self.size(expr), complaint):
            raise UnsupportedError(complaint)

    def assume_guards(self, guards: Iterable[Any]) -> None:
        """A trace is right only where each of its decisions on a size comes out as it did."""
        for guard in guards:
            if not guard.expr.free_symbols <= self.known.keys():
                continue  # one on the data is an op of the graph
            symbols = sizes.symbols_in(*(self.known[symbol] for symbol in guard.expr.free_symbols))
            counts = [len(symbol.values) for symbol in symbols]
            self.assume(guard.expr, _OTHER_SIZES)
            for symbol, count in zip(symbols, counts, strict=True):
                if len(symbol.values) == 1 and count >= _FEWEST_TO_FIX:
                    raise fixed_size(symbol.name, guard.sloc.maybe_user_loc or "")

    def _evaluated(self, expr: sympy.Basic, values: Any) -> Any:
        if expr.is_Symbol or not expr.free_symbols:
            return values if expr.is_Symbol else int(expr) if expr.is_integer else float(expr)
        if (name := type(expr).__name__) not in _ON_ARRAYS:
            raise VaryingSize(*(self.known[symbol] for symbol in expr.free_symbols))
        return _ON_ARRAYS[name](*(self._evaluated(operand, values) for operand in expr.args))

    def _real(self, expr: sympy.Basic) -> Tensor:
        if not expr.free_symbols or expr.is_integer:
            return tosa.const(self.size(expr) if expr.is_integer else float(expr), np.float32)
        if (name := type(expr).__name__) not in _ON_TENSORS:
            raise VaryingSize(*(self.known[symbol] for symbol in expr.free_symbols))
        return _ON_TENSORS[name](*map(self._real, expr.args))


class Symbols(Bindings):
    """An environment of our own, in which torch works out the shapes of the ops as they are lowered."""

    def __init__(self) -> None:
        super().__init__()
        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._numbers: dict[Term, torch.SymInt] = {}
        self._guards_seen = 0

    def number(self, size: int) -> Any:
        if not isinstance(size, Size):
            return size
        return math.prod(map(self._number_of, size.terms), start=size.factor)

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """For torch's own code, whose decisions on sizes then limit the calls that the function takes."""
        with (
            self.environment.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher() if self.known else nullcontext(),
        ):
            yield
        guards = self.environment.guards
        new, self._guards_seen = guards[self._guards_seen :], len(guards)
        self.assume_guards(new)

    def _number_of(self, term: Term) -> torch.SymInt:
        """torch may not guess at a size that depends on the data, so that one has no example value."""
        if term not in self._numbers:
            environment, (least, most) = self.environment, term.range
            if isinstance(term, Symbol) and term.is_named:
                source = ConstantSource(f"length{len(self._numbers)}")
                symbol = environment.create_symbol(most, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
                number = environment.create_symintnode(symbol, hint=most)
            else:
                with environment.ignore_fresh_unbacked_symbols():
                    number = environment.create_unbacked_symint()
            # With no upper end, whatever torch decides by that shows as a guard.
            environment.var_to_range[number.node.expr] = ValueRanges(min(least, 1), int_oo)
            self.known[number.node.expr], self._numbers[term] = Size.of(1, [term]), number
        return self._numbers[term]


def stated_bound(value: Any) -> int | None:
    """The most that an exported op's result, or the size of its first axis, can be."""
    size = value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else value
    if not isinstance(size, torch.SymInt) or size.node.shape_env is None:
        return None
    most = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(most) if most < np.iinfo(np.int32).max else None


def assume_as_traced(examples: Sequence[torch.Tensor], shapes: Sequence[Shape], conditions: Sequence[int]) -> None:
    """Limit the lengths in `shapes` to those at which a trace on the fake `examples` holds, and `conditions` are 1."""
    for condition in conditions:
        sizes.assume_at_most(1, condition, _OTHER_SIZES)
    traced = Bindings()
    pairs = [pair for x, shape in zip(examples, shapes, strict=True) for pair in zip(x.shape, shape, strict=True)]
    symbolic = [(number.node, size) for number, size in pairs if isinstance(number, torch.SymInt)]
    for node, size in symbolic:
        if node._expr.is_Symbol:
            traced.known.setdefault(node._expr, size)
        elif len(node._expr.free_symbols) == 1 and not sizes.varies(size):  # as in 2 * n + 1
            [symbol] = node._expr.free_symbols
            traced.known.setdefault(symbol, int(sympy.solve(node._expr - size, symbol)[0]))
    for environment in {node.shape_env for node, _ in symbolic}:
        traced.assume_guards(environment.guards)
        for symbol, size in traced.known.items():
            least = environment.var_to_range[symbol].lower
            if least > 2:  # torch.export starts every range at 2, and runs a program on 1 all the same
                sizes.assume_at_most(int(least), size)
    for number, size in pairs:
        if sizes.varies(size) and (not sizes.varies(found := traced.size(number)) and found != size):
            raise fixed_size(str(size))
        if sizes.varies(size):
            sizes.assume_equal(found, size)


def fixed_size(name: str, place: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"the model fixes the size of {name!r}{f' at {place}' if place else ''}, as a Python loop over it, int() or "
        "an export without dynamic_shapes= does; change that, or leave it out of pad and list every size"
    )


def _is_whole(expr: sympy.Basic) -> bool:
    return bool(expr.is_integer) or (isinstance(expr, sympy.logic.boolalg.Boolean) and not expr.is_Symbol)
