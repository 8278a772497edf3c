"""Which launcher started this process, and what it was asked for.

Launchers hand their workers only part of their settings, and drop the rest without a word. So the launcher's own
command line and config file are read here.
"""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import yaml

from shardwise.launch.cluster import find_cluster_launch, has_variable
from shardwise.utils.host import local_ranks

_PROGRAMS = {
    "accelerate": "accelerate",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "accelerate.commands.accelerate_cli": "accelerate",
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "deepspeed.launcher.launch": "deepspeed",
}

# Accelerate passes over a misspelt key in these sections of its YAML. Their flags may add the prefix.
_SECTIONS = {"fsdp_config": "fsdp_", "deepspeed_config": "deepspeed_", "dynamo_config": "dynamo_"}


@dataclass(frozen=True)
class Launcher:
    """The program that started this process, with the flags and config file that it was given."""

    name: str = "python"
    processes: tuple[psutil.Process, ...] = ()
    """The launcher's processes above this one, nearest first."""
    config_file: Path | None = None
    file_settings: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    unknown_settings: tuple[tuple[str, str], ...] = ()
    """Of the config file, by section and key."""
    rank_variable: str = "LOCAL_RANK"
    """A variable that it gives to its ranks, and to no other process."""

    def stated(self, key: str) -> tuple[Any, str] | None:
        """Return a setting of `accelerate launch` and its source, if the user gave it. A flag beats the file."""
        if key in self.flags:
            return self.flags[key], f"accelerate launch --{key}"
        for section in (self.file_settings, *(self.file_settings.get(name) or {} for name in _SECTIONS)):
            if section.get(key) is not None:
                return section[key], f"{key} in {self.config_file}"
        return None

    @property
    def outermost(self) -> psutil.Process:
        """The process that the user started."""
        return self.processes[-1] if self.processes else psutil.Process()

    def is_gone(self) -> bool:
        return any(map(has_ended, self.processes))

    def workers(self) -> list[psutil.Process]:
        """Return the processes of the ranks on this machine."""
        with suppress(psutil.Error):
            for parent in self.processes[:1]:
                return [child for child in parent.children() if has_variable(child, self.rank_variable)]
        return []

    @property
    def sets_threads(self) -> bool:
        """Whether OMP_NUM_THREADS may be its choice, and not the user's."""
        return self.name in _PROGRAMS.values()

    def died_before_it_was_seen(self) -> bool:
        """Return whether the launcher died so early that init adopted this worker, or DeepSpeed's inner launcher."""
        if self.name == "deepspeed" and len(self.processes) == 1:
            return self.processes[0].ppid() == 1 and os.getsid(self.processes[0].pid) != os.getsid(1)
        return not self.processes and "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() == 1


def has_ended(process: psutil.Process) -> bool:
    """Return whether a process has exited, counting zombies."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def several_machines() -> bool:
    """Return whether the job spans machines. Two launchers count as two machines wherever they run."""
    told = "LOCAL_WORLD_SIZE" in os.environ or "LOCAL_SIZE" in os.environ
    return told and int(os.environ.get("WORLD_SIZE", 1)) > local_ranks()


def machine_name() -> str:
    return socket.gethostname()


@cache
def find_launcher() -> Launcher:
    """Find the launcher among this process's ancestors, and read its settings."""
    found = [(process, *program) for process in psutil.Process().parents() if (program := _program(process))]
    if not found and "LOCAL_RANK" not in os.environ and (cluster := find_cluster_launch()):
        os.environ.update(cluster.environment)
        return Launcher(cluster.name, (cluster.daemon,), rank_variable=cluster.rank_variable)
    if not found:
        return Launcher()
    nearest, name, arguments = found[0]
    processes = tuple(process for process, _, _ in found)
    if name != "accelerate":
        return Launcher(name, processes)

    from accelerate.commands.config.config_args import default_config_file
    from accelerate.commands.launch import launch_command_parser

    parsed = launch_command_parser().parse_args(arguments[1:] if arguments[0] == "launch" else arguments)
    flags = {key: getattr(parsed, key) for key in sorted(getattr(parsed, "nondefault", ())) if "script" not in key}
    file = Path(parsed.config_file or default_config_file)
    if not (Path(nearest.cwd()) / file).is_file():
        return Launcher(name, processes, flags=flags)
    settings = yaml.safe_load((Path(nearest.cwd()) / file).read_bytes())
    unknown = tuple(
        (section, key)
        for section, prefix in _SECTIONS.items()
        for key in settings.get(section) or ()
        if not (hasattr(parsed, key) or hasattr(parsed, prefix + key))
    )
    return Launcher(name, processes, file, settings, flags, unknown)


def _program(process: psutil.Process) -> tuple[str, list[str]] | None:
    """Return the name and arguments of the launcher that a process runs, or None."""
    try:
        words = process.cmdline()
    except psutil.Error:  # another user's process, or one that has just ended
        return None
    if not words or not Path(words[0]).name.lower().startswith("python"):
        return None
    for index, word in enumerate(words[1:], start=2):
        if not word.startswith("-"):
            name = _PROGRAMS.get(Path(word).name)
            return (name, words[index:]) if name else None
    return None
