"""How much of the latency a profile's rows account for, at one thread. Takes the models' names."""

import sys

import tosakit
from benchmarks.common import keras_model, print_table

TURNS = 3


def row(name: str, backend: str) -> list[object]:
    """The fastest of several turns each, since a machine's speed drifts between the two measurements."""
    module, options = tosakit.load(keras_model(name)), {"backend": backend, "threads": 1}
    turns = [(tosakit.profile(module, **options), tosakit.benchmark(module, **options)) for _ in range(TURNS)]
    profile = min((profile for profile, _ in turns), key=lambda profile: profile.seconds)
    latency = min(timing.compiled.median for _, timing in turns)
    spent = sum(row.seconds for row in profile.rows)
    return [name, backend, f"{spent * 1e3:.3g}", f"{spent / profile.seconds:.0%}", f"{spent / latency:.0%}"]


def main() -> None:
    names = sys.argv[1:] or ["mobilenet_v2", "mobilenet_v2_int8", "resnet50"]
    header = ["Model", "Back end", "Sum of the rows, ms", "Of the profiled call", "Of the latency in bench"]
    print_table("Profiles", header, [*(row(name, "tuned") for name in names), row(names[0], "iree")])


if __name__ == "__main__":
    main()
