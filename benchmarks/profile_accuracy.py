"""How much of the latency a profile's rows account for, at one thread. Takes the models' names."""

import sys

import tosakit
from benchmarks.common import keras_model, print_table


def row(name: str, backend: str) -> list[object]:
    module = tosakit.load(keras_model(name))
    profile = tosakit.profile(module, backend=backend, threads=1)
    latency = tosakit.benchmark(module, backend=backend, threads=1).compiled.median
    spent = sum(row.seconds for row in profile.rows)
    return [name, backend, f"{spent * 1e3:.3g}", f"{spent / profile.seconds:.0%}", f"{spent / latency:.0%}"]


def main() -> None:
    names = sys.argv[1:] or ["mobilenet_v2", "mobilenet_v2_int8", "resnet50"]
    header = ["Model", "Back end", "Sum of the rows, ms", "Of the profiled call", "Of the latency in bench"]
    print_table("Profiles", header, [row(name, backend) for name in names for backend in ("tuned", "iree")])


if __name__ == "__main__":
    main()
