"""A program's dynamic axes: exporting with them, and reading them. A .pt2 keeps their ranges, but not their names."""

from __future__ import annotations

import itertools
import re
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._guards import SLoc
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils.weak import WeakIdKeyDictionary

from tosakit.compiler.frameworks.torch.places import portable_kernels
from tosakit.compiler.tosa.core.sizes import varies
from tosakit.compiler.tosa.core.types import Shape

aten = torch.ops.aten

_TORCH, _OURS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[3]}/"
_DECOMPOSING_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
_DEEPEST_QUESTION = 12  # frames between `if n > 1` and the environment
_varying = WeakIdKeyDictionary()  # the open axes of each example
_symbolic: weakref.WeakSet[ExportedProgram] = weakref.WeakSet()  # the programs that were exported with those


@dataclass(frozen=True)
class Varying:
    """The `shapes` of the inputs that a call may make shorter. The program holds where each of `conditions` is 1."""

    shapes: Mapping[str, Shape]
    conditions: Sequence[int]

    @classmethod
    def of(cls, model: Any, shapes: Mapping[str, Shape]) -> Varying:
        """Before the model is traced, since this has `export` leave those axes of its examples open."""
        for name, shape in shapes.items():
            _varying[model.inputs[name]] = [axis for axis, size in enumerate(shape) if varies(size)]
        return cls(shapes, model.conditions(shapes) if hasattr(model, "conditions") else ())


def export(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> ExportedProgram:
    """Of a module that takes `*tensors`."""
    axes = tuple(dict.fromkeys(_varying.get(x, ()), torch.export.Dim.AUTO) or None for x in tensors)
    exported = torch.export.export(module, tuple(tensors), dynamic_shapes=(axes,) if any(axes) else None, strict=False)
    if any(axes):
        _symbolic.add(exported)
    return exported


def functional(exported: ExportedProgram) -> ExportedProgram:
    """With no op that writes in place. That takes a second trace, slow with symbolic sizes, which ours may not need."""
    calls = [x for x in exported.graph.nodes if x.op == "call_function"]
    if exported not in _symbolic or not all(map(_is_functional, calls)):
        return exported.run_decompositions({})
    for node in calls:
        if (packet := getattr(node.target, "overloadpacket", None)) in (aten.to, aten.type_as):  # in the usual form
            node.target, node.args, node.kwargs = (
                aten._to_copy.default,
                node.args[:1],
                {"dtype": node.meta["val"].dtype},
            )
        elif packet is aten.contiguous:
            node.target = aten.clone.default
    return exported


def _is_functional(node: torch.fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):  # a norm in training mode writes without saying so
        return not node.target._schema.is_mutable and not re.search("batch_norm|instance_norm", node.target.name())
    return not isinstance(node.target, torch._ops.HigherOrderOperator)


@contextmanager
def decisions_guarded() -> Iterator[None]:
    """Inside, each decision that a model makes by a size leaves a guard, and torch's choices of strides leave none.

    By default torch takes every size to be 2 or more, so `if n > 1` would go unseen. Without that, it records a guard
    whenever it asks whether an axis is 1 to lay a tensor out, which changes no value.
    """
    evaluate = ShapeEnv.evaluate_sym_node

    def evaluate_unless_layout(environment: ShapeEnv, node: Any, *args: Any, **options: Any) -> Any:
        if node.hint is not None and _asks_for_one(node.expr) and not _is_asked_by_the_model():
            return node.hint
        count, answer = len(environment.guards), evaluate(environment, node, *args, **options)
        for position, guard in enumerate(environment.guards[count:], count):
            environment.guards[position] = guard._replace(sloc=SLoc(None, _line_of_the_model()))
        return answer

    pool = aten.max_pool1d.default
    with (
        _config.patch(backed_size_oblivious=True),
        portable_kernels(),  # a convolution would choose a library by its sizes
        torch.backends.nnpack.flags(enabled=False),
        patch.object(ShapeEnv, "evaluate_sym_node", evaluate_unless_layout),
        patch.object(pool, "_dispatch_cache", {}),
        patch.dict(pool.py_kernels, dict.fromkeys(_DECOMPOSING_KEYS, _max_pool1d)),
    ):
        yield


def _max_pool1d(*args: Any, **options: Any) -> Any:
    """torch's own reads its sizes as numbers."""
    return aten.max_pool1d_with_indices(*args, **options)[0]


def _line_of_the_model() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _OURS, "<")) and frame.f_globals.get("__name__") not in sys.stdlib_module_names:
            return f"{file}:{line}"
    return ""


def _asks_for_one(question: Any) -> bool:
    """Whether it tells only if some size is 1, as `n != 1` and `16 < 16 * n` do."""
    if not isinstance(question, sympy.core.relational.Relational) or 0 in question.args:
        return False
    if question.rel_op in ("<", "<="):
        question = question.reversed
    if any(isinstance(side, Mod | PythonMod) for side in question.args):  # a remainder is no size
        return False
    ratio = sympy.factor_terms(question.lhs) / sympy.factor_terms(question.rhs)
    size = {"==": (ratio, 1 / ratio), "!=": (ratio, 1 / ratio), ">": (ratio,), ">=": (1 / ratio,)}[question.rel_op]
    is_about_two = {">=": question.rhs, ">": question.lhs}.get(question.rel_op) == 2
    return is_about_two or any(each.is_integer for each in size)


def _is_asked_by_the_model() -> bool:
    """In Python, by the user's code or by a layer of torch.nn."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    for callee, caller in itertools.pairwise(itertools.islice(frames, _DEEPEST_QUESTION)):
        if callee.co_name == "__bool__" and caller.co_name != "__bool__":
            return not caller.co_filename.startswith(_TORCH) or caller.co_filename.startswith(f"{_TORCH}nn/")
    return False


def named_dimensions(model: Any) -> tuple[dict[str, list[str | None]], dict[str, tuple[int, float]]]:
    """For each input with a named axis, a text such as `2*seq_len` or None for each axis; and each name's range."""
    axes: dict[str, list[str | None]] = {}
    ranges: dict[str, tuple[int, float]] = {}
    if not isinstance(model, ExportedProgram):
        return axes, ranges

    def text_of(size: Any) -> str | None:
        if not isinstance(size, torch.SymInt) or len(size.node.expr.free_symbols) != 1:
            return None
        [symbol] = size.node.expr.free_symbols
        if (name := _name_of(symbol, size.node.shape_env)) is None:
            return None
        bounds = model.range_constraints[symbol]
        ranges[name] = int(bounds.lower), float(bounds.upper)
        return str(size.node.expr.subs(symbol, sympy.Symbol(name)))

    for node in model.graph.find_nodes(op="placeholder"):
        if node.name in model.graph_signature.user_inputs and isinstance(node.meta.get("val"), torch.Tensor):
            texts = list(map(text_of, node.meta["val"].shape))
            if any(texts):
                axes[node.name] = texts
    return axes, ranges


def _name_of(symbol: Any, shapes: Any) -> str | None:
    """A symbol's source is an axis of an input, or else the name itself, when only multiples of it are axes."""
    sources = [source.name for source in shapes.var_to_sources.get(symbol, ())]
    names = (shapes.source_name_to_debug_name.get(source, source) for source in sources)
    return next((name for name in names if name.isidentifier()), None)
