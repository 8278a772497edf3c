"""Loads and identifies what --init_from names: a safetensors file, a checkpoint, or a run folder."""

import logging
from pathlib import Path
from typing import Any

from shardwise.backends.base import Backend
from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.model_file import find_model_damage, read_description
from shardwise.checkpoints.progress import best_of
from shardwise.checkpoints.store import CHECKSUMS, MANIFEST, Checkpoint, CheckpointStore, find_damage
from shardwise.checkpoints.tensors import TensorReader
from shardwise.checkpoints.weights import check_weights, in_first_model, read_weights
from shardwise.distributed.collectives import on_main_rank
from shardwise.errors import ShardwiseError
from shardwise.run.experiment import experiment_fingerprint
from shardwise.run.folder import RunFolder
from shardwise.utils.fingerprint import file_contents, fingerprint, remembered, stamp

logger = logging.getLogger(__name__)


class InitialWeights:
    """The weights to start from. A run folder means its best weights or, until it has any, its newest checkpoint."""

    def __init__(self, given: Path) -> None:
        self._path = given / MODEL_FILE if (given / MODEL_FILE).exists() else given
        self._is_file, self._is_checkpoint = self._path.is_file(), (self._path / MANIFEST).exists()
        self._run = RunFolder(given)
        if self._is_checkpoint and not self._run.record.exists():  # format 1 kept no copy in a checkpoint
            self._run = RunFolder(given.resolve().parent.parent)
        elif given.name == MODEL_FILE:
            self._run = RunFolder(given.parent)

    def describe(self) -> dict[str, Any]:
        """Return the recipe that trained the weights, its config and its exports; nothing if they are not known."""
        return read_description(self._path) if self._is_file else self._run.read_about()

    def identify(self) -> dict[str, str]:
        """Fingerprint the weights and, for a run that may train on and replace them, its experiment."""
        marks = {}
        if self._is_file or self._is_checkpoint:
            marks["contents"] = _contents(self._path if self._is_file else self._path / CHECKSUMS)
        if not self._is_checkpoint and (about := self._run.read_about()):
            marks["experiment"] = experiment_fingerprint(about)
        return marks

    def load(self, backend: Backend) -> None:
        """Load the weights into the first model. All ranks call this."""
        source, tensors = self._open()
        check_weights(backend, tensors, source, in_first_model)
        read_weights(backend, tensors, in_first_model)
        logger.info("Starting from the weights of %s.", source)

    def _open(self) -> tuple[Path, TensorReader]:
        path = self._path
        if self._is_file:
            if damage := on_main_rank(lambda: find_model_damage(path)):
                raise ShardwiseError(f"--init_from {path} {damage}.")
            return path, TensorReader.of_model_file(path)
        if not self._is_checkpoint:
            if not (newest := CheckpointStore(self._run.checkpoints).newest_whole()):
                raise ShardwiseError(f"--init_from {path} {'holds no weights' if path.exists() else 'does not exist'}.")
            path = self._run.checkpoints / best.checkpoint if (best := best_of(newest)) else newest.path
        if damage := find_damage(path):
            raise ShardwiseError(f"--init_from {path} is damaged: {damage}.")
        return path, Checkpoint.open(path).exported_tensors


def identify_initial_weights(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Fingerprint the files that a run starts from, by option. Those that are not there are left out."""
    found = {}
    if config.get("init_from"):
        found["init_from"] = InitialWeights(Path(config["init_from"])).identify()
    weights = config["model"].get("weights") if isinstance(config.get("model"), dict) else None
    if isinstance(weights, str) and Path(weights).is_file():
        found["model.weights"] = {"contents": _contents(Path(weights))}
    return {option: marks for option, marks in found.items() if marks}


def _contents(path: Path) -> str:
    return remembered(("file", stamp([path])), lambda: fingerprint(file_contents([path])))
