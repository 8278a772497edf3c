"""The `shardwise` command."""

import argparse
import inspect
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from shardwise.checkpoints import MODEL_FILE
from shardwise.compare import command as compare
from shardwise.errors import ShardwiseError
from shardwise.experiments.command import add_sweep_arguments, add_tune_arguments
from shardwise.utils.files import expand_home
from shardwise.utils.scaffold import copy_starter_files

# A module with `predict`, by the key that its recipe exports. Not by the recipe's name: users rename their copies.
_PREDICTORS = {
    "task": "shardwise.forecast.predict",
    "vocabulary": "shardwise.tasks.text",
    "classifier": "shardwise.classification.predict",
    "normalizer": "shardwise.tasks.fields",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="shardwise", description="Tools around the Shardwise recipes.")
    parser.add_argument("--version", action="version", version=f"shardwise {version('shardwise')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    init = commands.add_parser("init", help="copy the recipes and the backend configs into a folder")
    init.add_argument("folder", type=_path, nargs="?", default=Path(), metavar="DIR", help="default: this folder")
    init.set_defaults(command=_init)

    compare.add_arguments(commands.add_parser("compare", help="show how runs differ, and whether their losses agree"))
    add_sweep_arguments(commands.add_parser("sweep", help="run a recipe over a grid of settings, and compare the runs"))
    add_tune_arguments(commands.add_parser("tune", help="find the fastest backend and micro-batch size that fit"))

    predict = commands.add_parser("predict", help="use a run's best model", argument_default=argparse.SUPPRESS)
    predict.add_argument("run", type=_path, metavar="RUN", help="the run folder")
    predict.add_argument("input", metavar="INPUT", help="what the run's model takes: images, fields, a text or weather")
    predict.add_argument(
        "--output",
        type=_path,
        required=True,
        metavar="FILE",
        help="for images .csv or .json; fields .pt, .npy or .npz; a text .json or .txt; weather .nc or .zarr",
    )
    predict.add_argument("--steps", type=int, metavar="N", help="words to add (50), or steps to forecast (1)")
    predict.add_argument("--temperature", type=float, metavar="T", help="of the words added (1); 0 takes the likeliest")
    predict.add_argument("--seed", type=int, metavar="N", help="of the words added (0)")
    predict.add_argument(
        "--start",
        metavar="TIME",
        help="the later of the two input times, such as 2020-01-31T06:00; default: the input's last time, "
        "or in a file laid out like DeepMind's examples the last one before its targets",
    )
    predict.set_defaults(command=_predict)

    imports = commands.add_parser("import-graphcast", help="turn a checkpoint in DeepMind's layout into a run")
    imports.add_argument("params", type=_path, metavar="PARAMS.npz", help="the checkpoint")
    imports.add_argument(
        "--stats", type=_path, required=True, metavar="DIR", help="the folder of its three *_by_level.nc files"
    )
    imports.add_argument("--output", type=_path, required=True, metavar="RUN", help="the new run folder")
    imports.set_defaults(command=_import_graphcast)

    arguments, unknown = parser.parse_known_args(sys.argv[1:] or ["--help"])
    if "flags" in arguments:
        arguments.flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        arguments.command(arguments)
    except (ShardwiseError, OSError) as error:
        sys.exit(f"error: {error}")


def _init(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    copy_starter_files(folder)
    print(f"The recipes and configs are in {folder.resolve()}. From there, try:")
    print("  accelerate launch --config_file fsdp.yaml recipes/tfno.py")


def _predict(arguments: argparse.Namespace) -> None:
    from shardwise.checkpoints.model_file import find_model_damage, read_description
    from shardwise.run.checkpointing import repair_model
    from shardwise.run.folder import RunFolder

    folder = RunFolder(arguments.run)
    if any(folder.checkpoints.glob("step_*")) and not folder.is_in_use():
        repair_model(folder)
    elif folder.model.is_file() and (damage := find_model_damage(folder.model)):
        raise ShardwiseError(f"{folder.model} {damage}.")
    description = read_description(folder.model) if folder.model.is_file() else {}
    if not description:
        raise ShardwiseError(f"{arguments.run} is not a run folder with a readable {MODEL_FILE} from Shardwise.")
    module = next((module for key, module in _PREDICTORS.items() if key in description), None)
    if module is None:
        raise ShardwiseError(
            f"{arguments.run} is a run of the {description['recipe']} recipe, which predict does not take."
        )
    predict = import_module(module).predict
    options = {key: value for key, value in vars(arguments).items() if key not in ("run", "input", "output", "command")}
    if unused := sorted(options.keys() - inspect.signature(predict).parameters.keys()):
        raise ShardwiseError(f"--{unused[0]} does not apply to a run of the {description['recipe']} recipe.")
    print(predict(arguments.run, arguments.input, arguments.output, **options))


def _import_graphcast(arguments: argparse.Namespace) -> None:
    from shardwise.forecast.deepmind import import_graphcast

    run = arguments.output
    licence = import_graphcast(arguments.params, arguments.stats, run)
    print(f"Imported into {run}. The checkpoint's licence: {licence.strip()}")
    print(f"  to forecast:  shardwise predict {run} INPUT --steps 4 --output forecast.nc")
    print(f"  to fine-tune: recipes/graphcast.py --config {run / 'config.yaml'} --init_from {run} --data.path DATA")


def _path(text: str) -> Path:
    try:
        return expand_home(text, "The path")
    except ShardwiseError as error:
        raise argparse.ArgumentTypeError(error) from error
