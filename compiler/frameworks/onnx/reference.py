"""An ONNX model run by ONNX Runtime."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tosakit.compiler.frameworks.onnx.inputs import inputs_of
from tosakit.compiler.frameworks.onnx.reading import Model, messages, text
from tosakit.runtime.base.errors import UnsupportedError

_ROUNDING_OPS = ("Quantize", "QLinear", "QGemm", "QAttention")
_NUDGE = 2e-5


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise UnsupportedError(
            'ONNX Runtime is missing; in your clone of tosakit, run: pip install ".[onnx]"'
        ) from None
    except Exception as error:  # its errors have no common base
        raise UnsupportedError(f"ONNX Runtime cannot run the model: {textwrap.shorten(str(error), 400)}") from None


class OnnxReference:
    """The `optimized` graph is for timing. Its fusions change the rounding, and hide the inner tensors."""

    name = "ONNX Runtime"

    def __init__(self, source: Any, *, optimized: bool = False, threads: int = 1) -> None:
        self._model, self._optimized, self._threads = Model.read(source), optimized, threads
        self._model.external_files()  # which refuses any outside the model's folder
        self._inputs = list(inputs_of(self._model.proto.graph))
        kinds = {text(each.op_type) for each in messages(self._model.proto) if isinstance(each, onnx.NodeProto)}
        self.quantizes = any(word in kind for kind in kinds for word in _ROUNDING_OPS)
        self._draws = any(kind.startswith(("Random", "Bernoulli", "Multinomial")) for kind in kinds)
        self._doubles: list[str] = []  # the inputs to widen
        self._proto, self._session = self._model.proto, self._start(self._model.proto)

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        outputs = self._run(self._session, arrays)
        if self._draws and not self._optimized:
            again = self._run(self._session, arrays)
            if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, again, strict=True)):
                raise UnsupportedError(
                    "the model's result is random, and ONNX Runtime draws other numbers than tosakit; "
                    "give inputs that scale the noise to zero, or make the noise an input"
                )
        return outputs

    def reset(self) -> None:
        """ONNX has no state."""

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """A key is a tensor's name."""
        tapped = self._model.whole(self._proto)
        del tapped.graph.output[:]
        tapped.graph.output.extend(onnx.ValueInfoProto(name=key) for key in keys)
        return dict(zip(keys, self._run(self._start(tapped), arrays), strict=True)) if keys else {}

    def nudged(self) -> OnnxReference:
        """With an error like float32's in what it quantizes, which shows how far a right program may stray.

        One value that rounds to the other step moves many in the next layer, and so on.
        """
        proto = self._model.whole(self._proto)
        del proto.graph.node[:]
        for place, node in enumerate(self._model.proto.graph.node):
            noise, moved = f"tosakit.noise{place}", f"tosakit.moved{place}"
            if is_rounding := node.op_type.startswith(("Quantize", "DynamicQuantize")):
                factors: dict[str, Any] = {"low": 1 - _NUDGE, "high": 1 + _NUDGE, "seed": float(place)}
                proto.graph.node.append(onnx.helper.make_node("RandomUniformLike", node.input[:1], [noise], **factors))
                proto.graph.node.append(onnx.helper.make_node("Mul", [node.input[0], noise], [moved]))
            proto.graph.node.append(node)
            if is_rounding:
                proto.graph.node[-1].input[0] = moved
        return self._of(proto)

    def in_float64(self) -> OnnxReference:
        """Refused where ONNX Runtime has no such kernel, as for a convolution."""
        proto, single, double = self._model.whole(self._proto), onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
        for each in list(messages(proto)):
            if isinstance(each, onnx.TensorProto) and each.data_type == single:
                each.CopyFrom(onnx.numpy_helper.from_array(self._model.array(each).astype(np.float64), each.name))
            elif isinstance(each, onnx.TypeProto.Tensor) and each.elem_type == single:
                each.elem_type = double
            elif isinstance(each, onnx.AttributeProto) and each.name in ("to", "dtype") and each.i == single:
                each.i = double
        wide = self._of(proto)
        wide._doubles = [name for name, x in inputs_of(proto.graph).items() if x.tensor_type.elem_type == double]
        return wide

    def _of(self, proto: onnx.ModelProto) -> OnnxReference:
        other = copy.copy(self)
        other._proto, other._session, other._draws = proto, self._start(proto), False
        return other

    def _start(self, proto: onnx.ModelProto) -> Any:
        with _refusing():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = self._threads, 4
            if not self._optimized:
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2's int8 products saturate
            source = self._model.path if self._model.path and proto is self._model.proto else proto.SerializeToString()
            return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)

    def _run(self, session: Any, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        with _refusing():
            feed = dict(zip(self._inputs, map(np.asarray, arrays), strict=True))
            feed |= {name: feed[name].astype(np.float64) for name in self._doubles}
            outputs = session.run(None, feed)
        return [array for output in outputs for array in (output if isinstance(output, list) else [output])]
