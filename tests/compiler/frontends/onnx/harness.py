"""Writing ONNX graphs as Python, and holding them to ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tosakit

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper

_names = (f"t{number}" for number in itertools.count())
_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    return _rng.integers(limits.min if low is None else low, high or limits.max, shape, dtype, endpoint=not high)


def _declared(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


class Graph:
    """`graph.Conv(x, weights, strides=[2, 2])` adds an op, and `graph.ms_Gelu(x)` one of ONNX Runtime's."""

    def __init__(self, opset=21):
        self.opset, self.arrays = opset, []
        self._inputs, self._nodes, self._weights = [], [], []

    def input(self, array, shape=None, name=None):
        self.arrays.append(array := np.asarray(array))
        self._inputs.append(_declared(name or next(_names), array, array.shape if shape is None else shape))
        return self._inputs[-1].name

    def __getattr__(self, kind):
        usual = "com.microsoft" if kind.startswith("ms_") else ""

        def add(*inputs, outputs=1, domain=usual, **attributes):
            names = [next(_names) for _ in range(outputs)]
            operands = list(map(self._named, inputs))
            self._nodes.append(helper.make_node(kind.removeprefix("ms_"), operands, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def _named(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        is_python_float = array.dtype == np.float64 and not isinstance(operand, np.ndarray | np.generic)
        self._weights.append(
            onnx.numpy_helper.from_array(array.astype("f4") if is_python_float else array, next(_names))
        )
        return self._weights[-1].name

    def graph(self, *outputs):
        names = [name for each in outputs for name in (each if isinstance(each, list) else [each])]
        results = [onnx.ValueInfoProto(name=name) for name in names]
        return helper.make_graph(self._nodes, "graph", self._inputs, results, self._weights)

    def model(self, *outputs, functions=()):
        opsets = [helper.make_opsetid(*each) for each in (("", self.opset), ("com.microsoft", 1), ("mine", 1))]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=functions)


def body(build, *dtypes):
    """A subgraph, from a function of its `Graph` and its inputs."""
    inner = Graph()
    for dtype in dtypes:
        inner._inputs.append(_declared(next(_names), np.zeros((), dtype), None if np.dtype(dtype).kind == "f" else []))
    return inner.graph(*map(inner.Identity, build(inner, *(each.name for each in inner._inputs))))


def in_onnx_runtime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {each.name: np.asarray(x) for each, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_agrees(model, *calls, steps=0, tolerance=2e-5, **options):
    """Integers may be `steps` apart, and floats a share of their extent. Returns the executable."""
    examples = None if "sizes" in options or "input_shapes" in options else tuple(calls[0])
    executable = tosakit.compile(tosakit.load(model, examples, **options), threads=1)
    producers = {name: node.op_type for node in model.graph.node for name in node.output}
    for arrays in calls:
        got, faults = executable(*arrays), []
        results = zip(got if isinstance(got, tuple) else [got], in_onnx_runtime(model, arrays), strict=True)
        for place, (ours, theirs) in enumerate(results):
            label = f"output {place}, of {producers.get(model.graph.output[place].name)}"
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                faults.append(f"{label}: {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
            elif not np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f"):
                error = np.abs(ours.astype(object) - theirs.astype(object)).astype(float).max()
                if not error <= (tolerance * np.abs(theirs).max() if ours.dtype.kind == "f" else steps):
                    faults.append(f"{label}: off by {error}")
        assert not faults, "\n".join(faults)
    return executable
