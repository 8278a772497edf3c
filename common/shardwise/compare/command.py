"""The flags and exit status of `shardwise compare`."""

import argparse
import math
import os
import sys
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.utils.formatting import printable

DEFAULT_TOLERANCE = 1e-4
_NOT_CONFIRMED, _BAD_INPUT = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show the settings in which runs differ, their results and costs, and if their losses agree."
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument("--output", type=Path, metavar="FILE.html", help="also write a page with curves and pictures")
    parser.add_argument("--check", action="store_true", help="exit 1 unless the loss curves are known to agree")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        default=DEFAULT_TOLERANCE,
        metavar="X",
        help="the relative difference at which two losses part (%(default)g)",
    )
    parser.add_argument("--all", action="store_true", help="show every metric, however many, and long values whole")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print Markdown tables")
    forms.add_argument("--json", action="store_true", help="print everything as JSON")
    forms.add_argument("--csv", action="store_true", help="print CSV, a row for each run")
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> None:
    from shardwise.compare import text
    from shardwise.compare.comparison import compare

    try:
        comparison = compare(arguments.runs, arguments.tolerance)
        if arguments.output:
            from shardwise.compare.page import write_page

            write_page(comparison, arguments.output)
    except (ShardwiseError, OSError) as error:
        _tell(f"error: {error}")
        sys.exit(_BAD_INPUT)

    if arguments.json:
        _show(text.as_json(comparison) + "\n")
    elif arguments.csv:
        _show(text.as_csv(comparison))
    else:
        _show((text.as_markdown if arguments.markdown else text.as_text)(comparison, whole=arguments.all) + "\n")
    if arguments.output:
        _tell(f"The page is in {arguments.output}.")
    if arguments.check and not comparison.agrees:
        _tell(f"check failed: {comparison.conclusion}")
        sys.exit(_NOT_CONFIRMED)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # as under `head`. The check's status still counts, and the flush at exit must not fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _tell(message: str) -> None:
    """On stderr, which leaves stdout to scripts."""
    print(printable(message), file=sys.stderr)


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"must be zero or a positive number, not {text!r}")
    return value
