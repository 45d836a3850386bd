"""The main job from end to end: compile a digit classifier, use it, check it, time it, and quantize it.

Usage: python samples/demo.py [FOLDER]. The modules and the reports go into FOLDER (default: build/demo).
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import tosakit

SAMPLES = Path(__file__).parent
MODEL = SAMPLES / "digits.tflite"
SHOWN = 6
CALIBRATION = 60
SHADES = " .:+#"


def show_predictions(images: np.ndarray, scores: np.ndarray) -> None:
    levels = np.rint(images[..., 0] * (len(SHADES) - 1)).astype(int)
    for row in levels.transpose(1, 0, 2):
        print("    ".join("".join(SHADES[level] for level in pixels) for pixels in row).rstrip())
    print("    ".join(f"{each.argmax()} ({each.max():.0%})".ljust(8) for each in scores).rstrip())


def quantize(images: np.ndarray, labels: np.ndarray, folder: Path) -> Any:
    """Calibrate on some of the images, and compare with the float model on the others."""
    tosakit.quantize(MODEL, "int8", images[:CALIBRATION]).save(folder / "digits_int8.mlirbc")
    others = zip(images[CALIBRATION:], labels[CALIBRATION:], strict=True)
    comparison = tosakit.compare([MODEL, folder / "digits_int8.mlirbc"], threads=1, seconds=1, dataset=others)
    comparison.save(folder / "quantized.html")
    print(f"\n6. Quantized to int8 on {CALIBRATION} images, and judged on the other {len(images) - CALIBRATION}\n")
    print(f"{'':8}{'right':>8}{'weights':>10}{'module':>10}{'latency':>10}")
    for name, each in zip(["float32", "int8"], comparison.variants, strict=True):
        sizes = "".join(f"{size / 1e3:7.1f} kB" for size in (each.parameter_bytes, each.module_bytes))
        print(f"{name:8}{each.top1:8.1%}{sizes}{each.seconds * 1e6:7.1f} µs")
    print(f"\nWhere the error arises, layer by layer: {folder / 'quantized.html'}")
    return comparison


def main() -> int:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
    folder.mkdir(parents=True, exist_ok=True)

    started = time.perf_counter()
    executable = tosakit.compile(MODEL, threads=1)
    executable.save(folder / "digits.vmfb")
    print(f"1. Compiled {MODEL.name} to {folder / 'digits.vmfb'} in {time.perf_counter() - started:.1f} s\n")

    with np.load(SAMPLES / "digits_held_out.npz") as held_out:
        images, labels = held_out["images"], held_out["labels"]
    scores = np.concatenate([executable(image[None]) for image in images])
    right = int((scores.argmax(1) == labels).sum())
    print(f"2. Predictions: {right} of {len(labels)} held-out images are right\n")
    firsts = np.unique(labels, return_index=True)[1][:SHOWN]
    show_predictions(images[firsts], scores[firsts])

    verification = tosakit.verify(MODEL, threads=1, inputs=images[:1])
    print(f"\n3. The check against LiteRT\n\n{verification}\n")
    print(f"4. Timings\n\n{tosakit.benchmark(MODEL, threads=1)}")
    print("For so small a model, half of that is the call from Python. docs/performance.md has real models.\n")

    comparison = tosakit.compare(MODEL, backend=["iree", "tuned"], passes=["none", "default"], threads=1)
    comparison.save(folder / "report.html")
    print(f"5. What the passes and the kernels each gained, layer by layer: {folder / 'report.html'}")
    costs = quantize(images, labels, folder)
    return 0 if verification.ok and comparison.ok and costs.ok else 1


if __name__ == "__main__":
    sys.exit(main())
