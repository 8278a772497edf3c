"""The run folder: who may write to it, and the records that lie in it.

Of a job, rank 0 alone uses it. `shardwise compare` reads through it too, so it must import without torch.
"""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import IO, Any

import psutil
import yaml

from shardwise.checkpoints import MODEL_FILE
from shardwise.errors import ShardwiseError
from shardwise.files import write_json, write_text
from shardwise.run.experiment import check_same_experiment
from shardwise.run.settings import with_later_options

FORMAT = 1


def new_folder_name(recipe: str, launcher: psutil.Process) -> Path:
    """Named after the launcher, so that workers which it restarts find the same folder and resume."""
    started = time.strftime("%Y%m%d-%H%M%S", time.localtime(launcher.create_time()))
    return Path("runs", f"{recipe}-{started}-{launcher.pid}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / MODEL_FILE
        self.metrics = path / "metrics.jsonl"
        self.times = path / "times.jsonl"
        self.summary = path / "summary.json"
        self.log = path / "train.log"
        self._record = path / "run.json"
        self._config = path / "config.yaml"
        self._launch = path / "launch.yaml"
        self._lock_file = path / ".lock"
        self._lock: IO[str] | None = None

    def has_records(self) -> bool:
        return any(path.is_file() for path in (self._record, self.metrics, self.summary))

    def is_in_use(self) -> bool | None:
        """Whether a job holds the folder; None if the file system cannot say. Only asks, so no job is refused."""
        if self._lock and not self._lock.closed:  # closing a second handle would drop this process's lock
            return True
        try:
            with self._lock_file.open("rb") as file:
                try:
                    os.lockf(file.fileno(), os.F_TEST, 0)
                except (BlockingIOError, PermissionError):
                    return True
        except FileNotFoundError:
            return False
        except OSError:
            return None
        return False

    def claim(self, config: dict[str, Any], identity: dict[str, Any] | None = None) -> None:
        """Take the folder for this job, if it is free and holds nothing or the same experiment. Changes no record."""
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"--output {self.path} is a file, not a folder.")
        if not self._record.exists():
            for path in (self._config, self.metrics, self.summary, self.model, self.checkpoints):
                if path.exists():
                    raise ShardwiseError(
                        f"{self.path} is not a Shardwise run, and its {path.name} would be overwritten."
                    )
        self._take_lock()
        if self._record.exists():
            record = _read_json(self._record)
            self.check_format(record)
            check_same_experiment(self.path, with_later_options(record["config"], config), config)
            if identity is not None:
                check_same_experiment(self.path, record["identity"], identity)

    def check_format(self, about: dict[str, Any]) -> None:
        if isinstance(found := about.get("format"), int | float) and found > FORMAT:
            raise ShardwiseError(f"{self.path} has format {found}, which needs a newer Shardwise.")

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def read_summary(self) -> dict[str, Any]:
        return _read_json(self.summary) if self.summary.exists() else {}

    def read_about(self) -> dict[str, Any]:
        """The recipe, its config and what it exported; nothing if this is no run."""
        return _read_json(self._record) if self._record.exists() else {}

    def read_config(self) -> dict[str, Any]:
        return _read_yaml(self._config) if self._config.exists() else {}

    def read_launch(self) -> dict[str, Any]:
        return _read_yaml(self._launch) if self._launch.exists() else {}

    def write_records(self, about: dict[str, Any], identity: dict[str, Any], launch: dict[str, Any]) -> None:
        write_json(self._record, {"format": FORMAT, **about, "identity": identity})
        write_text(self._config, yaml.safe_dump(about["config"], sort_keys=False, allow_unicode=True))
        write_text(self._launch, yaml.safe_dump(launch, sort_keys=False, allow_unicode=True))

    def _take_lock(self) -> None:
        """The system drops the lock with the process, so a killed job leaves none behind."""
        if self._lock:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock_file.open("a")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ShardwiseError(f"Another job is using {self.path}. Wait for it, or give another --output.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return _mapping(path, json.loads(path.read_bytes()))
    except ValueError as error:
        raise ShardwiseError(f"{path} is damaged: {error}") from error


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        return _mapping(path, yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise ShardwiseError(f"{path} is damaged: it is not YAML.") from error


def _mapping(path: Path, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ShardwiseError(f"{path} is damaged: it holds no mapping.")
    return value
