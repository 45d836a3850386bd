"""Typed handles on MLIR's values and ops. They hold no graph of their own.

MLIR frees a module's ops with the module, so a handle that came from one refers to it, and hands that on.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import notes, traits, types
from tosakit.compiler.tosa.core.attributes import to_python
from tosakit.compiler.tosa.core.origin import Origin
from tosakit.compiler.tosa.core.sizes import integer
from tosakit.compiler.tosa.core.types import Array, DType, Shape
from tosakit.runtime.base.errors import BuildError, UnsupportedError

_borrowed: ContextVar[list[Tensor | Op] | None] = ContextVar("borrowed", default=None)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """A tensor in a function, with NumPy's operators and broadcasting.

    A constant made by the builder stays a NumPy array until an op needs it, so arithmetic on
    constants happens at compile time and leaves nothing in the module. `==` asks whether two
    handles are the same value; `tosa.equal` compares elements.
    """

    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, source: ir.Value | Array, module: ir.Module | None = None) -> None:
        self._module = module
        self._array = source if isinstance(source, np.ndarray) else None
        self._value = None if isinstance(source, np.ndarray) else source
        self._elements: ir.Attribute | None = None
        if self._value is not None and (handles := _borrowed.get()) is not None:
            handles.append(self)

    @cached_property
    def shape(self) -> Shape:
        kind = None if self._value is None else self._value.type
        if isinstance(kind, ir.RankedTensorType) and kind.has_static_shape:
            return tuple(kind.shape)
        if kind is None or str(kind).startswith("!tosa.shape"):
            return self.numpy().shape
        raise UnsupportedError(f"{kind} has no static shape; give every input a fixed shape")

    @cached_property
    def dtype(self) -> DType:
        if self._value is None or not isinstance(kind := self._value.type, ir.ShapedType):
            return self.numpy().dtype
        return types.dtype_of(kind.element_type)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def constant(self) -> Array | None:
        """The elements, read-only, if they are known at compile time."""
        if self._value is None:
            return self._array
        producer = self.producer
        if producer is None or producer.name not in traits.CONSTANTS:
            return None
        return types.from_elements(producer.mlir.attributes["values"])

    def numpy(self) -> Array:
        """As `constant`, for a tensor that has to be one."""
        if self.constant is None:
            raise UnsupportedError("a value that must be known at compile time depends on the model's inputs")
        return self.constant

    @property
    def scale(self) -> float | None:
        """A quantized tensor stands for `scale * (value - zero_point)`. None where that is not known."""
        return known.scale if (known := self._quantization) else None

    @property
    def zero_point(self) -> int:
        return known.zero_point if (known := self._quantization) else 0

    @property
    def _quantization(self) -> notes.Quantization | None:
        return None if self._value is None or self.dtype.kind != "i" else notes.quantization_of(self.mlir)

    def quantized_as(self, scale: float, zero_point: int = 0) -> Tensor:
        """Record what this computed tensor's integers stand for, and return it. No number changes."""
        if self.dtype.kind != "i" or np.size(scale) != 1 or np.size(zero_point) != 1:
            raise BuildError(f"only an integer tensor has a scale, and only one; {self} cannot have {scale}")
        if self._value is not None:
            notes.set_quantization(self.mlir, float(np.ravel(scale)[0]), int(np.ravel(zero_point)[0]))
        return self

    @property
    def producer(self) -> Op | None:
        """None for an argument, and for a constant that is not in the module yet."""
        if self._value is None or isinstance(owner := self._value.owner, ir.Block):
            return None
        return Op(owner, self._module)

    @property
    def users(self) -> list[Op]:
        """Each op that reads this tensor, once. `func.return` is one."""
        uses = () if self._value is None else self._value.uses
        return list(dict.fromkeys(Op(use.owner, self._module) for use in uses))

    @property
    def mlir(self) -> ir.Value:
        """The MLIR value. A pending constant is written at the current insertion point."""
        if self._value is not None:
            return self._value.maybe_downcast()  # raises if the handle has expired
        require_place()
        result = types.tensor_type(self.shape, self.dtype)
        if self._elements is None or self._elements.context is not result.context:
            self._elements = types.to_elements(self.numpy())
        return ir.Operation.create("tosa.const", [result], attributes={"values": self._elements}).result

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor) or self._value is None or other._value is None:
            return self is other
        return bool(self._value == other._value)

    def __hash__(self) -> int:
        return id(self) if self._value is None else hash(self._value)

    def __bool__(self) -> bool:
        raise BuildError("a tensor has no truth value; use `is None`, `.constant` or `tosa.select`")

    def __iter__(self) -> Iterator[Tensor]:
        raise BuildError(f"cannot iterate over the tensor {self}; use `tosa.split`, or `.numpy()` of a constant")

    def __repr__(self) -> str:
        return f"{types.element_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return tosa.reshape(self, _flatten(shape))

    def transpose(self, *perms: int | Sequence[int]) -> Tensor:
        return tosa.transpose(self, _flatten(perms))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """As NumPy converts: floats are truncated towards zero. `tosa.cast` rounds instead."""
        to_integer = self.dtype.kind == "f" and np.dtype(dtype).kind in "iu"
        return tosa.cast(tosa.trunc(self) if to_integer else self, dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return tosa.index(self, key)

    def __add__(self, other: TensorLike) -> Tensor:
        return tosa.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return tosa.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return tosa.sub(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return tosa.sub(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return tosa.mul(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return tosa.mul(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return tosa.divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return tosa.divide(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return tosa.power(self, other)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return tosa.matmul(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return tosa.power(other, self)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return tosa.matmul(other, self)

    def __neg__(self) -> Tensor:
        return tosa.negate(self)

    def __abs__(self) -> Tensor:
        return tosa.abs(self)

    def __gt__(self, other: TensorLike) -> Tensor:
        return tosa.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return tosa.greater_equal(self, other)

    def __lt__(self, other: TensorLike) -> Tensor:
        return tosa.greater(other, self)

    def __le__(self, other: TensorLike) -> Tensor:
        return tosa.greater_equal(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return (tosa.logical_and if self.dtype.kind == "b" else tosa.bitwise_and)(self, other)

    def __or__(self, other: TensorLike) -> Tensor:
        return (tosa.logical_or if self.dtype.kind == "b" else tosa.bitwise_or)(self, other)

    def __xor__(self, other: TensorLike) -> Tensor:
        return (tosa.logical_xor if self.dtype.kind == "b" else tosa.bitwise_xor)(self, other)

    def __invert__(self) -> Tensor:
        return (tosa.logical_not if self.dtype.kind == "b" else tosa.bitwise_not)(self)

    def __lshift__(self, other: TensorLike) -> Tensor:
        return tosa.logical_left_shift(self, other)

    def __rshift__(self, other: TensorLike) -> Tensor:
        return tosa.arithmetic_right_shift(self, other)


TensorLike: TypeAlias = Tensor | Array | np.generic | float | int | bool


def _flatten(items: Sequence[int | Sequence[int]]) -> list[int]:
    return [integer(size) for item in items for size in np.ravel(item)]


class Op:
    """An op in a module. It matches as `Op("tosa.add", [left, right])`."""

    __match_args__ = ("name", "operands")
    _read: Set[str] = frozenset()  # the keys of `attrs` that were looked at

    def __init__(self, operation: ir.Operation, module: ir.Module | None = None) -> None:
        self._module = module
        self.mlir = operation.operation
        self.name: str = self.mlir.name
        if (handles := _borrowed.get()) is not None:
            handles.append(self)

    @property
    def operands(self) -> list[Tensor]:
        """In TOSA's order. Shapes, zero points and shifts are constant tensors among them."""
        return [Tensor(value, self._module) for value in self.mlir.operands]

    @property
    def results(self) -> list[Tensor]:
        return [Tensor(value, self._module) for value in self.mlir.results]

    @property
    def result(self) -> Tensor:
        return Tensor(self.mlir.results[0], self._module)

    @property
    def attrs(self) -> dict[str, Any]:
        """Arrays as tuples, enums as their upper-case names, types as dtypes."""
        attributes = self.mlir.attributes
        own = {name: _to_python(attributes[name]) for name in attributes if not name.startswith(notes.PREFIX)}
        if "acc_type" not in own and own.keys().isdisjoint(traits.DEFAULTS):
            return own
        return _Attributes(own, vars(self).setdefault("_read", set()))

    @property
    def tags(self) -> dict[str, notes.Tag]:
        """What `tag` has put on this op, or on the one that it was built in place of."""
        return notes.tags_of(self.mlir.location)

    def tag(self, **tags: notes.Tag | None) -> None:
        """Mark the op for later passes, which changes nothing that it computes. None removes a tag."""
        self.mlir.location = notes.with_tags(self.mlir.location, tags)

    @property
    def origin(self) -> Origin:
        return Origin.of(self.mlir.location)

    @property
    def regions(self) -> list[Block]:
        return [Block(block, self._module) for region in self.mlir.regions for block in region.blocks]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and bool(self.mlir == other.mlir)

    def __hash__(self) -> int:
        return address_of(self.mlir)

    def __repr__(self) -> str:
        return f"{self.name} of {self.origin}"


class _Attributes(dict[str, Any]):
    """Notes which keys are read, so that a built-in rewrite cannot overlook one."""

    def __init__(self, values: dict[str, Any], read: set[str]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def __iter__(self) -> Iterator[str]:
        """With an iterator of its own, a dict is copied and unpacked through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Block:
    """The body of a function, or a region of a loop or a conditional."""

    def __init__(self, block: ir.Block, module: ir.Module | None = None) -> None:
        self._module = module
        self.mlir = block

    @property
    def arguments(self) -> list[Tensor]:
        return [Tensor(value, self._module) for value in self.mlir.arguments]

    @property
    def ops(self) -> list[Op]:
        """In order, ending with the `func.return` or `tosa.yield`."""
        return [Op(operation, self._module) for operation in self.mlir.operations]

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones included, parents first."""
        for op in self.ops:
            yield from ops_within(op)


def ops_within(op: Op) -> Iterator[Op]:
    """The op itself, and then all that its regions hold."""
    yield op
    for block in op.regions:
        yield from block.walk()


def before_reshapes(x: Tensor) -> Tensor:
    while reshape := made_by(x, "tosa.reshape"):
        x = reshape.operands[0]
    return x


def made_by(x: Tensor, *names: str) -> Op | None:
    producer = x.producer
    return producer if producer is not None and producer.name in names else None


def address_of(operation: ir.Operation) -> int:
    """MLIR's own hash of an op is of its contents: twins share it, and it changes when an operand is replaced."""
    return int(_open_capsule(operation._CAPIPtr, b"iree.compiler.ir.Operation._CAPIPtr"))


def require_place() -> None:
    """An op that is in no block would outlive its operands, and MLIR would crash on freeing them."""
    try:
        _ = ir.InsertionPoint.current
    except ValueError:
        raise BuildError("ops can be built only in a rule, or in a function given to `rewrite` or `build`") from None


class _Expired:
    def __getattr__(self, name: str) -> Any:
        raise BuildError("an op or a tensor was kept after its rule returned; keep its name, shape or origin instead")


@contextmanager
def borrowed_handles() -> Iterator[list[Tensor | Op]]:
    """Handles made inside stop working at the end. Their ops may be erased then, and using one would crash."""
    handles: list[Tensor | Op] = []
    token = _borrowed.set(handles)
    try:
        yield handles
    finally:
        _borrowed.reset(token)
        expired = _Expired()
        for handle in handles:
            setattr(handle, "mlir" if isinstance(handle, Op) else "_value", expired)


def _to_python(attribute: ir.Attribute) -> Any:
    return types.from_elements(attribute) if isinstance(attribute, ir.DenseElementsAttr) else to_python(attribute)
