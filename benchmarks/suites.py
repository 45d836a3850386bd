"""Latency over LiteRT's (XNNPACK) on the float and int8 suites, at one thread and at two."""

import argparse
import statistics

from benchmarks.common import CORPUS, SHARED, keras_model, print_table, scoreboard

KERAS_MODELS = {"float": ["mobilenet_v2", "resnet50"], "int8": ["mobilenet_v2_int8"]}
FIGURES = {"ms": "{:.3g}", "litert_ms": "{:.3g}", "ratio": "{:.2f}"}


def report(suite: str, thread_counts: list[int]) -> bool:
    """Whether every model was right, and so timed."""
    models = [keras_model(name) for name in KERAS_MODELS[suite]]
    models += [CORPUS / "models" / f"{name}.tflite" for name in (SHARED / f"suites/{suite}.txt").read_text().split()]
    boards = [scoreboard(models, threads) for threads in thread_counts]

    header = ["Model", "Verdict", "Compile, s"]
    for threads in thread_counts:
        header += [f"{threads} thread{'s' * (threads > 1)}, ms", "LiteRT, ms", "Ratio"]
    rows = []
    for name, first in boards[0].items():
        results = [board[name] for board in boards]
        figures = [form.format(each[key]) if key in each else "" for each in results for key, form in FIGURES.items()]
        verdicts = ", ".join(dict.fromkeys(each["verdict"] for each in results))
        rows.append([name, verdicts, first.get("compile_s", ""), *figures])
    ratios = [[row.get("ratio") for row in board.values()] for board in boards]
    for label, summary in (("geomean", statistics.geometric_mean), ("worst", max)):
        cells = [cell for column in ratios for cell in ("", "", f"**{summary(column):.2f}**" if all(column) else "")]
        rows.append([f"**{label}**", "", "", *cells])
    print_table(f"The {suite} suite", header, rows)
    return all(map(all, ratios))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=list(KERAS_MODELS), action="append", help="default: both")
    parser.add_argument("--threads", type=int, action="append", help="default: 1 and 2")
    args = parser.parse_args()
    complete = [report(suite, args.threads or [1, 2]) for suite in args.suite or KERAS_MODELS]
    return 0 if all(complete) else 1


if __name__ == "__main__":
    raise SystemExit(main())
