"""The `tosakit` command.

A command is a module beside this one, listed in `COMMANDS`, with two functions:

    add_arguments(parser: argparse.ArgumentParser) -> None
    run(args: argparse.Namespace) -> int | None      # the exit status; None is 0

Its docstring is its `--help` text. It imports NumPy, MLIR and the frameworks only inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import Error, MismatchError
from tosakit.runtime.base.terminal import printable_lines

EXIT_MISMATCH = 1
EXIT_REFUSED = 2

COMMANDS = {
    "compile": "compile a model to an IREE .vmfb",
    "import": "write a model as TOSA",
    "quantize": "write a model as integer TOSA, or with smaller weights",
    "run": "run a model or a .vmfb on your inputs",
    "verify": "check the compiled model against its own framework",
    "bench": "measure latency, beside the framework's",
    "cost": "count FLOPs, bytes and memory",
    "compare": "set pipelines, back ends or models side by side",
    "check": "say which TOSA profiles and extensions a model needs",
    "partition": "split a model between an accelerator and its host",
    "extract": "write the part of a model between named layers",
    "reduce": "shrink a model on which something fails to a few ops",
    "passes": "list the passes",
    "ops": "list the supported ops",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else list(argv)
    args = build_parser(arguments[:1]).parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    try:
        with progress.shown_on(sys.stderr), warnings.catch_warnings(), _tidy_on_termination():
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            status = args.run(args) or 0
            sys.stdout.flush()
            return status
    except Error as error:
        report("error", error)
        return EXIT_MISMATCH if isinstance(error, MismatchError) else EXIT_REFUSED
    except ModuleNotFoundError as error:  # on a device that has only the runtime
        report(
            "error", f"this needs the package {error.name}, which is not installed; see 'A light device' in the manual"
        )
        return EXIT_REFUSED
    except MemoryError:
        report("error", "out of memory; try a smaller --input-shape, or a machine with more")
        return EXIT_REFUSED
    except KeyboardInterrupt:
        print("tosakit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tosakit ops | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except OSError as error:  # stdout is a full disk, say
        report("error", error)
        return EXIT_REFUSED
    except Exception:  # Python's own status for this is 1, which would say that the numbers disagree
        traceback.print_exc()
        report("error", "this is a fault in tosakit; please report it with the lines above")
        return EXIT_REFUSED


@contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """`kill` or a closed terminal unwinds the stack as Ctrl-C does, so that no child and no partial file is left."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores one
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def report(severity: str, message: object) -> None:
    print(f"tosakit: {severity}: {printable_lines(message)}", file=sys.stderr)


def build_parser(wanted: Sequence[str]) -> argparse.ArgumentParser:
    """The parser, with the flags of the `wanted` commands alone, so that no other command is imported."""
    parser = argparse.ArgumentParser(
        prog="tosakit",
        description="Compile TFLite, ONNX, Keras and PyTorch models for edge devices, through TOSA.",
        epilog="Exit status: 0 fine, 1 the numbers disagree, 2 bad usage, a bad file or an unsupported model.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions of tosakit and IREE")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name in wanted:
            command = importlib.import_module(f"{__name__}.{'import_' if name == 'import' else name}")
            subparser.description = command.__doc__
            subparser.set_defaults(run=command.run, command=name)
            command.add_arguments(subparser)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from tosakit.runtime.base.versions import version_of

        for package in ("tosakit", "iree-base-compiler", "iree-base-runtime", "ai-edge-litert"):
            print(package, version_of(package))
        parser.exit()
