"""The run folder: who may write to it, and the records that lie in it.

Of a job, rank 0 alone uses it. `shardwise compare` reads through it too, so it must import without torch.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
import yaml

from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.formats import FORMAT, migrate
from shardwise.errors import ShardwiseError
from shardwise.run.experiment import check_same_experiment
from shardwise.utils.documents import parse_json, parse_yaml
from shardwise.utils.files import write_json, write_text


def new_folder_name(recipe: str, launcher: psutil.Process) -> Path:
    """Name a run folder after the launcher, so that workers which it restarts find the same folder and resume."""
    started = time.strftime("%Y%m%d-%H%M%S", time.localtime(launcher.create_time()))
    return Path("runs", f"{recipe}-{started}-{launcher.pid}")


class RunFolder:
    """The files of one run, and the lock that keeps a second job out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / MODEL_FILE
        self.metrics = path / "metrics.jsonl"
        self.times = path / "times.jsonl"
        self.summary = path / "summary.json"
        self.log = path / "train.log"
        self.record = path / "run.json"
        self._config = path / "config.yaml"
        self._launch = path / "launch.yaml"
        self._lock_file = path / ".lock"
        self._lock: IO[str] | None = None

    def has_records(self) -> bool:
        return any(path.is_file() for path in (self.record, self.metrics, self.summary))

    def is_in_use(self) -> bool | None:
        """Return whether a job holds the folder, or None if the file system cannot say. This takes no lock."""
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

    def has_weights(self) -> bool:
        return self.model.exists() or any(self.checkpoints.glob("step_*"))

    def acquire(self, record: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Take the folder for this job, if it is free and holds nothing or the same experiment. Changes no record."""
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"--output {self.path} is a file, not a folder.")
        if not self.read_about():
            for path in (self._config, self.metrics, self.summary, self.model, self.checkpoints):
                if path.exists():
                    raise ShardwiseError(
                        f"{self.path} is not a Shardwise run, and its {path.name} would be overwritten."
                    )
        self._take_lock()
        if stored := self.read_about():
            # A launch that asked for more epochs and saved nothing has not made the run longer.
            if "epochs" in (manifest := self._from_newest_checkpoint("manifest.json")):
                stored["config"] |= {"epochs": manifest["epochs"], "max_steps": manifest.get("max_steps")}
            check_same_experiment(self.path, stored, record, defaults)

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def read_summary(self) -> dict[str, Any]:
        return _read_json(self.summary) if self.summary.exists() else {}

    def intact_summary(self) -> dict[str, Any]:
        """Read the summary, or nothing if it is damaged: a run writes it anew from its checkpoints."""
        with suppress(ShardwiseError):
            return self.read_summary()
        return {}

    def read_about(self) -> dict[str, Any]:
        """Read run.json, or a checkpoint's copy of it: the recipe, config and exports. Empty if this is no run."""
        try:
            about = _read_json(self.record) if self.record.exists() else self._from_newest_checkpoint(self.record.name)
        except ShardwiseError:
            if not (about := self._from_newest_checkpoint(self.record.name)):
                raise
        if about.get("format") != 1:
            return migrate(about, self.path)
        best = self._from_newest_checkpoint("manifest.json").get("progress", {}).get("best") or self.intact_summary()
        migrated = migrate(about | {"metrics": best.get("metrics", {})}, self.path)  # their names tell the grid
        return {key: value for key, value in migrated.items() if key != "metrics"}

    def read_config(self) -> dict[str, Any]:
        return _read(self._config, parse_yaml) if self._config.exists() else {}

    def read_launch(self) -> dict[str, Any]:
        return _read(self._launch, parse_yaml) if self._launch.exists() else {}

    def write_records(self, record: dict[str, Any], launch: dict[str, Any]) -> None:
        """Write run.json, config.yaml and launch.yaml."""
        write_json(self.record, {"format": FORMAT, **record})
        write_text(self._config, yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True))
        write_text(self._launch, yaml.safe_dump(launch, sort_keys=False, allow_unicode=True))

    def _from_newest_checkpoint(self, name: str) -> dict[str, Any]:
        for path in sorted(self.checkpoints.glob(f"step_*/{name}"), reverse=True):
            with suppress(ShardwiseError, FileNotFoundError):  # a live job removes old ones
                return _read_json(path)
        return {}

    def _take_lock(self) -> None:
        """Lock the folder. The system drops the lock with the process, so a killed job leaves none behind."""
        if self._lock:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock_file.open("a")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ShardwiseError(f"Another job is using {self.path}. Wait for it, or give another --output.") from None


def _read_json(path: Path) -> dict[str, Any]:
    return _read(path, parse_json)


def _read(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        if not isinstance(value := parse(path.read_bytes()), dict):
            raise ValueError("it holds no mapping.")
    except ValueError as error:
        raise ShardwiseError(f"{path} is damaged: {error}") from error
    return value
