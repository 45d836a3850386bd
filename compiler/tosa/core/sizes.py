"""Sizes that are known only at run time, as arithmetic on a few lengths.

A length has few enough values to try them all, so a question about sizes is answered exactly, from a table.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tosakit.compiler.tosa.core.length_rules import RULES
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.runtime.base.errors import UnsupportedError

_LARGEST_TABLE = 1 << 22  # for an expression of several lengths. Of a larger one only the range is known
_ENDLESS = 1 << 31  # no size reaches it, so models write such a number for "to the end"
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "lookup": lambda index, entries: np.take(entries, index, mode="clip"),
}
_serials = itertools.count()

if TYPE_CHECKING:
    _Number = int  # which a size stands in for, in every shape
else:
    _Number = object


class VaryingSize(UnsupportedError):
    """Something that has to be fixed at compile time depends on a length."""

    def __init__(self, *sizes: Any) -> None:
        """Of these sizes. Like any error it also takes a message, with which a caller names the op."""
        symbols = symbols_in(*sizes)
        named = " and ".join(repr(symbol.name) for symbol in symbols if symbol.is_named)
        if symbols and all(symbol.is_named for symbol in symbols):
            message = f"it has no rule for a size that varies with {named}; leave that out of pad, and list every size"
        else:
            message = "it has no rule for a size that depends on the data; keep the shape fixed with a mask instead"
        super().__init__(next((text for text in sizes if isinstance(text, str)), message))


class Term:
    """`operator(*operands) / divisor`. Its `table` has an axis for each of `symbols`, indexed by that one's value."""

    def __init__(
        self, operator: str, operands: Sequence[Any], divisor: int, symbols: Sequence[Symbol], table: Array | None
    ) -> None:
        self.operator, self.operands, self.divisor = operator, operands, divisor
        self.symbols, self.table, self.serial = tuple(symbols), table, next(_serials)
        self._ranges: dict[tuple[int, ...], tuple[int, int]] = {}

    @property
    def range(self) -> tuple[int, int]:
        if (key := tuple(len(symbol.values) for symbol in self.symbols)) not in self._ranges:
            if self.table is None:
                self._ranges[key] = _loose_range(self.operator, *self.operands)
            else:
                values = _reachable(self.table, self.symbols)
                self._ranges[key] = int(values.min()), int(values.max())
        return self._ranges[key]

    def __repr__(self) -> str:
        if self.operator in ("add", "floordiv", "mod"):
            sign = {"add": "+", "floordiv": "//", "mod": "%"}[self.operator]
            text = f"({self.operands[0]} {sign} {self.operands[1]})".replace("+ -", "- ")
        else:
            text = f"{self.operator}({', '.join(str(x) for x in self.operands if np.ndim(x) == 0)})"
        return text if self.divisor == 1 else f"{text}/{self.divisor}"


class Symbol(Term):
    """A length: that of a named axis, which the caller gives, or one that the model computes from its data."""

    def __init__(self, name: str, least: int, bound: int, *, is_named: bool) -> None:
        super().__init__("symbol", (), 1, [self], np.arange(bound + 1))
        self.name, self.is_named = name, is_named
        self.values = np.arange(least, bound + 1)  # those at which the model runs, as far as is known yet
        self.is_mixed = False  # whether a position along it may affect another, or the length may affect any
        self.derived: list[Term] = [self]

    def __repr__(self) -> str:
        return self.name


class Size(_Number):
    """An integer that varies: `factor` times the product of `terms`.

    It is no `int`, so that what would fix it at one value raises `VaryingSize` instead. `==` asks whether two sizes are
    equal at every length, and an order is known only if it is the same at every length.
    """

    factor: int
    terms: tuple[Term, ...]

    @staticmethod
    def of(factor: int, terms: Iterable[Term]) -> int:
        if not factor or not (ordered := tuple(sorted(terms, key=lambda term: term.serial))):
            return factor
        size = Size()
        size.factor, size.terms = factor, ordered
        return size

    def __index__(self) -> int:
        if low(self) != high(self):
            raise VaryingSize(self)
        return low(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __deepcopy__(self, memo: Any) -> Size:
        return self

    def __repr__(self) -> str:
        return "*".join(map(str, [self.factor][: self.factor != 1] + list(self.terms)))

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return 0  # equal sizes may be written in any way

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size):
            return isinstance(other, int | float | np.number) and bool(low(self) == high(self) == other)
        return symbols_in(self) == symbols_in(other) and self - other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __le__(self, other: Any) -> bool:
        return _decided(self, other) if _is_integer(other) else NotImplemented

    def __ge__(self, other: Any) -> bool:
        return _decided(other, self) if _is_integer(other) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return not self >= other if _is_integer(other) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return not self <= other if _is_integer(other) else NotImplemented

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __add__(self, other: Any) -> Any:
        return self._combined(_sum, self, other)

    def __radd__(self, other: Any) -> Any:
        return self._combined(_sum, self, other)

    def __sub__(self, other: Any) -> Any:
        return self._combined(lambda a, b: _sum(a, -b), self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._combined(lambda a, b: _sum(a, -b), other, self)

    def __mul__(self, other: Any) -> Any:
        return self._combined(_product, self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._combined(_product, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self._combined(_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._combined(_quotient, other, self)

    def __mod__(self, other: Any) -> Any:
        return self._combined(_remainder, self, other)

    def __rmod__(self, other: Any) -> Any:
        return self._combined(_remainder, other, self)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if isinstance(other, Size | int | float | np.number) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return math.prod([self] * other) if isinstance(other, int) and other >= 0 else int(self) ** other

    def _combined(self, function: Callable[[int, int], int], a: Any, b: Any) -> Any:
        if isinstance(a, float | np.floating) or isinstance(b, float | np.floating):
            raise VaryingSize(self)
        return function(integer(a), integer(b)) if _is_integer(a) and _is_integer(b) else NotImplemented


def named(name: str, bound: int) -> int:
    """The size of an axis that a call may make shorter than `bound`."""
    return Size.of(1, [Symbol(name, 1, bound, is_named=True)]) if bound > 1 else bound


def integer(value: Any) -> int:
    """As `int`, but that a size stays one."""
    return value if isinstance(value, Size) else int(value)


def varies(*sizes: object) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def symbols_in(*sizes: int) -> tuple[Symbol, ...]:
    found = {symbol for size in sizes for term in _parts(size)[1] for symbol in term.symbols}
    return tuple(sorted(found, key=lambda symbol: symbol.serial))


def mark_mixed(*sizes: int) -> None:
    for symbol in symbols_in(*sizes):
        symbol.is_mixed = True


def low(size: int) -> int:
    """The least that it can be."""
    return _range(size)[0]


def high(size: int) -> int:
    return _range(size)[1]


def bounds(shape: Iterable[int]) -> Shape:
    return tuple(map(high, shape))


def minimum(a: int, b: int) -> int:
    return integer(a if _order(a, b) else b if _order(b, a) else _derived("minimum", a, b))


def maximum(a: int, b: int) -> int:
    return integer(b if _order(a, b) else a if _order(b, a) else _derived("maximum", a, b))


def is_at_most(a: int, b: int) -> int:
    """1 where `a <= b`, and 0 elsewhere."""
    return minimum(maximum(b - a + 1, 0), 1) if (known := _order(a, b)) is None else int(known)


def is_positive(size: int) -> int:
    return is_at_most(1, size)


def is_equal(a: int, b: int) -> int:
    return is_at_most(a, b) * is_at_most(b, a)


def mapped(function: Callable[[Array], Any], size: int) -> int:
    """Any function from integers to integers, which is given them all at once."""
    least, most = _range(size)
    entries = np.asarray(function(np.arange(least, most + 1))).astype(np.int64)
    return _derived("lookup", size - least, entries) if most > least else int(entries[0])


def exact_quotient(a: int, b: int) -> int | None:
    """`a / b`, if that is whole at every length."""
    return a // b if b != 0 and set(symbols_in(b)) <= set(symbols_in(a)) and a % b == 0 else None


def assume_at_most(a: int, b: int, complaint: str = "an axis is too short") -> bool:
    """Refuse each call in which `a > b`. False if that would be every call."""
    if (known := _order(a, b)) is not None:
        return known
    slack = b - a
    symbol, *others = symbols_in(slack)
    if others:
        RULES["check_not_negative"](slack, complaint)
        return True
    values = symbol.values[_reachable(_table(slack, [symbol]), [symbol]) >= 0]
    if not len(values):
        return False
    # A signature states a range. Anything else is checked as the model runs.
    if not symbol.is_named or np.diff(values, 2).any() or values[-1] != symbol.values[-1]:
        RULES["check_not_negative"](slack, complaint)
    symbol.values = values
    return True


def assume_equal(a: int, b: int) -> bool:
    """For sizes that the model needs to agree. One that varies agrees with a fixed one only if the data decide it."""
    if a == b:
        return True
    if not (varies(a) and varies(b)) and all(symbol.is_named for symbol in symbols_in(a, b)):
        return False
    return assume_at_most(abs(a - b), 0, "two axes that must agree have different sizes")


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """As NumPy's, which raises ValueError."""
    if not any(varies(*shape) for shape in shapes):
        return np.broadcast_shapes(*shapes)
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if not all(assume_equal(first, other) for other in others):
            raise ValueError(shapes)
        result.append(first)
    return tuple(result[::-1])


def _is_integer(value: Any) -> bool:
    return isinstance(value, Size | int | np.integer)


def _parts(size: Any) -> tuple[int, tuple[Term, ...]]:
    return (size.factor, size.terms) if isinstance(size, Size) else (size, ())


def _range(size: int) -> tuple[int, int]:
    factor, terms = _parts(size)
    least = most = int(factor)
    for term in terms:
        corners = [a * b for a in (least, most) for b in term.range]
        least, most = min(corners), max(corners)
    return least, most


def _loose_range(name: str, a: int, b: Any) -> tuple[int, int]:
    if name == "lookup":
        return int(b.min()), int(b.max())
    if name in ("floordiv", "mod") and low(b) < 0:
        raise VaryingSize(a, b)
    if name == "mod":
        return 0, high(b) - 1
    ends = [max(end, 1) for end in _range(b)] if name == "floordiv" else _range(b)
    corners = [int(_FUNCTIONS[name](x, y)) for x in _range(a) for y in ends]
    return min(corners), max(corners)


def _order(a: int, b: int) -> bool | None:
    """Whether `a <= b`, if that is the same at every length."""
    if varies(a) and varies(b):
        a, b = 0, b - a
    elif any(not varies(x) and 1 < abs(x) < _ENDLESS for x in (a, b)):
        mark_mixed(a, b)  # the answer may be another beyond the bound, where a batch is split
    return True if high(a) <= low(b) else False if low(a) > high(b) else None


def _decided(a: int, b: int) -> bool:
    if (known := _order(a, b)) is None:
        raise VaryingSize(a, b)
    return known


def _product(a: int, b: int) -> int:
    (factor_a, terms_a), (factor_b, terms_b) = _parts(a), _parts(b)
    return Size.of(factor_a * factor_b, terms_a + terms_b)


def _factored(a: int, b: int) -> tuple[int, int, int]:
    """What the two have in common, and the rest of each."""
    parts = [(factor, Counter(terms)) for factor, terms in map(_parts, (a, b))]
    divisor, shared = math.gcd(parts[0][0], parts[1][0]), parts[0][1] & parts[1][1]
    rest_a, rest_b = (Size.of(factor // divisor, (terms - shared).elements()) for factor, terms in parts)
    return Size.of(divisor, shared.elements()), rest_a, rest_b


def _sum(a: int, b: int) -> int:
    if not _parts(a)[0] or not _parts(b)[0]:
        return a if _parts(a)[0] else b
    shared, a, b = _factored(a, b)
    return shared * (_derived("add", a, b) if varies(a, b) else a + b)


def _quotient(a: int, b: int) -> int:
    _, a, b = _factored(a, b)
    if not varies(b) and abs(b) == 1:
        return a * b
    return _derived("floordiv", a, b) if varies(a, b) else a // b


def _remainder(a: int, b: int) -> int:
    shared, a, b = _factored(a, b)
    if not varies(b) and abs(b) == 1:
        return 0
    return shared * (_derived("mod", a, b) if varies(a, b) else a % b)


def _table(size: Any, symbols: Sequence[Symbol]) -> Any:
    product: Any = _parts(size)[0]
    for term in _parts(size)[1]:
        assert term.table is not None
        product = product * term.table.reshape([-1 if len(symbols) == 1 else _rows(x, term) for x in symbols])
    return product


def _rows(symbol: Symbol, term: Term) -> int:
    return np.size(symbol.table) if symbol in term.symbols else 1  # type: ignore[arg-type]


def _reachable(table: Array, symbols: Sequence[Symbol]) -> Array:
    return table[np.ix_(*(symbol.values for symbol in symbols))]


def _derived(name: str, a: int, b: Any) -> int:
    """The same term for the same function of the lengths, however it was reached."""
    symbols = list(symbols_in(a, b))
    mark_mixed(a, b)
    if len(symbols) > 1 and math.prod(_rows(symbol, symbol) for symbol in symbols) > _LARGEST_TABLE:
        return Size.of(1, [_untabulated(name, a, b, symbols)])
    with np.errstate(divide="ignore"):
        table = _FUNCTIONS[name](_table(a, symbols), _table(b, symbols))
    for axis in reversed(range(len(symbols))):
        if not np.diff(_reachable(table, symbols), axis=axis).any():
            table = table[(*[slice(None)] * axis, symbols.pop(axis).values[0])]
    if not symbols:
        return int(table)
    values = _reachable(table, symbols)
    is_rising = values.min() >= 0 or (values.max() > 0 and values.flat[-1] > values.flat[0])
    divisor = abs(int(np.gcd.reduce(values.ravel()))) * (1 if is_rising else -1)
    ends = sorted(int(end) // divisor for end in (values.min(), values.max()))
    for term in symbols[0].derived:
        is_alike = term.table is not None and list(term.symbols) == symbols and list(term.range) == ends
        if is_alike and np.array_equal(_reachable(np.asarray(term.table), symbols), values // divisor):
            return Size.of(divisor, [term])
    symbols[0].derived.append(Term(name, (a, b), divisor, symbols, table // divisor))
    return Size.of(divisor, symbols[0].derived[-1:])


def _untabulated(name: str, a: int, b: Any, symbols: Sequence[Symbol]) -> Term:
    for term in symbols[0].derived if name != "lookup" else ():
        if term.table is None and term.operator == name and list(map(_parts, term.operands)) == [_parts(a), _parts(b)]:
            return term
    symbols[0].derived.append(Term(name, (a, b), 1, symbols, None))
    return symbols[0].derived[-1]
