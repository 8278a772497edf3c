"""The `shardwise` command."""

import argparse
import inspect
import re
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from shardwise.checkpoints import MODEL_FILE
from shardwise.compare import command as compare
from shardwise.errors import ShardwiseError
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
    """Parse the command line and run a command. Each imports what it needs, so that --help is instant."""
    parser = argparse.ArgumentParser(prog="shardwise", description="Tools around the Shardwise recipes.")
    parser.add_argument("--version", action="version", version=f"shardwise {version('shardwise')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    init = commands.add_parser("init", help="copy the recipes and the backend configs into a folder")
    init.add_argument("folder", type=_path, nargs="?", default=Path(), metavar="DIR", help="default: this folder")
    init.set_defaults(command=_init)
    compare.add_arguments(commands.add_parser("compare", help="show how runs differ, and whether their losses agree"))
    _add_sweep(commands.add_parser("sweep", help="run a recipe over a grid of settings, and compare the runs"))
    _add_tune(commands.add_parser("tune", help="find the fastest backend and micro-batch size that fit"))
    _add_check(commands.add_parser("check", help="test whether a script gives the same result on every backend"))
    _add_predict(commands.add_parser("predict", help="use a run's best model", argument_default=argparse.SUPPRESS))
    _add_import(commands.add_parser("import-graphcast", help="turn a checkpoint in DeepMind's layout into a run"))

    words = sys.argv[1:] or ["--help"]
    end = words.index("--") if words[0] == "check" and "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    if "script_flags" in arguments:
        arguments.script_flags = words[end + 1 :]
        if unknown:
            parser.error(f"check does not take {' '.join(unknown)}. The script's own flags go after `--`.")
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


def _pass_other_flags_to_recipe(parser: argparse.ArgumentParser) -> None:
    """Have `main` collect the flags that this command does not know, as `flags`."""
    parser.epilog, parser.allow_abbrev = "Further flags, such as --epochs 1, go to the recipe.", False
    parser.set_defaults(flags=[])


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a recipe over a grid of settings, and compare the runs. The same command again resumes."
    _pass_other_flags_to_recipe(parser)
    parser.add_argument("sweep", type=_path, metavar="SWEEP.yaml", help="the recipe and the grid; sweeps/ has examples")
    parser.add_argument(
        "--output", type=_path, required=True, metavar="DIR", help="the folder for the runs and report.html"
    )
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="only print the commands")
    parser.set_defaults(command=_sweep)


def _sweep(arguments: argparse.Namespace) -> None:
    from shardwise.experiments.sweep import sweep

    sys.exit(sweep(arguments.sweep, arguments.output, arguments.flags, arguments.dry_run))


def _add_tune(parser: argparse.ArgumentParser) -> None:
    parser.description = "Try backends and micro-batch sizes for a few steps each, and write the fastest that fits."
    _pass_other_flags_to_recipe(parser)
    parser.add_argument("recipe", type=_path, metavar="RECIPE", help="a recipe's Python file")
    parser.add_argument(
        "--memory", type=memory_size, metavar="SIZE", help="for each rank, as 8GB or 7.5GiB; default: what there is"
    )
    parser.add_argument("--output", type=_path, metavar="FILE", help="the launcher file to write; default: tuned.yaml")
    parser.add_argument(
        "--num_processes", type=_count, metavar="N", help="ranks; default: one a GPU, or one a core up to 4"
    )
    parser.add_argument("--trial_steps", type=_count, metavar="N", help="default: 3, or more if steps are short")
    parser.set_defaults(command=_tune)


def _tune(arguments: argparse.Namespace) -> None:
    from shardwise.experiments.tune import tune

    ranks, steps = arguments.num_processes, arguments.trial_steps
    sys.exit(tune(arguments.recipe, arguments.flags, arguments.memory, arguments.output, ranks, steps))


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a script for a few steps on one process and on each backend, and compare the runs."
    parser.usage, parser.allow_abbrev = "%(prog)s SCRIPT [options] [-- FLAGS]", False
    parser.epilog = "FLAGS go to the script. Exit status 0: the runs agree; 1: they differ; 2: one could not run."
    parser.add_argument("script", type=_path, metavar="SCRIPT", help="a Python file that uses shardwise.Accelerator")
    parser.add_argument(
        "--backends",
        nargs="+",
        default=["ddp", "fsdp", "zero3"],
        metavar="NAME",
        help="names from accelerate_configs/, or launcher files; default: ddp fsdp zero3",
    )
    parser.add_argument("--ranks", type=_count, default=2, metavar="N", help="default: 2; on the CPU if GPUs are fewer")
    parser.add_argument("--steps", type=_count, default=10, metavar="N", help="optimizer steps; default: 10")
    parser.add_argument("--time_limit", type=_count, default=600, metavar="SECONDS", help="of each run; default: 600")
    parser.set_defaults(command=_check, script_flags=[])


def _check(arguments: argparse.Namespace) -> None:
    from shardwise.experiments.check import COULD_NOT_RUN, check

    backends = [name for word in arguments.backends for name in word.split(",")]
    ranks, steps, seconds = arguments.ranks, arguments.steps, arguments.time_limit
    try:
        sys.exit(check(arguments.script, arguments.script_flags, backends, ranks, steps, seconds))
    except (ShardwiseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=_path, metavar="RUN", help="the run folder")
    parser.add_argument("input", metavar="INPUT", help="what the run's model takes: images, fields, a text or weather")
    parser.add_argument(
        "--output",
        type=_path,
        required=True,
        metavar="FILE",
        help="for images .csv or .json; fields .pt, .npy or .npz; a text .json or .txt; weather .nc or .zarr",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="words to add (50), or steps to forecast (1)")
    parser.add_argument("--temperature", type=float, metavar="T", help="of the words added (1); 0 takes the likeliest")
    parser.add_argument("--seed", type=int, metavar="N", help="of the words added (0)")
    parser.add_argument(
        "--start",
        metavar="TIME",
        help="the later of the two input times, such as 2020-01-31T06:00; default: the input's last time, "
        "or in a file laid out like DeepMind's examples the last one before its targets",
    )
    parser.set_defaults(command=_predict)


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


def _add_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("params", type=_path, metavar="PARAMS.npz", help="the checkpoint")
    parser.add_argument(
        "--stats", type=_path, required=True, metavar="DIR", help="the folder of its three *_by_level.nc files"
    )
    parser.add_argument("--output", type=_path, required=True, metavar="RUN", help="the new run folder")
    parser.set_defaults(command=_import_graphcast)


def _import_graphcast(arguments: argparse.Namespace) -> None:
    from shardwise.forecast.deepmind import import_graphcast

    run = arguments.output
    licence = import_graphcast(arguments.params, arguments.stats, run)
    print(f"Imported into {run}. The checkpoint's licence: {licence.strip()}")
    print(f"  to forecast:  shardwise predict {run} INPUT --steps 4 --output forecast.nc")
    print(f"  to fine-tune: recipes/graphcast.py --config {run / 'config.yaml'} --init_from {run} --data.path DATA")


def memory_size(text: str) -> int:
    """Parse a size such as 8GB or 7.5GiB into bytes."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *([KMGT])(I?)B?", text.strip().upper()):
        number, prefix, binary = match.groups()
        if size := int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(prefix) + 1)):
            return size
    raise argparse.ArgumentTypeError(f"must be a positive size with its unit, such as 8GB or 7.5GiB, not {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _path(text: str) -> Path:
    try:
        return expand_home(text, "The path")
    except ShardwiseError as error:
        raise argparse.ArgumentTypeError(error) from error
