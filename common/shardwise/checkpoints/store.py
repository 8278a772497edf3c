"""A run's checkpoints on disk: written whole or not at all, checked before use, removed only when replaced."""

import errno
import hashlib
import json
import logging
import re
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from shardwise.checkpoints.formats import FORMAT, check_format
from shardwise.checkpoints.tensors import TensorReader, TensorWriter, merge_indexes
from shardwise.distributed.collectives import from_each_rank, on_main_rank, rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.utils.files import flush_to_disk, write_json, write_text

MANIFEST, CHECKSUMS = "manifest.json", "checksums.json"
_DRAFT = ".partial"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and manifest."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        manifest = json.loads((path / MANIFEST).read_bytes())
        check_format(manifest, path)
        return cls(path, manifest)

    @property
    def tensors(self) -> TensorReader:
        return TensorReader(self.path, self.manifest["tensors"])

    @property
    def exported_tensors(self) -> TensorReader:
        """The same, with the moving average in place of the weights if the run exports one."""
        index, prefix = self.manifest["tensors"], f"{self.manifest.get('exported', 'model')}/"
        averaged = {f"model/{key.removeprefix(prefix)}": index[key] for key in index if key.startswith(prefix)}
        return TensorReader(self.path, index | averaged)


def checkpoint_name(step: int, epochs_done: int) -> str:
    """Name a checkpoint by both counts: an epoch's last step can be saved both before and after its validation."""
    return f"step_{step:09}_epoch_{epochs_done:06}"


def find_damage(path: Path) -> str | None:
    """Say what is wrong with a checkpoint, if anything. All ranks call this, and share the reading."""
    try:
        checksums = json.loads((path / CHECKSUMS).read_bytes())
        names = sorted({MANIFEST, *checksums})[rank() :: ranks()]
        damage = next((f"{name} has changed" for name in names if _checksum(path / name) != checksums.get(name)), None)
    except FileNotFoundError as error:
        damage = f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:  # a lack of permission, say, is no fault of the checkpoint
            raise
        damage = f"the disk cannot read it ({error})"
    except (ValueError, TypeError, AttributeError):
        damage = f"{CHECKSUMS} is unreadable"
    return next(filter(None, from_each_rank(damage)), None)


class CheckpointStore:
    """The folder of a run's checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """List the checkpoints, oldest first."""
        return sorted(path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d+_epoch_\d+", path.name))

    def newest_whole(self) -> Checkpoint | None:
        """Open the newest checkpoint that passes its checksums. All ranks call this."""
        faults: list[str] = []
        for path in reversed(on_main_rank(self.paths)):
            if not (damage := find_damage(path)):
                for fault in faults:
                    logger.warning("Checkpoint %s. Using %s instead.", fault, path.name)
                return Checkpoint.open(path)
            faults.append(f"{path} is damaged: {damage}")
        if faults:
            raise ShardwiseError(f"No checkpoint can be used. {'; '.join(faults)}.")
        return None

    def set_aside_after(self, checkpoint: Path) -> None:
        """Rename the newer, damaged checkpoints: their steps are about to be saved again."""
        for path in self.paths():
            if path.name > checkpoint.name:
                names = (path.with_name(f"damaged_{number}_{path.name}") for number in count(1))
                path.rename(next(name for name in names if not name.exists()))

    def save(self, name: str, write: Callable[[TensorWriter], dict[str, Any]], *copied: Path) -> None:
        """Save a checkpoint. All ranks call this; `write` adds a rank's tensors and returns the rest of the manifest.

        The checkpoint also keeps a copy of each file in `copied`.
        """
        try:
            draft = self.folder / on_main_rank(self._start_draft)
            writer = TensorWriter(draft, rank())
            manifest = write(writer)
            writer.flush()
            for file in writer.files:
                flush_to_disk(file)
            parts = from_each_rank((writer.index, {file.name: _checksum(file) for file in writer.files}))
            on_main_rank(lambda: self._publish(draft, name, manifest, parts, copied))
        except OSError as error:
            self._remove_drafts()
            raise ShardwiseError(
                f"Could not save a checkpoint in {self.folder}: {error}. Earlier checkpoints are untouched."
            ) from error

    def prune(self, keep_latest: int, needed_by: Callable[[Checkpoint], str | None]) -> None:
        """Remove all but the latest checkpoints and those that they name as needed."""
        paths = self.paths()
        needed = {needed_by(Checkpoint.open(path)) for path in paths[-keep_latest:] if _manifest_is_whole(path)}
        for path in paths[:-keep_latest]:
            if path.name not in needed:
                self.remove(path)

    def remove(self, path: Path) -> None:
        """Remove a checkpoint. It is renamed first, so that a kill cannot leave half of it under its name."""
        shutil.rmtree(path.rename(self.folder / _new_draft_name()))

    def _start_draft(self) -> str:
        self._remove_drafts()
        name = _new_draft_name()
        (self.folder / name).mkdir(parents=True)
        return name

    def _remove_drafts(self) -> None:
        for draft in self.folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(
        self, draft: Path, name: str, manifest: dict[str, Any], parts: list[Any], copied: tuple[Path, ...]
    ) -> None:
        tensors = merge_indexes(index for index, _ in parts)
        write_text(draft / MANIFEST, json.dumps({"format": FORMAT, **manifest, "tensors": tensors}))
        checksums = {file: checksum for _, files in parts for file, checksum in files.items()}
        for source in copied:
            flush_to_disk(shutil.copyfile(source, draft / source.name))
            checksums[source.name] = _checksum(source)
        write_json(draft / CHECKSUMS, checksums | {MANIFEST: _checksum(draft / MANIFEST)})
        draft.rename(self.folder / name)
        flush_to_disk(self.folder)
        flush_to_disk(self.folder.parent)


def _new_draft_name() -> str:
    """Return a name never used before: under NFS, another machine may remember one as the checkpoint it became."""
    return f"{_DRAFT}-{secrets.token_hex(4)}"


def _manifest_is_whole(path: Path) -> bool:
    try:
        return json.loads((path / CHECKSUMS).read_bytes())[MANIFEST] == _checksum(path / MANIFEST)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return False


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
