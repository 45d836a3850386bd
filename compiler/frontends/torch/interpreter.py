"""Walking a graph of ATen ops. Each is evaluated now, lowered to TOSA, or decomposed into others."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.utils import _pytree as pytree

import tosakit.compiler.frontends.torch.ops  # noqa: F401  (fills the registry)
from tosakit.compiler import tosa
from tosakit.compiler.frameworks.torch.nested import leaves_of, mapped
from tosakit.compiler.frameworks.torch.program import first_line
from tosakit.compiler.frontends.torch import masked
from tosakit.compiler.frontends.torch.control import CONTROL_FLOW
from tosakit.compiler.frontends.torch.decompositions import (
    OPERANDS,
    decompositions_of,
    replacement_for,
    trace_decomposition,
)
from tosakit.compiler.frontends.torch.registry import Call, keeps_compact, lowering_for, varying_lowering_for
from tosakit.compiler.frontends.torch.symbols import SYMBOLIC, Symbols, stated_bound
from tosakit.compiler.frontends.torch.values import (
    Compact,
    Traced,
    Unknown,
    as_complex,
    is_complex,
    numpy_dtype,
    part_dtype,
    stored,
    torch_view,
    widened,
)
from tosakit.compiler.lowerings.fourier import Complex
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, UnsupportedError

aten = torch.ops.aten

_PLACEMENT_OPTIONS = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_READ_ONLY_THE_SHAPE = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full, aten.zero),
}
_ASSERTIONS = {aten._assert_scalar, aten._assert_async, aten._functional_assert_async}
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty}
_UNINITIALIZED.add(aten.new_empty_strided)
_ON_COMPACT_WEIGHTS = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.clone, aten.alias, aten.detach),
    *(aten.permute, aten.transpose, aten.t, aten.slice, aten.split, aten.split_with_sizes, aten.mul, aten.sub),
}
# These treat the two parts of a complex tensor alike and apart.
_LINEAR = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.expand, aten.clone, aten.alias),
    *(aten.detach, aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.cat, aten.stack, aten.flip, aten.roll, aten.repeat, aten.constant_pad_nd, aten.slice_scatter),
    *(aten.select_scatter, aten.index, aten.index_select, aten.gather, aten.neg, aten.sum, aten.mean, aten.cumsum),
}


class NoLowering(UnsupportedError):
    """Neither a lowering nor a decomposition covers the op. Its argument is the op, which may be an inner one."""


def live_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The ops and constants that the results and the assertions depend on, in order."""
    live = {graph.output_node(), *(node for node in graph.nodes if _is_assertion(node))}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live and node.op not in ("placeholder", "output")]


def _is_assertion(node: torch.fx.Node) -> bool:
    """torch.export bounds `masked_select` by its first operand alone, though the mask may be larger."""
    if _packet(node.target) not in _ASSERTIONS:
        return False
    match node.args[0]:
        case Node(target=operator.le, args=(Node(args=(Node(target=aten.masked_select.default) as picks, *_)), most)):
            return not statically_known_true(picks.all_input_nodes[0].meta["val"].numel() == most)
    return True


def _packet(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


def op_name(target: Any) -> str:
    """Such as `aten.addmm`."""
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


class Interpreter:
    def __init__(self) -> None:
        self._symbols = Symbols()
        self._fake_mode = FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=self._symbols.environment, static_shapes=True
        )
        self._bound: int | None = None
        self._decomposed: dict[Any, torch.fx.GraphModule | None] = {}
        self._decomposing: list[Any] = []
        self._inferred: dict[Any, Any] = {}
        self._is_rounded_next = False

    def traced(self, tensor: tosa.Tensor, like: torch.Tensor, dtype: torch.dtype | None = None) -> Traced:
        with self._fake_mode:
            return Traced(tensor, torch.empty(list(map(self._symbols.number, tensor.shape)), dtype=dtype or like.dtype))

    def run(
        self, graph: torch.fx.GraphModule, arguments: Sequence[Any], step: Callable[..., Any] | None = None
    ) -> list[Any]:
        """The graph's results. `step(node, args, kwargs)` stands in for `apply`."""
        values = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in live_nodes(graph.graph):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            self._is_rounded_next = any(map(_rounds, node.users))
            self._bound = self._bound if self._decomposing else stated_bound(node.meta.get("val"))
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph)
            else:
                values[node] = step(node, args, kwargs) if step else self.apply(node.target, args, kwargs)
        results = torch.fx.node.map_arg(graph.graph.output_node().args[0], values.__getitem__)
        results = masked.picked(self, results)
        return list(results) if isinstance(results, tuple | list) else [results]

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves = leaves_of((args, kwargs))
        is_aten = isinstance(op, torch._ops.OpOverload)
        if any(isinstance(leaf, Unknown) for leaf in leaves):
            if is_aten and not (lowering_for(op) or decompositions_of(op) or op.overloadpacket in _READ_ONLY_THE_SHAPE):
                raise NoLowering(op)
            return Unknown()
        if masked.is_involved(op, args, leaves):
            return masked.apply(self, op, args, kwargs)
        if isinstance(op, torch._ops.HigherOrderOperator):
            if op.name() not in CONTROL_FLOW:
                raise NoLowering(op)
            return CONTROL_FLOW[op.name()](self, *args, **kwargs)
        if not is_aten:  # picking one of several results, or arithmetic on sizes
            return _on_sizes(op, args, kwargs)
        if op.overloadpacket in _ASSERTIONS:
            return self._check(*args[:2])
        if op.overloadpacket in (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset):
            return op(torch_view(args[0]), *args[1:])
        # Some ops are marked random for the sake of a dropout that is usually off. Lowering them tells.
        random = torch.Tag.nondeterministic_seeded in op.tags
        varies = _varies(leaves)
        is_constant = not random and not varies and not any(type(leaf) is Traced for leaf in leaves)
        if is_constant and not _stays_compact(op, args, kwargs):
            return _evaluate(op, *mapped(Compact, Compact.evaluated, (args, kwargs)))
        if op.overloadpacket in _READ_ONLY_THE_SHAPE and not varies:
            return _evaluate(op, [torch.zeros(args[0].fake.shape, dtype=args[0].fake.dtype), *args[1:]], kwargs)

        expected = self._infer(op, args, kwargs)
        fakes = list(expected) if isinstance(expected, tuple | list) else [expected]
        shapes = [self._symbols.shape(fake) for fake in fakes]
        for shape in filter(None, shapes):
            limits.check_shape(sizes.bounds(shape))
        if any(fake is not None and 0 not in (shape or ()) for fake, shape in zip(fakes, shapes, strict=True)):
            tensors = self._built(op, args, kwargs, fakes)
        else:
            tensors = []
        tensors += [None] * (len(fakes) - len(tensors))
        results = list(map(self._fitted, tensors, fakes, shapes))
        results = [_as_compact(result) for result in results] if is_constant else results
        return results if isinstance(expected, tuple | list) else results[0]

    def stand_in(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Results for an op that was refused, so that the ops after it can still be checked."""

        def placeholder(fake: Any) -> Any:
            if (shape := self._symbols.shape(fake)) is None:
                return fake if fake is None else Unknown()
            return Traced(
                tosa.broadcast_to(tosa.custom("refused", [], [((), numpy_dtype(fake.dtype))])[0], shape), fake
            )

        try:
            return pytree.tree_map(placeholder, self._infer(op, args, kwargs))
        except (UnsupportedError, BuildError):
            return Unknown()

    def _check(self, condition: Any, message: str = "an assertion of the model fails") -> None:
        if isinstance(condition, Traced | torch.Tensor):
            checks.expect(tosa.cast(stored(condition), bool), message)
        else:
            self._symbols.assume(condition, message)

    def _infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the op on fake tensors, whose symbols are our own and not the graph's."""
        if (key := (op, _kinds([args, *kwargs.items()]))) in self._inferred:  # layers repeat
            return self._inferred[key]
        args, kwargs = mapped(object, torch_view, (args, kwargs))
        if op.overloadpacket is not aten.arange:
            args, kwargs = _with_scalars(op, args, kwargs, _of_its_kind)
        try:
            with self._fake_mode, self._symbols.deciding():
                return self._inferred.setdefault(key, (replacement_for(op) or _lenient(op))(*args, **kwargs))
        except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode):
            raise sizes.VaryingSize from None
        except UnsupportedError:
            raise
        except Exception as error:  # torch raises many kinds
            raise UnsupportedError(f"torch rejects its operands: {first_line(error)}") from error

    def _built(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fakes: list[Any]) -> list[Any]:
        """Where our lowering needs a size to be fixed, torch's decomposition may not."""
        try:
            with self._symbols.deciding():
                tensors = self._lower(op, args, kwargs, fakes)
        except sizes.VaryingSize as refusal:
            try:
                return self._decompose(op, args, kwargs)
            except UnsupportedError:
                raise refusal from None
        return self._decompose(op, args, kwargs) if tensors is NotImplemented else list(tensors)

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fakes: list[Any]) -> Any:
        on_complex = any(map(is_complex, leaves_of((args, kwargs, fakes))))
        if on_complex and op.overloadpacket in _LINEAR:
            return self._lower_each_part(op, args, kwargs, fakes)
        special = varying_lowering_for(op) if not on_complex and _varies(leaves_of((args, kwargs))) else None
        if not (lowerings := list(filter(None, [special, lowering_for(op, on_complex)]))):
            return NotImplemented
        args, kwargs = _with_defaults(op, args, kwargs)
        operands = _with_scalars(op, mapped(object, torch_view, args), {}, _of_its_kind)[0]
        shapes = [self._symbols.shape(fake) or () for fake in fakes]
        call = Call(operands, fakes, args, shapes, self._is_rounded_next, self._bound)
        operand = stored if op.is_view and not on_complex else widened
        args, kwargs = mapped((Traced, torch.Tensor), operand, (args, kwargs))
        args, kwargs = _with_scalars(op, args, kwargs, self._symbols.tensor)
        args, kwargs = mapped(SYMBOLIC, self._symbols.size, (args, kwargs))
        attempts = (lowering(call, *args, **kwargs) for lowering in lowerings)
        results = next((each for each in attempts if each is not NotImplemented), NotImplemented)
        return [results] if isinstance(results, tosa.Tensor | Complex) else results

    def _fitted(self, value: Any, fake: Any, shape: Shape | None) -> Any:
        """A result with the dtype that torch gives it, and the shape too, unless the op makes a size of its own."""
        if not isinstance(fake, torch.Tensor):
            return fake if value is None else self._symbols.number(value)
        if shape is not None and 0 in shape:
            return torch.zeros(sizes.bounds(shape), dtype=fake.dtype)
        if value is None:
            return None
        if isinstance(value, torch.Tensor) and not sizes.varies(*shape or ()):
            return value.to(fake.dtype).reshape(value.shape if shape is None else shape)
        if isinstance(value, Traced | torch.Tensor):
            value = as_complex(value)

        def fit(x: tosa.Tensor) -> tosa.Tensor:
            if shape is not None:
                x = x.reshape(shape) if x.size == math.prod(shape) else tosa.broadcast_to(x, shape)
            return tosa.cast(x, numpy_dtype(part_dtype(fake.dtype)))

        fitted = (value if isinstance(value, Complex) else Complex(value)).map(fit)
        return Traced(fitted.real, self.traced(fitted.real, fake).fake if shape is None else fake, fitted.imag)

    def _lower_each_part(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fakes: list[Any]) -> Any:
        def part(which: int, value: Traced | torch.Tensor) -> Any:
            like = torch_view(value)
            if not (like.is_complex() or like.is_floating_point()):
                return value  # positions or a mask
            return self.traced(as_complex(value).parts[which], like, part_dtype(like.dtype))

        if kwargs.get("dtype") or (op.overloadpacket is aten.constant_pad_nd and any(args[2:])):
            return NotImplemented
        parts = [mapped((Traced, torch.Tensor), partial(part, which), args) for which in (0, 1)]
        reals, imaginaries = (leaves_of(self.apply(op, operands, kwargs)) for operands in parts)
        return [Complex(stored(x), stored(y)) for x, y in zip(reals, imaginaries, strict=True)]

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        operands = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, (Traced, *OPERANDS))]
        fakes = mapped((Traced, torch.Tensor), self._as_fake, (args, kwargs))
        failures: list[UnsupportedError] = []
        for position, function in enumerate(decompositions_of(op)):
            key = (op, position, _kinds([args, *kwargs.items()]))
            if key in self._decomposing:
                continue  # two ops that are defined by each other
            if key not in self._decomposed:
                try:
                    with self._symbols.deciding():
                        self._decomposed[key] = trace_decomposition(function, *fakes)
                except Exception as error:
                    failures.append(UnsupportedError(f"torch cannot decompose it: {first_line(error)}"))
                    continue
            if (graph := self._decomposed[key]) is not None:
                self._decomposing.append(key)
                try:
                    return self.run(graph, operands)
                except UnsupportedError as error:
                    failures.append(error)
                finally:
                    self._decomposing.pop()
        raise failures[0] if failures else NoLowering(op)

    def _as_fake(self, value: Traced | torch.Tensor) -> torch.Tensor:
        return value.fake if isinstance(value, Traced) else self._fake_mode.from_tensor(value.detach())


def _varies(leaves: Sequence[Any]) -> bool:
    return any(isinstance(x, SYMBOLIC) or (type(x) is Traced and sizes.varies(*x.tensor.shape)) for x in leaves)


def _kinds(value: Any) -> Any:
    """All that torch knows of an argument without its elements, as a key."""
    if isinstance(value, list | tuple):
        return tuple(map(_kinds, value))
    x = torch_view(value)
    if isinstance(x, torch.Tensor):
        return str((x.shape, x.stride(), x.storage_offset())), x.dtype, x.is_conj(), x.is_neg()
    return repr(x)


def _stays_compact(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an op on constants is part of the widening of small weights, which evaluating it would undo."""
    weights = args[0] if args else None
    if op.overloadpacket is aten._to_copy and isinstance(weights, torch.Tensor) and weights.ndim > 1:
        return weights.dtype in (torch.int8, torch.float16) and kwargs.get("dtype") in (torch.float16, torch.float32)
    if op.overloadpacket in _ON_COMPACT_WEIGHTS:
        return any(isinstance(arg, Compact) for arg in args)
    return keeps_compact(op)


def _as_compact(result: Any) -> Any:
    if not isinstance(result, Traced) or not result.fake.is_floating_point() or not compact.is_constant(result.tensor):
        return result
    weights = Compact(result.tensor, result.fake)
    return weights if result.tensor.constant is None else weights.evaluated()


def _rounds(node: torch.fx.Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet is aten._to_copy:
        return not getattr(node.kwargs.get("dtype"), "is_floating_point", True)
    return packet in (aten.floor, aten.ceil, aten.trunc, aten.round)


def _lenient(op: Any) -> Any:
    """Whether a view is possible depends on strides, and ours need not be those of the export."""
    return aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op


def _on_sizes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only known functions are called, since a .pt2 can name any."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    known = module in ("_operator", "math") or (module == "torch" and name.startswith("sym_"))
    on_numbers = all(isinstance(arg, (int, float, *SYMBOLIC)) for arg in args)
    if not known or not (on_numbers or function is operator.getitem):
        raise NoLowering(function)
    return function(*args, **kwargs)


def _evaluate(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op._schema.is_mutable or op.overloadpacket is aten.from_file:
        raise NoLowering(op)
    try:
        result = _lenient(op)(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedError(f"torch rejects its constant operands: {first_line(error)}") from error
    return result.zero_() if op.overloadpacket in _UNINITIALIZED else result


def _with_defaults(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument by position. Options about memory and devices mean nothing in TOSA."""
    rest = [x for x in op._schema.arguments[len(args) :] if not x.kwarg_only]
    keywords = {x.name for x in op._schema.arguments if x.kwarg_only} - _PLACEMENT_OPTIONS
    filled = [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]
    return filled, {name: value for name, value in kwargs.items() if name in keywords}


def _with_scalars(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """With `convert` applied to each symbolic number that the op computes with, as against a size or a position."""
    if not any(isinstance(x, SYMBOLIC) for x in (*args, *kwargs.values())):
        return list(args), kwargs
    names = [x.name for x in op._schema.arguments]
    scalars = {x.name for x in op._schema.arguments if re.search("number|Tensor", str(x.type))}

    def converted(name: str, x: Any) -> Any:
        return convert(x) if name in scalars and isinstance(x, SYMBOLIC) else x

    return list(map(converted, names, args)), {name: converted(name, x) for name, x in kwargs.items()}


def _of_its_kind(number: Any) -> Any:
    """All that a result's type depends on. torch would fix the size to read the number itself."""
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}[type(number)]
