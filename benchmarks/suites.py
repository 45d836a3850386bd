"""Latency over LiteRT's (XNNPACK), on the .tflite files that are named, or else on the float and int8 suites."""

import argparse
import statistics
from pathlib import Path

from benchmarks.common import keras_model, print_table, published_models, race

# The models that are built here, and the published ones that join them where TOSAKIT_CORPUS has them.
SUITES = {
    "float": (
        "mobilenet_v2 resnet18 resnet50",
        "deeplabv3_f32 mobilenet_v1_025_f32 mlperf_vww_f32 mlperf_resnet_f32 mp_face_detection_short "
        "mp_face_detection_sparse mp_hand_landmark_lite mp_selfie_segmentation",
    ),
    "int8": (
        "mobilenet_v2_int8 resnet18_int8",
        "coral_mobilenet_v2_int8 coral_movenet_lightning coral_deeplabv3_dm05_uint8 ssd_mobilenet_v1_uint8 "
        "mlperf_vww_int8 mlperf_resnet_int8 mlperf_kws_int8 yamnet",
    ),
}
FIGURES = {"ms": "{:.3g}", "other_ms": "{:.3g}", "ratio": "{:.2f}"}


def report(title: str, models: list[Path], thread_counts: list[int], openvino: bool) -> bool:
    """Whether no model was wrong."""
    boards = [[race(model, threads, openvino) for model in models] for threads in thread_counts]
    header = ["Model", "Verdict", "Compile, s"]
    for threads in thread_counts:
        header += [
            f"{threads} thread{'s' * (threads > 1)}, ms",
            "Fastest other, ms" if openvino else "LiteRT, ms",
            "Ratio",
        ]
    rows = []
    for model, *results in zip(models, *boards, strict=True):
        figures = [form.format(each[key]) if key in each else "" for each in results for key, form in FIGURES.items()]
        verdicts = ", ".join(dict.fromkeys(each["verdict"] for each in results))
        rows.append([model.stem, verdicts, f"{results[0].get('compile_s', 0):.1f}", *figures])
    ratios = [[row["ratio"] for row in board if "ratio" in row] for board in boards]
    for label, summary in (("geomean", statistics.geometric_mean), ("worst", max)):
        cells = [cell for column in ratios for cell in ("", "", f"**{summary(column):.2f}**" if column else "")]
        rows.append([f"**{label}**", "", "", *cells])
    print_table(title, header, rows)
    return all(row["verdict"] != "differs" for board in boards for row in board)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="default: both")
    parser.add_argument("--threads", type=int, action="append", help="default: 1 and 2")
    parser.add_argument("--openvino", action="store_true", help="race OpenVINO too, which must be installed")
    args = parser.parse_args()
    groups = {"The models given": args.models} if args.models else {}
    for suite in [] if args.models else args.suite or SUITES:
        built, published = (names.split() for names in SUITES[suite])
        groups[f"The {suite} suite"] = [*map(keras_model, built), *published_models(published)]
    right = [report(title, models, args.threads or [1, 2], args.openvino) for title, models in groups.items()]
    return 0 if all(right) else 1


if __name__ == "__main__":
    raise SystemExit(main())
