"""Run every benchmark, each in a process of its own, and print the results as Markdown."""

import subprocess
import sys

from benchmarks.common import ROOT, machine

NAMES = ["suites", "call_overhead", "compile_time", "pipeline_time", "scaling", "huggingface"]


def main() -> int:
    print(f"# Benchmarks\n\n{machine()}\n", flush=True)
    failed = [
        name for name in NAMES if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT).returncode
    ]
    if failed:
        print(f"These did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
