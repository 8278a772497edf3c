"""Launcher files, and the command that starts a recipe with one."""

import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.experiments.options import existing_file, read_mapping, user_path
from shardwise.utils.scaffold import STARTER

_FOLDER = Path("accelerate_configs")


def backend_file(name: object) -> Path:
    """A path, or a name such as fsdp: the working folder's copy, or else the one in the package."""
    path = user_path(name)
    if path.suffix or path.name != name:
        return existing_file(path, "backend file")
    files = {file.stem: file for folder in ((STARTER / _FOLDER).resolve(), _FOLDER) for file in folder.glob("*.yaml")}
    if path.name not in files:
        raise ShardwiseError(f"There is no backend called {name}. Give a file, or one of {', '.join(sorted(files))}.")
    return files[path.name]


def read_backend(file: Path) -> dict[str, Any]:
    return read_mapping(file, "backend file")


def is_single(file: Path) -> bool:
    return read_backend(file).get("distributed_type") in ("NO", False)  # YAML reads a bare NO as false


def deepspeed_file(file: Path) -> Path | None:
    """The JSON that a launcher file points to, from the folders in which its ranks will look."""
    section = read_backend(file).get("deepspeed_config")
    if not isinstance(section, dict) or not (stated := section.get("deepspeed_config_file")):
        return None
    places = (folder / user_path(stated) for folder in (Path.cwd(), *file.resolve().parents[:2]))
    return next((path.resolve() for path in places if path.is_file()), None)


def launch_command(
    backend: Path, processes: int | None, recipe: Path, flags: Sequence[str], own_port: bool = True
) -> list[str]:
    """Through this environment's Accelerate, whatever is on the PATH."""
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
    return shlex.join(command).encode(errors="backslashreplace").decode()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
