"""Builds the command that launches a recipe, from launcher files and options, without importing the recipe."""

import json
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.options.parsing import read_yaml
from shardwise.utils.files import expand_home
from shardwise.utils.scaffold import STARTER

_FOLDER = Path("accelerate_configs")


def backend_file(name: object) -> Path:
    """Find a launcher file by path, or by a name such as fsdp: the working folder's copy, or else the package's."""
    path = expand_home(name, "The backend")
    if path.suffix or path.name != name:
        return existing_file(path, "backend file")
    files = {file.stem: file for folder in ((STARTER / _FOLDER).resolve(), _FOLDER) for file in folder.glob("*.yaml")}
    if path.name not in files:
        raise ShardwiseError(f"There is no backend called {name}. Give a file, or one of {', '.join(sorted(files))}.")
    return files[path.name]


def read_backend(file: Path) -> dict[str, Any]:
    return read_mapping(file, "backend file")


def is_single(file: Path) -> bool:
    """Return whether a launcher file starts one plain process."""
    return read_backend(file).get("distributed_type") in ("NO", False)  # YAML reads a bare NO as false


def deepspeed_file(file: Path) -> Path | None:
    """Find the JSON that a launcher file points to, in the folders in which its ranks will look."""
    section = read_backend(file).get("deepspeed_config")
    if not isinstance(section, dict) or not (stated := section.get("deepspeed_config_file")):
        return None
    places = (
        folder / expand_home(stated, "deepspeed_config_file") for folder in (Path.cwd(), *file.resolve().parents[:2])
    )
    return next((path.resolve() for path in places if path.is_file()), None)


def launch_command(
    backend: Path, processes: int | None, recipe: Path, flags: Sequence[str], own_port: bool = True
) -> list[str]:
    """Return the `accelerate launch` command, with this environment's Accelerate, whatever is on the PATH."""
    script = Path(sys.executable).with_name("accelerate")
    if script.is_file():
        words = [script.name if shutil.which(script.name) == str(script) else str(script), "launch"]
    else:
        words = [sys.executable, "-m", "accelerate.commands.launch"]
    words += ["--config_file", str(backend)]
    if not is_single(backend):
        words += ["--num_processes", str(processes)] if processes else []
        words += ["--main_process_port", str(_free_port())] if own_port else []
    return [*words, str(recipe), *flags]


def pasteable(command: Sequence[str]) -> str:
    """Quote a command for a shell."""
    return shlex.join(command).encode(errors="backslashreplace").decode()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def existing_file(given: object, what: str) -> Path:
    """Return the path of a file that a user named as `what`, and refuse it if there is none."""
    path = expand_home(given, f"The {what}")
    if not path.is_file():
        raise ShardwiseError(f"The {what} {path} {'is not a file' if path.exists() else 'does not exist'}.")
    return path


def read_mapping(given: object, what: str) -> dict[str, Any]:
    """Read a user's YAML file of `key: value` lines."""
    if not isinstance(values := read_yaml(path := existing_file(given, what)), dict):
        raise ShardwiseError(f"{path}: It must hold lines of the form `key: value`.")
    return values


def dotted(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Flatten `model: {rank: 1}` into `model.rank`. A mapping within a section is one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and "." not in str(key)
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {str(key): value}
    return flat


def as_text(value: Any) -> str:
    """Write a value as a flag takes it."""
    if isinstance(value, str):
        return str(Path(os.path.expanduser(value))) if value.startswith("~") else value  # noqa: PTH111 (it may be no path)
    return json.dumps(value, default=str, ensure_ascii=False)


def as_flags(pairs: Sequence[tuple[str, Any]]) -> list[str]:
    """Turn options into the words of a command line."""
    words = []
    for key, value in pairs:
        text = as_text(value)
        words += [f"--{key}={text}"] if text[:1] in ("", "-") else [f"--{key}", text]
    return words


def read_flags(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Turn the words of a command line into options."""
    pairs, words = [], iter(flags)
    for word in words:
        key, joined, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not key:
            raise ShardwiseError(f"{word!r} is neither a flag nor a flag's value.")
        if not joined and (value := next(words, "--")).startswith("--"):
            raise ShardwiseError(f"{word} is not a flag of this command. If it is the recipe's, it needs a value.")
        if not value:
            raise ShardwiseError(f"The value of --{key} is empty. Is a shell variable unset?")
        pairs.append((key, value))
    return pairs
