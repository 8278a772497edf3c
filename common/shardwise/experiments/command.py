"""The flags of `shardwise sweep` and `shardwise tune`. Those that they do not know go to the recipe, as `flags`."""

import argparse
import re
import sys
from pathlib import Path

_RECIPE_FLAGS = "Further flags, such as --epochs 1, go to the recipe."


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a recipe over a grid of settings, and compare the runs. The same command again resumes."
    parser.epilog, parser.allow_abbrev = _RECIPE_FLAGS, False
    parser.add_argument("sweep", metavar="SWEEP.yaml", help="the recipe and the grid; sweeps/ has examples")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder for the runs and report.html")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="only print the commands")
    parser.set_defaults(command=_sweep, flags=[])


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Try backends and micro-batch sizes for a few steps each, and write the fastest that fits."
    parser.epilog, parser.allow_abbrev = _RECIPE_FLAGS, False
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe's Python file")
    parser.add_argument(
        "--memory", type=memory_size, metavar="SIZE", help="for each rank, as 8GB or 7.5GiB; default: what there is"
    )
    parser.add_argument("--output", metavar="FILE", help="the launcher file to write; default: tuned.yaml")
    parser.add_argument(
        "--num_processes", type=_count, metavar="N", help="ranks; default: one a GPU, or one a core up to 4"
    )
    parser.add_argument("--trial_steps", type=_count, metavar="N", help="default: 3, or more if steps are short")
    parser.set_defaults(command=_tune, flags=[])


def memory_size(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *([KMGT])(I?)B?", text.strip().upper()):
        number, prefix, binary = match.groups()
        if size := int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(prefix) + 1)):
            return size
    raise argparse.ArgumentTypeError(f"must be a positive size with its unit, such as 8GB or 7.5GiB, not {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _sweep(arguments: argparse.Namespace) -> None:
    from shardwise.experiments.options import user_path
    from shardwise.experiments.sweep import sweep

    sys.exit(sweep(user_path(arguments.sweep), user_path(arguments.output), arguments.flags, arguments.dry_run))


def _tune(arguments: argparse.Namespace) -> None:
    from shardwise.experiments.options import user_path
    from shardwise.experiments.tune import tune

    output: Path | None = None if arguments.output is None else user_path(arguments.output)
    recipe = user_path(arguments.recipe)
    sys.exit(tune(recipe, arguments.flags, arguments.memory, output, arguments.num_processes, arguments.trial_steps))
