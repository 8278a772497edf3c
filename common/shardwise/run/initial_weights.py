"""What --init_from names: a safetensors file, a checkpoint, or a run folder."""

import logging
from pathlib import Path
from typing import Any

from shardwise.backends.base import Backend
from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.model_file import read_description
from shardwise.checkpoints.store import MANIFEST, Checkpoint, CheckpointStore, find_damage
from shardwise.checkpoints.tensors import TensorReader
from shardwise.checkpoints.weights import check_weights, read_weights
from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder

logger = logging.getLogger(__name__)


class InitialWeights:
    """A run folder stands for its best weights or, until it has any, for its newest checkpoint."""

    def __init__(self, given: Path) -> None:
        self._path = given / MODEL_FILE if (given / MODEL_FILE).exists() else given
        self._is_file, self._is_checkpoint = self._path.is_file(), (self._path / MANIFEST).exists()
        self._run = RunFolder(given.resolve().parent.parent if self._is_checkpoint else given)

    def describe(self) -> dict[str, Any]:
        """The recipe that trained them, its config and what it exported; nothing if that is not known."""
        return (read_description(self._path) if self._is_file else {}) or self._run.read_about()

    def load(self, backend: Backend) -> None:
        """All ranks call this."""
        source, tensors = self._open()
        check_weights(backend, tensors, source)
        read_weights(backend, tensors)
        logger.info("Starting from the weights of %s.", source)

    def _open(self) -> tuple[Path, TensorReader]:
        path = self._path
        if self._is_file:
            return path, TensorReader.of_model_file(path)
        if self._is_checkpoint:
            if damage := find_damage(path):
                raise ShardwiseError(f"--init_from {path} is damaged: {damage}.")
            return path, Checkpoint.open(path).tensors
        if checkpoint := CheckpointStore(self._run.checkpoints).newest_whole():
            return checkpoint.path, checkpoint.tensors
        raise ShardwiseError(f"--init_from {path} {'holds no weights' if path.exists() else 'does not exist'}.")
