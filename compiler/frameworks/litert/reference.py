"""A .tflite run by LiteRT's interpreter."""

from __future__ import annotations

import copy
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from tosakit.compiler.frameworks.keras.framework import quiet
from tosakit.compiler.frameworks.litert.batches import built_in_batch
from tosakit.compiler.frameworks.litert.channel_scales import with_channel_scales_heeded
from tosakit.compiler.frameworks.litert.float64 import Float64Run
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}
# The reference kernel of an 8-bit softmax aborts the process once a row's exponentials add up to this.
_FATAL_SOFTMAX_SUM = 512
_CHILD = """
import pickle, sys
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
function, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(function(*arguments), sys.stdout.buffer)
"""


def _in_child(function: Callable[..., Any], *arguments: Any) -> subprocess.CompletedProcess[bytes]:
    """LiteRT's kernels abort on much that they do not expect, and the death of a child is only an error here."""
    command = [sys.executable, "-P", "-c", _CHILD]
    return subprocess.run(command, input=pickle.dumps((function, arguments)), capture_output=True)


def run_apart(model_bytes: bytes, calls: Sequence[Sequence[NDArray[Any]]]) -> list[list[NDArray[Any]]]:
    """The outputs of each call in turn, on the optimized kernels, in another process."""
    done = _in_child(_run_calls, model_bytes, calls)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].partition(": ")[2]
        raise UnsupportedError(last if done.returncode > 0 else "LiteRT aborts on the model")
    return list(pickle.loads(done.stdout))


def _run_calls(model_bytes: bytes, calls: Sequence[Sequence[NDArray[Any]]]) -> list[list[NDArray[Any]]]:
    reference = LiteRTReference(model_bytes, kernels="optimized")
    return [reference(*arrays) for arrays in calls]


def _may_abort(root: Any) -> bool:
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            if operator.BuiltinOptionsType() == schema.BuiltinOptions.SoftmaxOptions:
                x = graph.Tensors(operator.Inputs(0))
                row = x.Shape(x.ShapeLength() - 1) if x.ShapeLength() else 0
                if x.Type() in (schema.TensorType.INT8, schema.TensorType.UINT8) and row >= _FATAL_SOFTMAX_SUM:
                    return True
    return False


class LiteRTReference:
    """Inputs and outputs are in the order of the subgraph: the signature's, or else the first."""

    def __init__(
        self,
        model_bytes: bytes,
        *,
        kernels: str = "reference",
        threads: int = 1,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        signature: str | None = None,
    ) -> None:
        if kernels not in _RESOLVERS:
            raise UsageError(f"LiteRT has no {kernels!r} kernels; choose from {', '.join(_RESOLVERS)}")
        self.name = f"LiteRT ({kernels} kernels)"
        self._model = with_channel_scales_heeded(bytes(model_bytes))
        self._settings = {"num_threads": threads, "experimental_op_resolver_type": _RESOLVERS[kernels]}
        root = schema.Model.GetRootAs(self._model, 0)
        signatures = [
            schema.SignatureDefT.InitFromObj(root.SignatureDefs(i)) for i in range(root.SignatureDefsLength())
        ]
        named = [entry for entry in signatures if signature is not None and entry.signatureKey == signature.encode()]
        if not named and signature not in (None, "main"):
            raise UsageError(f"the model has no signature {signature!r}")
        self._subgraph = named[0].subgraphIndex if named else 0
        graph = root.Subgraphs(self._subgraph)
        self._inputs = [graph.Inputs(i) for i in range(graph.InputsLength())]
        self._outputs = [graph.Outputs(i) for i in range(graph.OutputsLength())]
        names = [(graph.Tensors(index).Name(), index) for index in self._inputs]
        for entry in named or [entry for entry in signatures if entry.subgraphIndex == 0][:1]:
            names += [(alias.name, alias.tensorIndex) for alias in entry.inputs or []]
        indices = {(name or b"").decode(errors="replace"): index for name, index in names}
        self._input_shapes = {indices[name]: shape for name, shape in (input_shapes or {}).items() if name in indices}
        self._batch = built_in_batch(self._model, self._subgraph, self._input_shapes)
        for index in self._batch.tensors if self._batch else ():
            self._input_shapes[index] = (1, *self._input_shapes[index][1:])
        self._is_float64 = False
        self._needs_rehearsal = kernels == "reference" and _may_abort(root)
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_interpreter": None, "_needs_rehearsal": False}

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        found = self._run(self._interpreter, arrays, self._outputs)
        return [found[index] for index in self._outputs]

    def in_float64(self) -> LiteRTReference:
        """The same model with every float widened. It takes the same arrays."""
        wide = copy.copy(self)
        wide._is_float64 = True
        wide.reset()
        return wide

    def reset(self) -> None:
        """A new interpreter: resetting the old one would leave its resource variables as they are."""
        with quiet():  # XNNPACK announces itself on stderr
            self._interpreter = self._start()

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """A key is a tensor's index. The run starts from the initial state, and leaves the current one alone."""
        with quiet():  # it warns that keeping every tensor costs memory
            interpreter = self._start(experimental_preserve_all_tensors=True)
        return {str(index): y for index, y in self._run(interpreter, arrays, list(map(int, keys))).items()}

    def _run(self, interpreter: Any, arrays: Sequence[NDArray[Any]], wanted: Sequence[int]) -> dict[int, NDArray[Any]]:
        """A model that has a batch of 1 built in is run for one item after another."""
        if (batch := self._batch) is None:
            return self._run_once(interpreter, arrays, wanted)
        pairs = list(zip(self._inputs, arrays, strict=True))
        items = [
            self._run_once(interpreter, [x[i : i + 1] if index in batch.tensors else x for index, x in pairs], wanted)
            for i in range(batch.size)
        ]
        return {key: np.reshape([item[key] for item in items], batch.shape_of(y.shape)) for key, y in items[0].items()}

    def _run_once(
        self, interpreter: Any, arrays: Sequence[NDArray[Any]], wanted: Sequence[int]
    ) -> dict[int, NDArray[Any]]:
        if self._is_float64:
            known = interpreter.tensors(self._subgraph, arrays)
            return {index: known[index] for index in wanted if index in known}
        self._invoke(interpreter, arrays)
        found = {}
        for index in wanted:
            try:
                found[index] = interpreter.get_tensor(index, self._subgraph)
            except ValueError as error:  # a delegate may keep an inner tensor to itself
                if index in self._outputs:
                    raise self._cannot_run(error) from None
        return found

    def _start(self, **settings: Any) -> Any:
        if self._is_float64:
            return Float64Run(self._model, lambda model, arrays: LiteRTReference(model)(*arrays))
        try:
            interpreter = Interpreter(model_content=self._model, **self._settings, **settings)
            # The public methods reach only the first subgraph, or a signature's tensors by name.
            for index, shape in self._input_shapes.items():
                interpreter._interpreter.ResizeInputTensor(index, np.array(shape, np.int32), False, self._subgraph)
            interpreter._interpreter.AllocateTensors(self._subgraph)
        except (RuntimeError, ValueError) as error:
            raise self._cannot_run(error) from None
        return interpreter

    def _invoke(self, interpreter: Any, arrays: Sequence[NDArray[Any]]) -> None:
        if self._needs_rehearsal and _in_child(self._rehearse, arrays).returncode < 0:
            raise self._cannot_run("they abort on a quantized softmax over many similar values")
        try:
            for index, array in zip(self._inputs, arrays, strict=True):
                interpreter._interpreter.SetTensor(index, array, self._subgraph)
            interpreter._interpreter.Invoke(self._subgraph)
        except (RuntimeError, ValueError) as error:
            raise self._cannot_run(error) from None

    def _rehearse(self, arrays: Sequence[NDArray[Any]]) -> None:
        self._invoke(self._start(), arrays)

    def _cannot_run(self, error: Exception | str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} cannot run the model: {' '.join(str(error).split())}")
