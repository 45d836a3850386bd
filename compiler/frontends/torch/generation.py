"""The functions of a model that generates text, built around its traced programs.

A call of any length is a loop over blocks of tokens, so its time and memory follow the text on every back end.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.torch.generation import Generator, Programs, calls
from tosakit.compiler.frameworks.torch.generation.attention import is_attention
from tosakit.compiler.frameworks.torch.generation.layout import POSITION, SLOTS_AT_ONCE, SOURCE_LENGTH
from tosakit.compiler.frameworks.torch.generation.programs import AHEAD
from tosakit.compiler.frameworks.torch.models import Shapes
from tosakit.compiler.frameworks.torch.operators import past_the_context
from tosakit.compiler.frameworks.torch.program import Program, quiet
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.tidying import tidy
from tosakit.compiler.frontends.torch.importer import Steps
from tosakit.compiler.frontends.torch.values import spec_of, stored
from tosakit.compiler.tosa import Block, Origin, Tensor, Variable, lengths
from tosakit.compiler.tosa.core import merge, sizes
from tosakit.compiler.tosa.core.filled import Filled, declare_filled
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UsageError

_TEXT = "text"


def import_generator(generator: Generator, options: ImportOptions, shapes: Sequence[Shapes]) -> Module:
    """With a function for each of `shapes` or for a given shape, and else one for a token and one for any number."""
    if shapes and (generator.has_encoder or options.sequences > 1):
        raise UsageError("an encoder-decoder, or several sequences, take any number of tokens; leave sizes out")
    name, sequences = generator.tokens_name, max(options.sequences, len(generator.tokens))
    counts = [each[name][1] for each in shapes]
    if name in options.input_shapes or (options.example_inputs is not None and not generator.has_encoder):
        counts = counts or [generator.tokens.shape[1]]
    if any(each[name][0] != sequences for each in shapes) or max(counts, default=1) > generator.context:
        raise UsageError(f"with context={generator.context}, sizes are numbers of tokens, up to {generator.context}")
    rereads = any(x.rereads for x in generator.frequencies)
    padded = not counts or rereads
    programs = Programs(generator, sequences, max(counts or [1]), padded=padded, weightless=options.weightless)
    if options.signature == "decode":
        programs.start_from_the_example()
    builder = _Builder(generator, programs, options.logits_to_keep)
    if generator.signature == "encode":
        builder.add_encode()
    if options.signature != "encode":
        for count in counts or [1, sizes.named("tokens", generator.context)][: generator.context]:
            builder.add_decode(count)
        if sequences > 1:
            builder.add_reorder()
    builder.module.verify()
    return builder.module


class _Builder:
    def __init__(self, generator: Generator, programs: Programs, logits_to_keep: int) -> None:
        self.module, self._generator, self._programs, self._layout = Module(), generator, programs, programs.layout
        self._context, self._keeps_one = generator.context, logits_to_keep == 1
        self._most_kept = min(logits_to_keep or self._context, self._context)
        self._limits = sorted({x.limit for x in generator.frequencies if x.rereads})
        self._blocks: list[Program] = []
        initial = {name: stored(value).numpy() for name, value in self._layout.state.items()}
        if self._limits:
            initial[_TEXT] = np.zeros((self._layout.sequences, self._context), np.int32)
        self._variables = {name: self.module.variable(name, value) for name, value in initial.items()}
        for name, counter in (self._layout.counters | ({_TEXT: POSITION} if self._limits else {})).items():
            declare_filled(self.module, self._variables[name].name, Filled(1, self._variables[counter].name))

    def add_encode(self) -> None:
        """It starts a new text. The old one is cleared, since a weight of zero would not hide a NaN in it."""
        generator, program = self._generator, self._programs.encoder
        spec, slots = (
            spec_of(generator.source_name, generator.source),
            self._variables[self._layout.of_source[0]].shape[1],
        )
        length = sizes.named("source", slots) if generator.reads_text and slots > 1 else slots
        with self._function("encode", spec, (1, length) if generator.reads_text else spec.shape) as function:
            source, count = lengths.stored(function.arguments[0]), _count(length)
            source = lengths.masked(source, 1, count, 0) if generator.reads_text else source
            encoded = self._run(program, source, {SOURCE_LENGTH: count})
            self._variables[SOURCE_LENGTH].write(count)
            self._clear([POSITION, *self._layout.of_text])
            function.returns([encoded[:, :length]], [TensorSpec("encoded", encoded.shape, encoded.dtype)])

    def add_decode(self, count: int) -> None:
        generator, bound = self._generator, sizes.high(count)
        spec = TensorSpec(generator.tokens_name, (self._layout.sequences, bound), stored(generator.tokens).dtype)
        with self._function("decode" if generator.has_encoder else "main", spec, (spec.shape[0], count)) as function:
            (ids,), position = function.arguments, self._variables[POSITION].read()
            if generator.has_encoder:
                has_source = self._variables[SOURCE_LENGTH].read() > 0
                position = checks.require(has_source, position, 'there is no source yet; call "encode" first')
            # Every write of state depends on the checks, so a call that fails them changes nothing.
            fits = position <= self._context - _count(count)
            position = checks.require(fits, position, past_the_context(self._context))
            if sizes.varies(count) or self._limits or (bound > 1 and self._layout.is_recurrent):
                with Origin(calls.embedding_layer(generator.model), "aten.embedding", 0).location():
                    checks.within(ids, 0, calls.vocabulary(generator.model) - 1)
                logits = self._read_in_blocks(lengths.stored(ids), _count(count), position)
            else:
                logits = self._run(self._programs.exact(bound, min(bound, self._most_kept)), ids, {POSITION: position})
            shape = (logits.shape[0], logits.shape[2]) if self._keeps_one else logits.shape
            logits = logits.reshape(shape) if self._keeps_one else logits[:, : sizes.minimum(count, logits.shape[1])]
            function.returns([logits], [TensorSpec("logits", shape, logits.dtype)])

    def add_reorder(self) -> None:
        """Sequence i becomes a copy of sequence `order[i]`."""
        sequences, caches = self._layout.sequences, defaultdict[int, list[Variable]](list)
        spec = TensorSpec("order", (sequences,), np.dtype(np.int64))
        with self._function("reorder", spec, spec.shape) as function, Origin("", "reorder", 0).location():
            order = checks.positions(function.arguments[0], sequences)
            for name in (*self._layout.of_text, *[_TEXT] * bool(self._limits)):
                variable = self._variables[name]
                if name in self._layout.counters:
                    caches[variable.shape[1]].append(variable)
                else:
                    variable.write(_in_order(variable.read(), order))
            length = self._variables[POSITION].read()
            for slots, variables in caches.items():
                _reorder_slots(variables, order, tosa.minimum(length, slots))
            function.returns([length], [TensorSpec("length", (1,), np.dtype(np.int32))])

    @contextmanager
    def _function(self, name: str, spec: TensorSpec, shape: tuple[int, ...]) -> Iterator[Function]:
        varying = {spec.name: shape} if sizes.varies(*shape) else None
        with self.module.function(name, [spec], varying) as function, torch.no_grad(), quiet():
            yield function
        for block in [*(op.regions[1] for op in function.ops if op.name == "tosa.while_loop"), function]:
            tidy(block)
        if varying and name != "encode" and function.symbol != "main":  # which C and JavaScript call it by
            merge.rename(self.module, function, f"{name}_tokens")

    def _run(self, program: Program, x: Tensor, given: Mapping[str, Tensor]) -> Tensor:
        """On the variables, but for those that are `given`."""
        steps, examples = Steps(program), {x.name: x.value for x in program.arguments if x.kind != "parameter"}
        read = {
            name: self._variables[name].read() for name in examples if name in self._variables and name not in given
        }
        state = {name: steps.interpreter.traced(tensor, examples[name]) for name, tensor in {**read, **given}.items()}
        y, *updates = steps.run([steps.interpreter.traced(x, program.arguments[0].value)], state)
        _join_attention(program)
        for name, value in zip(program.updated, updates, strict=True):
            self._variables[name].write(stored(value))
        return stored(y)

    def _clear(self, names: Sequence[str]) -> None:
        for variable in map(self._variables.__getitem__, names):
            variable.write(tosa.full(variable.shape, 0, variable.dtype))

    def _read_in_blocks(self, ids: Tensor, count: Tensor, position: Tensor) -> Tensor:
        """The logits of the last tokens, from the first row on."""
        self._blocks = self._blocks or [self._programs.block(all_logits=not self._keeps_one)]
        programs, kept = self._blocks, min(self._most_kept, ids.shape[1])
        text, start, end = ids, position - position, count
        if self._limits:
            (text, start), end = self._with_earlier_text(ids, count, position), position + count
        if self._limits and ids.shape[1] == 1:  # which is mostly one token, and once the whole text
            programs = [*programs, self._programs.exact(1, 1)]
        sequences, margin = self._layout.sequences, 0 if self._keeps_one else self._tokens_of(programs[0])
        logits = tosa.full((sequences, kept + 2 * margin, self._programs.logits), 0, np.float32)
        carried = [start, end, end - tosa.minimum(count, kept), text, logits]
        for program, left in zip(programs, range(len(programs) - 1, -1, -1), strict=True):
            carried = self._loop(program, left, margin, carried)
        return carried[-1][:, margin : margin + kept]

    def _loop(self, program: Program, left: int, margin: int, carried: Sequence[Tensor]) -> list[Tensor]:
        """Until only `left` tokens are unread. Logits that are not wanted land in the `margin` at either end."""
        tokens = self._tokens_of(program)

        def body(start: Tensor, end: Tensor, first_kept: Tensor, text: Tensor, logits: Tensor) -> list[Tensor]:
            ids = tosa.take(text, start + np.arange(tokens), 1).astype(stored(program.arguments[0].value).dtype)
            y = self._run(program, ids, {AHEAD: end - start})
            count = tosa.minimum(end - start, tokens)
            if margin:
                rows = tosa.maximum(start - first_kept + margin, 0) + np.arange(tokens)
                y = tosa.scatter(logits, tosa.broadcast_to(rows, y.shape[:2]), lengths.masked(y, 1, count, 0))
            return [start + count, end, first_kept, text, y]

        return tosa.while_loop(lambda start, end, *others: start + left < end, body, carried)

    def _with_earlier_text(self, ids: Tensor, count: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The whole text, and where to read it from: its start, if it now needs other rotary frequencies."""
        offsets = np.arange(self._context, dtype=np.int32) - position
        new = tosa.take(ids, offsets, 1).astype(np.int32)
        text = tosa.select(((offsets >= 0) & (offsets < count)).reshape(1, -1), new, self._variables[_TEXT].read())
        limits = np.array(self._limits, np.int32)
        starts_over = tosa.reduce_any((position <= limits) & (position + count > limits), 0)
        start = tosa.select(starts_over, 0, position)
        for name in (name for name in self._layout.of_text if name not in self._layout.counters):
            old = self._variables[name].read()
            self._variables[name].write(tosa.select(starts_over.reshape([1] * old.rank), 0, old))
        self._variables[_TEXT].write(text)
        self._variables[POSITION].write(start)
        return text, start

    @staticmethod
    def _tokens_of(program: Program) -> int:
        return int(program.arguments[0].value.shape[1])


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return tosa.take(x.reshape(order.size, -1), order).reshape(x.shape)


def _reorder_slots(caches: Sequence[Variable], order: Tensor, filled: Tensor) -> None:
    """A few at a time, in place. The caches have equally many, and none may be moved twice."""
    step = math.gcd(caches[0].shape[1], SLOTS_AT_ONCE)

    def body(start: Tensor, end: Tensor, order: Tensor) -> list[Tensor]:
        for cache in caches:
            old, slots = cache.read(), tosa.broadcast_to(start + np.arange(step), (cache.shape[0], step))
            cache.write(tosa.scatter(old, slots, _in_order(tosa.gather(old, slots), order)))
        return [start + step, end, order]

    tosa.while_loop(lambda start, end, order: start < end, body, [filled - filled, filled, order])


def _join_attention(program: Program) -> None:
    """A layer's attention is one kernel, so its ops get one origin, and `cost` counts no traffic between them."""
    inside = {index for index, node in enumerate(program.graph.graph.nodes) if is_attention(node)}
    origins: dict[str, Origin] = {}
    for op in Block(ir.InsertionPoint.current.block).ops:
        if (origin := op.origin).index in inside:
            op.mlir.location = origins.setdefault(origin.layer, replace(origin, op="attention")).location()


def _count(size: Any) -> Tensor:
    return lengths.computed(tosa.const([size], np.int32))
