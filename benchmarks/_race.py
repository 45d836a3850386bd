"""One .tflite against other engines, in a process of its own: `python -m benchmarks._race MODEL THREADS [openvino]`."""

import functools
import json
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tosakit
from tosakit.measuring.timing import interleave
from tosakit.runtime.samples import random_inputs


def litert(model: str, threads: int, arrays: Sequence[np.ndarray]) -> Callable[[], object]:
    """With XNNPACK, and no more Python around it than a user's program needs."""
    interpreter = Interpreter(model, num_threads=threads)
    interpreter.allocate_tensors()
    feeds = [(each["index"], x) for each, x in zip(interpreter.get_input_details(), arrays, strict=True)]
    wanted = [each["index"] for each in interpreter.get_output_details()]

    def call() -> object:
        for feed in feeds:
            interpreter.set_tensor(*feed)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, wanted))

    return call


def openvino(model: str, threads: int, arrays: Sequence[np.ndarray]) -> Callable[[], object]:
    import openvino

    core = openvino.Core()
    core.set_property("CPU", {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"})
    network = core.read_model(model)
    network.reshape(dict(enumerate(list(x.shape) for x in arrays)))
    request = core.compile_model(network, "CPU", {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return functools.partial(request.infer, list(arrays), share_inputs=True, share_outputs=True)


def race(model: str, threads: int, with_openvino: bool) -> dict[str, object]:
    """The ratio is to the fastest other engine. A model that is not right is not timed."""
    started = time.perf_counter()
    try:
        executable = tosakit.compile(model, threads=threads)
        row: dict[str, object] = {"compile_s": time.perf_counter() - started}
        row["verdict"] = tosakit.verify(model, executable=executable).verdict
    except tosakit.Error:
        return {"verdict": "not comparable"}
    arrays, rivals = random_inputs(executable), []
    for engine in [litert, openvino][: 1 + with_openvino]:
        try:
            rival = engine(model, threads, arrays)
            rival()
            rivals.append(rival)
        except RuntimeError:  # it cannot run this model
            continue
    if row["verdict"] == "differs" or not rivals:
        return row
    ours, *others = interleave([lambda: executable(*arrays), *rivals])
    fastest = min(others, key=lambda timing: timing.median)
    return row | {"ms": ours.median * 1e3, "other_ms": fastest.median * 1e3, "ratio": ours.ratio_to(fastest)}


if __name__ == "__main__":
    print(json.dumps(race(sys.argv[1], int(sys.argv[2]), "openvino" in sys.argv[3:])))
