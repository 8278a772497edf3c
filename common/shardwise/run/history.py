"""A run's saved past: resuming from it, adding to it, and keeping the best model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwise.backends.base import Backend
from shardwise.checkpoints.model_file import export_model, read_description
from shardwise.checkpoints.store import Checkpoint, CheckpointStore, find_damage
from shardwise.checkpoints.tensors import TensorReader
from shardwise.checkpoints.training_state import TrainingState
from shardwise.checkpoints.weights import read_weights
from shardwise.collectives import on_main_rank
from shardwise.config import RunConfig
from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder
from shardwise.run.initial_weights import InitialWeights
from shardwise.run.progress import Best, Progress


class History:
    """All ranks call every method."""

    def __init__(
        self, folder: RunFolder, config: RunConfig, backend: Backend, state: TrainingState, about: dict[str, Any]
    ) -> None:
        self._folder, self._config, self._backend, self._state, self._about = folder, config, backend, state, about
        self._store = CheckpointStore(folder.checkpoints)
        self.latest: Path | None = None

    def restore(self) -> Progress:
        """Load the newest whole checkpoint or, in a new run, the weights to start from."""
        checkpoint = self._store.newest_whole()
        if checkpoint is None:
            if self._folder.model.exists():
                raise ShardwiseError(
                    f"{self._folder.path} holds a trained model but no checkpoint to resume from. "
                    "Give another --output; --init_from starts it from these weights."
                )
            if self._config.init_from:
                InitialWeights(self._config.init_from).load(self._backend)
            self._state.random.reseed(step=0)
            return Progress()

        progress = Progress.from_dict(checkpoint.manifest["progress"])
        self._state.random.reseed(progress.step)
        self._state.restore(checkpoint, run_was_extended=self._config.epochs != checkpoint.manifest["epochs"])
        self.latest = checkpoint.path
        on_main_rank(lambda: self._store.set_aside_after(checkpoint))
        if (
            progress.best
            and on_main_rank(lambda: read_description(self._folder.model).get("step")) != progress.best.step
        ):
            # The last job ended between saving and exporting, or its model came from a checkpoint since damaged.
            if damage := find_damage(self._store.folder / progress.best.checkpoint):
                raise ShardwiseError(f"{self._folder.model} is lost, and so is {progress.best.checkpoint}: {damage}.")
            self._export(progress.best)
        return progress

    def has(self, progress: Progress) -> bool:
        return self.latest is not None and self.latest.name == progress.checkpoint

    def save(self, progress: Progress) -> None:
        header = {"epochs": self._config.epochs, "progress": asdict(progress)}
        self._store.save(progress.checkpoint, lambda writer: header | self._state.write(writer))
        self.latest = self._store.folder / progress.checkpoint
        if progress.best and progress.best.checkpoint == progress.checkpoint:
            self._export(progress.best)
        on_main_rank(lambda: self._store.prune(self._config.keep_checkpoints, _best_checkpoint))

    def load_best(self) -> None:
        read_weights(self._backend, TensorReader.of_model_file(self._folder.model))

    def _export(self, best: Best) -> None:
        description = self._about | {"step": best.step, "epoch": best.epoch, "metrics": best.metrics}
        source = self._store.folder / best.checkpoint
        on_main_rank(lambda: export_model(Checkpoint.open(source), self._folder.model, description))


def _best_checkpoint(checkpoint: Checkpoint) -> str | None:
    best = Progress.from_dict(checkpoint.manifest["progress"]).best
    return best.checkpoint if best else None
