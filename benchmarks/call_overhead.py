"""What a call from Python costs where the arithmetic is next to nothing: a one-layer MLP, and one row of a state."""

import functools

import numpy as np

import tosakit
from benchmarks.common import keras_model, print_table, race
from tosakit.compiler import tosa
from tosakit.measuring.timing import interleave
from tosakit.runtime.abi.signature import TensorSpec

ROW, POSITION = np.ones((1, 1, 256), np.float32), np.int32([[7]])
STATE_ROWS = (256, 32768)


def row_writer(rows: int) -> tosakit.Executable:
    module = tosakit.Module()
    state = module.variable("rows", np.broadcast_to(np.float32(0), (1, rows, ROW.size)))
    with module.function(
        "main", [TensorSpec("row", ROW.shape, ROW.dtype), TensorSpec("at", (1, 1), POSITION.dtype)]
    ) as f:
        row, position = f.arguments
        state.write(written := tosa.scatter(state.read(), position, row))
        f.returns([tosa.gather(written, position)])
    return tosakit.compile(module, threads=1)


def main() -> None:
    row = race(keras_model("one_layer_mlp"), threads=1)
    if "ratio" not in row:
        raise SystemExit(f"the one-layer MLP was not timed: {row}")
    cells = ["one_layer_mlp", f"{row['ms'] * 1e3:.1f}", f"{row['other_ms'] * 1e3:.1f}", f"{row['ratio']:.2f}"]
    print_table("One call", ["Model", "tosakit, µs", "LiteRT, µs", "Ratio"], [cells])
    timings = interleave([functools.partial(row_writer(rows), ROW, POSITION) for rows in STATE_ROWS])
    sizes = (f"{rows * ROW.nbytes / 1e6:.2g}" for rows in STATE_ROWS)
    table = zip(sizes, (f"{timing.median * 1e6:.1f}" for timing in timings), strict=True)
    print_table("Writing one row of a state", ["State, MB", "µs"], table)


if __name__ == "__main__":
    main()
