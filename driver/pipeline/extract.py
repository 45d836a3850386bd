"""The part of a model that lies between named layers."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.cut import behind, cut, from_constants, reads_of
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.traits import ACCESSES
from tosakit.inputs.models.examples import Arrays
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.executable import Executable, results_of
from tosakit.runtime.sizes import pick

_NAMES_SUGGESTED = 3


def extract(source: Any, first: str | Sequence[str] = (), last: str | Sequence[str] = ()) -> Module:
    """A new module: the layers from `first` to `last`, both included. Either may be left out, or be several.

    `source` is a module or anything that `load` takes. A name also stands for the layers within it, as
    "blocks.2" does for "blocks.2.attention". Whatever the part reads from the rest of the model becomes an input.
    """
    return between(Source.of(source).load(), first, last).as_module()


@dataclass(frozen=True)
class Part:
    """Some ops of a module's first function, in order and less the weights, and the tensors that it is to return."""

    whole: Module
    ops: list[Op]
    outputs: list[Tensor]

    @property
    def inputs(self) -> list[Tensor]:
        function, inside = self.whole.functions[0], set(self.ops)
        body = function.ops
        fixed, read = from_constants(body), {*self.outputs, *(x for op in self.ops for x in reads_of(op))}
        outside = [y for op in body if op not in inside and op not in fixed for y in op.results]
        return [x for x in (*function.arguments, *outside) if x in read]

    def as_module(self) -> Module:
        return cut(self.whole, self.ops, self.inputs, self.outputs, name=self.whole.signatures[0].name)


def computing_ops(module: Module) -> list[Op]:
    """Those of the first function that are neither weights nor its end."""
    body = module.functions[0].ops[:-1]
    fixed = from_constants(body)
    return [op for op in body if op not in fixed]


def first_function(module: Module) -> Module:
    function = module.functions[0]
    alone = cut(module, function.ops[:-1], function.arguments, function.results, name=function.signature.name)
    if function.signature.lengths or function.signature.cuts:
        alone.functions[0].describe(function.signature)
    return alone


def between(module: Module, first: str | Sequence[str], last: str | Sequence[str]) -> Part:
    first, last = ([names] if isinstance(names, str) else list(names) for names in (first, last))
    if not first and not last:
        raise UsageError("name the first layer to keep, the last, or both; `tosakit cost` lists the layers")
    ops = computing_ops(module)
    after = _downstream(ops, {op for name in first for op in _layer(ops, name)}) if first else set(ops)
    if last:
        outputs = list(dict.fromkeys(y for name in last for y in _ends(_layer(ops, name), after, name)))
        kept = behind(outputs) & after
    else:
        outputs, kept = [y for y in module.functions[0].results if y.producer in after], after
        if not outputs:
            raise UsageError(f"no output of the model depends on {first[0]!r}; name a last layer too")
    beyond = _downstream(ops, {user for y in outputs for user in y.users}) - kept
    return Part(module, _with_whole_variables(ops, kept, after - beyond), outputs)


def _layer(ops: Sequence[Op], name: str) -> list[Op]:
    layers = [(op, op.origin.layer) for op in ops]
    found = [op for op, layer in layers if name and name in (layer, short_name(layer))]
    if found := found or [op for op, layer in layers if layer.startswith((f"{name}/", f"{name}."))]:
        return found
    names = list(dict.fromkeys(short_name(layer) for _, layer in layers if layer))
    close = [layer for layer in names if name in layer] or difflib.get_close_matches(name, names, _NAMES_SUGGESTED)
    guess = f" (did you mean {' or '.join(map(repr, close[:_NAMES_SUGGESTED]))}?)" if close else ""
    raise UsageError(f"no layer called {name!r} computes anything{guess}; `tosakit cost --csv` has the full names")


def _ends(layer: Sequence[Op], after: set[Op], name: str) -> list[Tensor]:
    """What the rest of the model reads of a layer, other than to store it."""
    inside = set(layer)
    results = [y for op in layer if op in after for y in op.results]
    if ends := [y for y in results if any(user not in inside and user.name not in ACCESSES for user in y.users)]:
        return ends
    if not results:
        raise UsageError(f"the last layer, {name!r}, does not depend on the first; are they the wrong way round?")
    return results[-1:]


def _with_whole_variables(ops: Sequence[Op], kept: set[Op], allowed: set[Op]) -> list[Op]:
    """A variable stays state if `allowed` ops compute all that is written to it. Otherwise its value is an input."""
    accesses: dict[str, list[Op]] = {}
    for op in ops:
        if op.name in ACCESSES:
            accesses.setdefault(op.attrs["name"], []).append(op)
    computed = set(ops).difference(*accesses.values())
    kept, allowed = kept & computed, allowed & computed
    pending = list(accesses.values())
    while needed := [group for group in pending if any(user in kept for op in group for user in _users(op))]:
        pending = [group for group in pending if group not in needed]
        for group in needed:
            written = [x for op in group for x in op.operands]
            if {x.producer for x in written} & computed <= allowed:
                kept |= {*group, *(behind(written) & allowed)}
    return [op for op in ops if op in kept]


def _users(op: Op) -> list[Op]:
    return [user for y in op.results for user in y.users]


def _downstream(ops: Sequence[Op], start: set[Op]) -> set[Op]:
    """`start`, and whatever depends on it."""
    found = set(start)
    for op in ops:
        if any(x.producer in found for x in reads_of(op)):
            found.add(op)
    return found


def values_of(module: Module, tensors: Sequence[Tensor], inputs: Arrays, **options: Any) -> Arrays:
    """What these tensors of the first function hold in a first call with `inputs`. `options` are the back end's."""
    if not tensors:
        return []
    function = module.functions[0]
    body, needed = function.ops, behind(tensors)
    end = max((position + 1 for position, op in enumerate(body) if op in needed), default=0)
    tapped = cut(module, body[:end], function.arguments, tensors)  # with the writes that come before them
    arguments = pick([function.signature], tuple(x.shape for x in inputs)).padded(inputs)
    entry = next(iter(Executable(compile_module(tapped, threads=1, **options), threads=1).signatures.values()))
    return [np.asarray(value) for value in results_of(entry, arguments)]
