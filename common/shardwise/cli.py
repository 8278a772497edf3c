"""The `shardwise` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.scaffold import copy_starter_files


def main() -> None:
    parser = argparse.ArgumentParser(prog="shardwise", description="Tools around the Shardwise recipes.")
    parser.add_argument("--version", action="version", version=f"shardwise {version('shardwise')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    init = commands.add_parser("init", help="copy the recipes and the backend configs into a folder")
    init.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="default: this folder")
    init.set_defaults(command=_init)

    arguments = parser.parse_args()
    try:
        arguments.command(arguments)
    except (ShardwiseError, OSError) as error:
        sys.exit(f"error: {error}")


def _init(arguments: argparse.Namespace) -> None:
    folder = arguments.folder.expanduser()
    copy_starter_files(folder)
    print(f"The recipes and configs are in {folder.resolve()}. From there, try:")
    print("  accelerate launch --config_file fsdp.yaml recipes/tfno.py")
