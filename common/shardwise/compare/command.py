"""`shardwise compare`."""

import argparse
from pathlib import Path

from shardwise.compare import compare_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.set_defaults(command=lambda arguments: print(compare_runs(arguments.runs)))
