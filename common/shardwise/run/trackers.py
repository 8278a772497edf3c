"""TensorBoard, W&B and MLflow, through Accelerate's trackers. A resumed run carries on its entry in each."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker

from shardwise.errors import ShardwiseError
from shardwise.run.experiment import flatten
from shardwise.utils.files import write_json

logger = logging.getLogger(__name__)


def require_installed(names: Sequence[str]) -> None:
    """Refuse a tracker whose package is not installed."""
    for name in names:
        if not find_spec(name):
            raise ShardwiseError(f"--log_with {name} needs a package that is not installed: pip install {name}")


class Trackers:
    """Sends rank 0's rows to trackers. One that cannot start is an error; one that fails later is dropped."""

    def __init__(self, names: Sequence[str], folder: Path, about: Mapping[str, Any], resumed_step: int) -> None:
        self._folder, self._project, self._step = folder.resolve(), f"shardwise-{about['recipe']}", resumed_step
        self._settings = {key: _plain(value) for key, value in flatten(about["config"])}
        record = folder / "trackers.json"
        self._ids: dict[str, str] = {}
        with suppress(FileNotFoundError, ValueError):  # without its ids, the run gets new entries
            self._ids = json.loads(record.read_bytes())
        self._trackers: dict[str, GeneralTracker] = {}
        starters = {"tensorboard": self._tensorboard, "wandb": self._wandb, "mlflow": self._mlflow}
        for name in dict.fromkeys(names):
            try:
                self._trackers[name] = starters[name]()
            except Exception as error:  # each library has its own kinds
                raise ShardwiseError(f"--log_with {name} could not start: {error}") from error
            if self._ids:
                write_json(record, self._ids)

    def _tensorboard(self) -> GeneralTracker:
        # Hides the steps after the checkpoint, which are about to be taken again.
        tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=self._step + 1)
        tracker.start()
        return tracker

    def _wandb(self) -> GeneralTracker:
        run_id = self._ids.setdefault("wandb", secrets.token_hex(8))
        project = os.environ.get("WANDB_PROJECT", self._project)
        tracker = WandBTracker(project, id=run_id, resume="allow", name=self._folder.name, dir=self._folder)
        tracker.start()
        tracker.store_init_configuration(self._settings)
        # W&B's own step may not go back, as a resumed run's does.
        tracker.run.define_metric("*", step_metric="step")
        return tracker

    def _mlflow(self) -> GeneralTracker:
        tracker = MLflowTracker(self._project, run_id=self._ids.get("mlflow"), run_name=self._folder.name)
        tracker.start()
        if "mlflow" not in self._ids:  # it refuses a second value for a parameter
            tracker.store_init_configuration(self._settings)
        self._ids["mlflow"] = tracker.active_run.info.run_id
        return tracker

    def log(self, row: Mapping[str, Any]) -> None:
        step, values = row["step"], {key: value for key, value in row.items() if key != "step"}
        ways: dict[str, Callable[[GeneralTracker], None]] = {
            "tensorboard": lambda tracker: tracker.log(values, step),
            "wandb": lambda tracker: tracker.log(dict(row)),
            "mlflow": lambda tracker: tracker.log(values, step, synchronous=False),
        }
        self._each(lambda name, tracker: ways[name](tracker))

    def finish(self) -> None:
        self._each(lambda _, tracker: tracker.finish())
        self._trackers.clear()

    def _each(self, action: Callable[[str, GeneralTracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(name, tracker)
            except Exception as error:
                del self._trackers[name]
                logger.warning("%s has failed, and gets no more rows: %s", name, error)


def _plain(value: Any) -> Any:
    return value if isinstance(value, bool | int | float | str) else json.dumps(value)
