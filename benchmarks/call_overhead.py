"""What a call from Python costs: a one-layer MLP, whose arithmetic is next to nothing."""

from benchmarks.common import keras_model, print_table, scoreboard


def main() -> None:
    [row] = scoreboard([keras_model("one_layer_mlp")], threads=1).values()
    if "ratio" not in row:
        raise SystemExit(f"the one-layer MLP was not timed: {row}")
    cells = ["one_layer_mlp", f"{row['ms'] * 1e3:.1f}", f"{row['litert_ms'] * 1e3:.1f}", f"{row['ratio']:.2f}"]
    print_table("One call", ["Model", "tosakit, µs", "LiteRT, µs", "Ratio"], [cells])


if __name__ == "__main__":
    main()
