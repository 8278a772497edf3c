"""Runs recipes one after another in one launch, since starting ranks takes far longer than a tiny run.

Its argument is a JSON list of commands, each a script and its flags. A refusal is left in the run folder's place.
"""

import json
import sys
from contextlib import ExitStack, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

from shardwise import ShardwiseError
from shardwise.config import parse_config
from shardwise.distributed.collectives import rank
from shardwise.kernels import plain_kernels
from shardwise.run.console import start_logging
from shardwise.run.entry import leave_process_group
from shardwise.run.stopping import Stop

PLAIN = "plain-kernels"
"""Put before a command, it runs the recipe with the kernels' plain forms, as a GPU does."""


def forget_accelerator():
    AcceleratorState._reset_state()
    GradientState._reset_state()


def without_pictures():
    """They take longer than a tiny run."""
    stack = ExitStack()
    stack.enter_context(patch("shardwise.run.reporter.plot_curves"))
    stack.enter_context(patch("matplotlib.figure.Figure.savefig", lambda _, path, **options: Path(path).touch()))
    return stack


def import_recipe(script):
    with patch.object(sys, "path", [str(Path(script).parent), *sys.path]):
        return import_module(Path(script).stem)


def run(*command, pictures=False):
    if command[0] == PLAIN:
        with plain_kernels():
            return run(*command[1:], pictures=pictures)
    script, *flags = map(str, command)
    forget_accelerator()
    recipe = import_recipe(script)
    config = parse_config(recipe.Config, flags)
    try:
        with (
            patch.object(sys, "argv", [script, *flags]),
            suppress(Stop),
            nullcontext() if pictures else without_pictures(),
        ):
            recipe.main(config)
    except ShardwiseError as error:
        if not config.output.name.startswith("refused"):
            raise
        if rank() == 0:
            config.output.with_suffix(".txt").write_text(str(error))


def finish():
    if dist.is_initialized():
        dist.barrier()
        leave_process_group(0)


if __name__ == "__main__":
    start_logging(is_main=lambda: True)
    for command in json.loads(sys.argv[1]):
        run(*command)
    finish()
