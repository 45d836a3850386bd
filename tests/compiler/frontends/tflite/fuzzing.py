"""Import damaged copies of the op tests' models. Anything but a module or a `tosakit.Error` is a fault.

python -m tests.compiler.frontends.tflite.fuzzing mutate COUNT [SEED]
python -m tests.compiler.frontends.tflite.fuzzing atheris FOLDER [LIBFUZZER FLAGS]
"""

import faulthandler
import random
import resource
import struct
import sys
import warnings
from collections import Counter
from pathlib import Path

import tosakit
from tests.compiler.frontends.tflite.harness import all_cases, graph_of

MEMORY_CAP = 4 << 30
SECONDS_FOR_ONE = 60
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


def outcome(data):
    try:
        tosakit.load(data)
    except tosakit.Error as error:
        return type(error).__name__
    return "imported"


def mutate(count, seed="0"):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    models, choose, outcomes = seeds(), random.Random(seed), Counter()
    for _ in range(int(count)):
        faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
        outcomes[outcome(mutated(choose.choice(models), choose))] += 1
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
    {"mutate": mutate, "atheris": guided}[sys.argv[1]](*sys.argv[2:])
