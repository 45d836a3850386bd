"""Where a report goes: the terminal, JSON or CSV, and a page besides."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from tosakit.cli import flags

if TYPE_CHECKING:
    from tosakit.report import Report


def add_output(parser: argparse.ArgumentParser) -> None:
    """`--json`, `--csv` and `--html`."""
    formats = parser.add_mutually_exclusive_group()
    flags.add_json(formats)  # type: ignore[arg-type]
    formats.add_argument("--csv", action="store_true", help="print the rows as CSV")
    add_page(parser, "also write one self-contained web page")


def add_page(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--html", metavar="FILE", type=_page_name, help=meaning)


def check(args: argparse.Namespace) -> None:
    if args.html:
        flags.check_output(args.html)


def write_page(report: Report, args: argparse.Namespace) -> None:
    if args.html:
        report.save(args.html)


def show(command: str, report: Report, args: argparse.Namespace) -> None:
    write_page(report, args)
    if args.json:
        flags.print_json(command, report.to_dict())
    elif args.csv:
        sys.stdout.write(report.to_csv())
    else:
        print(report)


def _page_name(text: str) -> str:
    if not text.lower().endswith((".html", ".htm")):  # or `--html a.tflite b.tflite` would overwrite a model
        raise argparse.ArgumentTypeError(f"{text!r} must end in .html")
    return text
