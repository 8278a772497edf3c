"""Divides training into epochs: passes through the loader, or stretches of `epoch_steps` optimizer steps."""

from collections.abc import Generator, Iterator, Mapping
from math import ceil, inf
from typing import Any

from torch.utils.data import IterableDataset

from shardwise.accelerator.loading.passes import PreparedLoader
from shardwise.checkpoints.progress import Progress
from shardwise.config import RunConfig
from shardwise.errors import ShardwiseError


class Epochs:
    """Knows how long a run is, and where in the data each epoch starts and ends.

    The place in the data follows from the steps taken. Where the length is not certain, as for a stream or a batch
    sampler, it is state that checkpoints must hold.
    """

    def __init__(self, config: RunConfig, loader: PreparedLoader, accumulation: int) -> None:
        self._config, self._loader, self._accumulation = config, loader, accumulation
        try:
            self._steps_per_pass: int | None = ceil(len(loader) / accumulation)
        except TypeError:
            self._steps_per_pass = None
        if self._steps_per_pass == 0:
            raise ShardwiseError("There is no batch to train on: the training loader is empty.")
        self.steps_per_epoch = config.epoch_steps or self._steps_per_pass
        self.total_steps = config.max_steps or (self.steps_per_epoch and config.epochs * self.steps_per_epoch)
        self.is_counted = isinstance(loader.dataset, IterableDataset) or not (
            self._steps_per_pass and loader.batch_size
        )
        """Whether the place in the data is counted while reading, and not derived from the step."""
        self._place = (0, 0) if self.is_counted else None  # the pass, and the batches of it that are done
        self._open: Generator[Any] | None = None

    def planned(self, progress: Progress) -> int | None:
        """Return how many epochs the run will have, if that is known."""
        config, length = self._config, self.steps_per_epoch
        if not config.max_steps:
            return config.epochs
        start = progress.step - progress.batches_done
        if start >= config.max_steps or not length:
            return progress.epochs_done if start >= config.max_steps else None
        into_pass = 0 if config.epoch_steps else start % length
        return progress.epochs_done + ceil((config.max_steps - start + into_pass) / length)

    def remain(self, progress: Progress) -> bool:
        """Return whether an epoch is still to be run, or to be closed."""
        if self._config.max_steps:
            return progress.step - progress.batches_done < self._config.max_steps
        return progress.epochs_done < self._config.epochs

    def is_over(self, progress: Progress) -> bool:
        """Return whether the epoch under way has had its last step."""
        config = self._config
        if progress.step >= (config.max_steps or inf):
            return True
        if config.epoch_steps:
            return progress.batches_done >= config.epoch_steps
        into_pass = self._place[1] if self._place else self._steps(progress)[1]
        return progress.batches_done > 0 and into_pass == 0

    def _steps(self, progress: Progress) -> tuple[int, int]:
        """Return the pass through the loader, and the steps of it that are done."""
        if (self._config.max_steps or self._config.epoch_steps) and self._steps_per_pass:
            return divmod(progress.step, self._steps_per_pass)
        return progress.epochs_done, progress.batches_done

    def read(self, loader: PreparedLoader, progress: Progress) -> Iterator[Any]:
        """Yield what remains of the epoch. The caller counts each step before it asks for more."""
        loader.follows_seed = True  # a resumed run must find the same order
        while not self.is_over(progress):
            number, steps = self._steps(progress)
            place = number, steps * self._accumulation
            if self.is_counted and self._place and (self._config.max_steps or self._config.epoch_steps):
                place = self._place
            batches, self._open, step = self._open, None, progress.step
            if batches is None:
                loader.set_epoch(*place)
                batches = iter(loader)  # type: ignore[assignment]
            assert batches
            for batch in batches:
                yield batch
                if progress.step > step and self.is_over(progress) and not loader.end_of_dataloader:
                    self._open = batches if self.is_counted else None  # or a stream would be read again
                    return
            if progress.step == step and (self.is_counted or self._config.epoch_steps):
                raise ShardwiseError(
                    f"There is no batch to train on in pass {place[0] + 1} through the training loader."
                )
            if not self._config.epoch_steps:
                return

    def count_step(self, key: tuple[int, int, int], ends_pass: bool) -> None:
        """Note the batch that has closed a step."""
        _, number, batch = key
        if (batch + 1) % self._accumulation and not ends_pass:
            raise ShardwiseError(
                f"With gradient_accumulation_steps={self._accumulation}, a step ended after batch {batch + 1}, where a "
                "run could not resume. Put each batch of run.batches() inside accelerator.accumulate(), once."
            )
        self._place = (number + 1, 0) if ends_pass else (number, batch + 1)

    def close(self) -> None:
        """End a pass that was kept open for the next epoch."""
        self._open = None

    def __str__(self) -> str:
        length = f"{self.steps_per_epoch} step(s)" if self.steps_per_epoch else "unknown length"
        if self._config.max_steps:
            return f"{self._config.max_steps} step(s), in epochs of {length}"
        return f"{self._config.epochs} epoch(s) of {length}"

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._place, "loader": self._loader.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._place = state["place"]
        self._loader.load_state_dict(state["loader"])
