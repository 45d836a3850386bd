"""Table-driven op tests: many cases share one model and one compile, and each is compared with LiteRT."""

import importlib
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.flatbuffer import Const, Graph, Input, Output, State, as_array
from tosakit.compiler.backend import compile_module
from tosakit.compiler.frameworks.litert.reference import LiteRTReference
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.tflite import import_model
from tosakit.runtime.base.errors import Error
from tosakit.runtime.executable import Executable

__all__ = ["Case", "Const", "FoldedSuite", "Graph", "Input", "Output", "State", "Suite", "load", "rand", "refusal"]

_CALLS = 2  # so that state counts
_SUITES = []


def rand(shape, dtype="float32", low=None, high=None, seed=0):
    """Seeded values: floats in [-2, 2], narrow integers over their whole range, wide ones in [-100, 100]."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng(zlib.crc32(repr((shape, dtype.name, low, high, seed)).encode()))
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "f":
        return np.asarray(random.uniform(-2 if low is None else low, 2 if high is None else high, shape), dtype)
    limits = np.iinfo(dtype)
    least, most = (limits.min, limits.max) if dtype.itemsize <= 2 else (max(limits.min, -100), 100)
    low, high = least if low is None else low, most if high is None else high
    return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))


def load(model, **options):
    return import_model(model if isinstance(model, bytes) else model.to_bytes(), ImportOptions(**options))


@dataclass
class Case:
    """One op. Without `outputs`, it has one that is typed and quantized like its first input.

    Integers must be equal, and floats within `tolerance` of the larger of 1 and their range.
    `expected` stands in for LiteRT where it has no kernel.
    """

    op: str
    inputs: list
    outputs: list | None = None
    options: Any = None
    tolerance: float = 1e-5
    version: int = 1
    intermediates: list = field(default_factory=list)
    custom_options: bytes | None = None
    expected: list | None = None

    def __call__(self, graph):
        first = self.inputs[0] if isinstance(self.inputs[0], Const) else Const(self.inputs[0])
        like_first = Output(as_array(first.value).dtype, first.scale, first.zero_point)
        extras = {"custom_options": self.custom_options, "intermediates": self.intermediates, "version": self.version}
        return graph.op(self.op, self.inputs, self.outputs or [like_first], self.options, **extras)


def graph_of(*cases):
    """A model of these cases, and how many outputs each has."""
    graph, counts = Graph(), []
    for case in cases:
        outputs = case(graph)
        graph.returns(*outputs)
        counts.append(len(outputs))
    return graph, counts


def refusal(case):
    """The message with which importing fails."""
    with pytest.raises(Error) as caught:
        load(case if isinstance(case, Graph | bytes) else graph_of(case)[0])
    return str(caught.value)


def assert_agree(got, expected, tolerance=1e-5):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    extent = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * extent)


def compiled(model, backend="tuned", **options):
    """A function from inputs to the list of outputs."""
    executable = Executable(compile_module(load(model, **options), backend=backend), threads=1)

    def call(*arrays):
        outputs = executable(*arrays)
        return [np.array(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]

    call.executable = executable
    return call


class Suite:
    """Use as `test_op = Suite(CASES).test`. A case is a `Case`, or a function that adds ops to a `Graph`."""

    def __init__(self, cases, kernels="reference", backend="tuned"):
        self.cases, self.kernels, self.backend = cases, kernels, backend
        _SUITES.append(self)

    @cached_property
    def _results(self):
        """By case, the outputs of each call. A case that does not import is left out, to fail alone."""
        names = [name for name, case in self.cases.items() if _imports(case)]
        graph, counts = graph_of(*(self.cases[name] for name in names))
        try:
            run = compiled(graph, self.backend)
            calls = [run(*graph.feeds) for _ in range(_CALLS)]
        except Exception as error:  # kept, or every case would compile again
            return error
        ends = np.cumsum(counts)
        return {
            name: [outputs[end - count : end] for outputs in calls]
            for name, count, end in zip(names, counts, ends, strict=True)
        }

    def check(self, name):
        case = self.cases[name]
        graph, _ = graph_of(case)
        if isinstance(self._results, Exception):
            raise self._results
        if name not in self._results:
            load(graph)
        known = getattr(case, "expected", None)
        reference = None if known else LiteRTReference(graph.to_bytes(), kernels=self.kernels)
        for outputs in self._results[name]:
            for got, expected in zip(outputs, known or reference(*graph.feeds), strict=True):
                assert_agree(got, as_array(expected), getattr(case, "tolerance", 1e-5))

    @property
    def test(self):
        @pytest.mark.parametrize("name", self.cases)
        def test(name):
            self.check(name)

        return test


class FoldedSuite(Suite):
    """Inputs become constants, so that the builder evaluates each lowering and nothing has to be compiled."""

    @cached_property
    def _results(self):
        return {name: [_folded(graph_of(case)[0])] for name, case in self.cases.items() if _imports(case)}


def all_cases():
    """Of every suite in this folder."""
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        importlib.import_module(f"{__package__}.{path.stem}")
    return [case for suite in _SUITES for case in suite.cases.values()]


def _folded(graph):
    for index, array in zip(graph.table.inputs, graph.feeds, strict=True):
        graph.table.tensors[index].buffer = len(graph.model.buffers)
        graph.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
    graph.table.inputs = []
    module = load(graph)
    (function,) = module.functions
    return [
        y.numpy().view(spec.dtype).copy() for y, spec in zip(function.results, function.signature.outputs, strict=True)
    ]


def _imports(case):
    try:
        load(graph_of(case)[0])
    except Error:
        return False
    return True
