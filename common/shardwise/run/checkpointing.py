"""Resumes a run, saves its checkpoints, and keeps model.safetensors at the best epoch."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from shardwise.accelerator.accelerator import Accelerator
from shardwise.accelerator.ema import EMA, averages_of
from shardwise.checkpoints.model_file import export_model, find_model_damage, read_description, same_weights
from shardwise.checkpoints.progress import Best, Progress, best_of
from shardwise.checkpoints.registered import Stateful
from shardwise.checkpoints.store import Checkpoint, CheckpointStore, find_damage
from shardwise.checkpoints.tensors import TensorReader
from shardwise.checkpoints.training_state import TrainingState, average_prefix
from shardwise.checkpoints.weights import in_first_model, read_weights
from shardwise.config import RunConfig
from shardwise.distributed.collectives import on_main_rank
from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder
from shardwise.run.initial_weights import InitialWeights

logger = logging.getLogger(__name__)


class Checkpointer:
    """Restores and saves one run's checkpoints. All ranks call every method."""

    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        accelerator: Accelerator,
        registered: Mapping[str, Stateful],
        exported: EMA | None,
    ) -> None:
        self._folder, self._config, self._backend = folder, config, accelerator.backend
        averages = averages_of(accelerator)
        self._state = TrainingState(accelerator, registered, averages)
        self._state.check_can_be_saved()
        self._header: dict[str, Any] = {"epochs": config.epochs}
        if config.max_steps:
            self._header["max_steps"] = config.max_steps
        if exported:
            self._header["exported"] = average_prefix(averages.index(exported))
        self._store = CheckpointStore(folder.checkpoints)
        self.latest: Path | None = None

    def restore(self) -> Progress:
        """Load the newest whole checkpoint or, in a new run, the weights to start from. It changes no file."""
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
        was_extended = any(self._header.get(key) != checkpoint.manifest.get(key) for key in ("epochs", "max_steps"))
        self._state.restore(checkpoint, was_extended)
        self.latest = checkpoint.path
        return progress

    def repair(self, progress: Progress) -> None:
        """Make the folder fit the restored checkpoint: set newer, damaged ones aside, and repair the model file."""
        if latest := self.latest:
            on_main_rank(lambda: self._store.set_aside_after(latest))
        if progress.best:
            repair_model(self._folder, progress.best)

    def has(self, progress: Progress) -> bool:
        """Return whether this position is saved already."""
        return self.latest is not None and self.latest.name == progress.checkpoint

    def save(self, progress: Progress) -> None:
        """Save a checkpoint, export the model if it is the best, and remove old checkpoints."""
        header = self._header | {"progress": asdict(progress)}
        self._store.save(progress.checkpoint, lambda writer: header | self._state.write(writer), self._folder.record)
        self.latest = self._store.folder / progress.checkpoint
        if (best := progress.best) and best.checkpoint == progress.checkpoint:
            on_main_rank(lambda: _export(self._folder, best))
        on_main_rank(lambda: self._store.prune(self._config.keep_checkpoints, _best_checkpoint))

    def load_best(self, best: Best | None) -> None:
        """Load the best epoch's weights: the first model's from the model file, and any others from its checkpoint."""
        backend = self._backend
        read_weights(backend, TensorReader.of_model_file(self._folder.model), in_first_model)
        if best and not all(map(in_first_model, backend.shapes | backend.buffer_shapes)):
            path = self._store.folder / best.checkpoint
            if damage := find_damage(path):
                raise ShardwiseError(f"{path} is damaged: {damage}.")
            read_weights(backend, Checkpoint.open(path).exported_tensors, lambda name: not in_first_model(name))


def repair_model(folder: RunFolder, best: Best | None = None) -> None:
    """Export the model file again if it is missing or damaged, or is not that of `best`. All ranks call this."""

    def examine() -> tuple[str | None, int | None, int | None]:
        damage = find_model_damage(folder.model)
        about = {} if damage else read_description(folder.model)
        return damage or (None if about else "has no description"), about.get("step"), about.get("format")

    damage, step, version = on_main_rank(examine)
    # A job ended between saving and exporting, or its model came from a checkpoint that has since been damaged.
    is_stale = best is not None and step != best.step
    if not (damage or is_stale or version == 1):
        return
    try:
        best = best or best_of(CheckpointStore(folder.checkpoints).newest_whole())
        lost = find_damage(folder.checkpoints / best.checkpoint) if best else "the run has none"
    except ShardwiseError as error:
        lost = str(error).rstrip(".")
    if lost and (damage or is_stale):
        fault = damage or "is not of the best epoch"
        raise ShardwiseError(f"{folder.model} {fault}, and the best epoch's checkpoint cannot replace it: {lost}.")
    if best and not lost:
        on_main_rank(lambda: _replace_if_wrong(folder, best, damage, step))


def _replace_if_wrong(folder: RunFolder, best: Best, damage: str | None, step: int | None) -> None:
    if not damage and step == best.step:  # format 1 has no checksum
        if same_weights(folder.model, Checkpoint.open(folder.checkpoints / best.checkpoint)):
            return
        damage = "differs from its checkpoint"
    if damage:
        logger.warning("%s %s. It is exported again from %s.", folder.model, damage, best.checkpoint)
    if damage and folder.model.exists():  # kept, since it may have been edited on purpose
        names = (folder.model.with_name(f"damaged_{number}_{folder.model.name}") for number in count(1))
        folder.model.rename(next(name for name in names if not name.exists()))
    _export(folder, best)


def _export(folder: RunFolder, best: Best) -> None:
    about = {key: value for key, value in folder.read_about().items() if key not in ("identity", "initial_weights")}
    description = about | {"step": best.step, "epoch": best.epoch, "metrics": best.metrics}
    export_model(Checkpoint.open(folder.checkpoints / best.checkpoint), folder.model, description)


def _best_checkpoint(checkpoint: Checkpoint) -> str | None:
    best = best_of(checkpoint)
    return best.checkpoint if best else None
