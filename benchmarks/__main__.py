"""Run one benchmark or all, each in a process of its own, and print the results as Markdown."""

import argparse
import subprocess
import sys

from benchmarks.common import ROOT, machine

SCRIPTS = {path.stem: ["-m", f"benchmarks.{path.stem}"] for path in sorted(ROOT.glob("benchmarks/[!_]*.py"))}
SCRIPTS["dense_as_conv"] = ["samples/dense_as_conv.py"]
del SCRIPTS["common"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(SCRIPTS), help="default: all of them")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to that benchmark")
    args = parser.parse_args()

    print(f"# Benchmarks\n\n{machine()}\n", flush=True)
    failed = [
        name
        for name in ([args.name] if args.name else SCRIPTS)
        if subprocess.run([sys.executable, *SCRIPTS[name], *args.arguments], cwd=ROOT).returncode
    ]
    if failed:
        print(f"These did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
