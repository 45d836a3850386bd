"""The time and peak memory of `tosakit compile` with no cache, Python's start and IREE's process included."""

import statistics
import sys

from benchmarks.common import compile_cost, keras_model, print_table

RUNS = 3


def main() -> None:
    rows = []
    for name in sys.argv[1:] or ["mobilenet_v2", "mobilenet_v2_int8", "resnet50"]:
        model = keras_model(name)
        seconds, peaks = zip(*(compile_cost(model) for _ in range(RUNS)), strict=True)
        megabytes = (f"{size / 1e6:.0f}" for size in (model.stat().st_size, max(peaks)))
        rows.append([name, f"{statistics.median(seconds):.1f}", *megabytes])
    print_table(f"Compilation, median of {RUNS}", ["Model", "Seconds", "File, MB", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
