"""Import damaged copies of the op tests' models. Anything but a module or a `tosakit.Error` is a fault.

python -m tests.compiler.frontends.tflite.fuzzing mutate COUNT [SEED]
python -m tests.compiler.frontends.tflite.fuzzing misfit COUNT [SEED]
python -m tests.compiler.frontends.tflite.fuzzing atheris FOLDER [LIBFUZZER FLAGS]
"""

import faulthandler
import random
import resource
import struct
import sys
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import all_cases, graph_of
from tosakit.compiler.tosa.core import module as tosa_module

MEMORY_CAP = 4 << 30
SECONDS_FOR_ONE = 60
TYPES = [code for name, code in vars(schema.TensorType).items() if name.isupper()]
WORDS = [0, 1, 2, 3, 4, 5, 8, 9, 17, 127, 255, 256, 2**16, 2**24, 2**31 - 1, -1, -2, -(2**31), 0x7FC00000, 0x7F800000]


def seeds():
    """The small ones, in which most bytes are structure."""
    models = (graph_of(case)[0].to_bytes() for case in all_cases())
    return [model for model in models if len(model) < 4096]


def mutated(model, choose):
    data = bytearray(model)
    for _ in range(choose.choice([1, 1, 2, 4])):
        at = choose.randrange(8, len(data) - 4)
        match choose.randrange(8):
            case 0:
                data[at] ^= 1 << choose.randrange(8)
            case 1:
                data[at] = choose.randrange(256)
            case 2:
                return bytes(data[:at])
            case _:
                struct.pack_into("<i", data, at & ~3, choose.choice(WORDS))
    return bytes(data)


def misfitting(model, choose):
    """A sound flatbuffer in which one op has other inputs, outputs, shapes, types or options than it should."""
    root = schema.ModelT.InitFromPackedBuf(bytearray(model))
    graph = choose.choice([graph for graph in root.subgraphs if graph.operators] or root.subgraphs)
    if not graph.operators:
        return model
    op = choose.choice(graph.operators)
    tensor = graph.tensors[choose.choice([index for index in (*op.inputs, *op.outputs) if index >= 0] or [0])]
    data, options = root.buffers[tensor.buffer].data, op.builtinOptions or op.builtinOptions2

    def edited(values, choices):
        values = [] if values is None else list(values)
        at = choose.randrange(len(values) + 1)
        values[at : at + choose.randrange(2)] = [choose.choice(choices)] * choose.randrange(2)
        return values

    match choose.randrange(9):
        case 0:
            op.inputs = edited(op.inputs, range(-1, len(graph.tensors)))
        case 1:
            op.outputs = edited(op.outputs, range(len(graph.tensors)))
        case 2 | 3:
            tensor.shape, tensor.quantization = (
                edited(tensor.shape, range(4)),
                choose.choice([tensor.quantization] * 5 + [None]),
            )
            root.buffers[tensor.buffer].data = None if data is None else np.tile(data, 8)
        case 4:
            tensor.shape = list(tensor.shape)[: choose.randrange(2)]
        case 5:
            tensor.type = choose.choice(TYPES)
            root.buffers[tensor.buffer].data = None if data is None else np.tile(data, 8)
        case 6 if data is not None and len(data) % 4 == 0:
            data.view(np.int32)[choose.randrange(len(data) // 4)] = choose.choice(WORDS)
        case 7:
            op.builtinOptions, op.builtinOptions2, op.customOptions = None, None, None
            op.builtinOptionsType = op.builtinOptions2Type = 0
        case _ if options and vars(options):
            field, value = choose.choice(list(vars(options).items()))
            if isinstance(value, np.ndarray) and value.dtype.kind == "i":
                setattr(options, field, edited(value, range(-1, 5)))
            elif isinstance(value, int | float):
                setattr(options, field, type(value)(choose.choice([-1, 0, 1, 2, 3, 7, 100])))
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def outcome(data):
    try:
        tosakit.load(data)
    except tosakit.Error as error:
        return type(error).__name__
    return "imported"


def fuzz(damage, count, seed="0"):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    tosa_module.new_context = cache(tosa_module.new_context)  # most of a small import's time
    models, choose, outcomes = seeds(), random.Random(seed), Counter()
    for _ in range(int(count)):
        faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
        outcomes[outcome(damage(choose.choice(models), choose))] += 1
    print(dict(outcomes))


def guided(folder, *flags):
    import atheris

    Path(folder).mkdir(exist_ok=True)
    for number, model in enumerate(seeds()):
        Path(folder, f"seed{number}").write_bytes(model)
    for name, module in list(sys.modules.items()):
        if name.startswith("tosakit.compiler.frontends.tflite"):
            owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
            for function in (value for owner in owners for value in vars(owner).values()):
                if hasattr(function, "__code__") and function.__module__ == name:
                    atheris.instrument_func(function)
    atheris.Setup([sys.argv[0], folder, *flags], outcome)
    atheris.Fuzz()


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    {"mutate": partial(fuzz, mutated), "misfit": partial(fuzz, misfitting), "atheris": guided}[sys.argv[1]](
        *sys.argv[2:]
    )
