"""The run object: all that a recipe needs around its loop."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import torch

from shardwise.accelerator.accelerator import Accelerator
from shardwise.accelerator.ema import EMA
from shardwise.accelerator.gpu.capture import CHECKED_REPLAYS
from shardwise.accelerator.loading.passes import PreparedLoader
from shardwise.backends.loader import ShardedLoader
from shardwise.checkpoints.progress import Best, Progress
from shardwise.checkpoints.registered import Stateful
from shardwise.checkpoints.store import CheckpointStore
from shardwise.config import RunConfig, default_values, inherit_options
from shardwise.distributed.collectives import from_each_rank, on_main_rank
from shardwise.distributed.step_sync import StepSync, StopFlags
from shardwise.errors import ShardwiseError
from shardwise.run.checkpointing import Checkpointer, repair_model
from shardwise.run.console import log_to_file
from shardwise.run.epochs import Epochs
from shardwise.run.folder import RunFolder, new_folder_name
from shardwise.run.initial_weights import InitialWeights, identify_initial_weights
from shardwise.run.machines import Keepalive, check_same, check_shared
from shardwise.run.reporter import Reporter
from shardwise.run.stopping import BEFORE_ABANDONING, EXIT_INTERRUPTED, SignalWatch, Stop
from shardwise.run.summary import describe_launch, describe_setup, format_metrics, opening_lines
from shardwise.run.timing import Profiling, StepTimer
from shardwise.run.trackers import require_installed

Measure = Callable[[Any], Mapping[str, torch.Tensor]]
"""Takes a micro-batch, and returns means over it by name."""

logger = logging.getLogger(__name__)


class Run:
    """Logs, saves, resumes and stops a training loop without hiding it. Every rank makes the same calls."""

    def __init__(self, accelerator: Accelerator, config: RunConfig) -> None:
        require_installed(config.trackers)
        self._accelerator, self._config, self._clock = accelerator, config, accelerator.clock
        self._recipe = Path(sys.argv[0]).stem
        self.folder = config.output or self._new_folder()
        self.progress = Progress()
        self._folder = RunFolder(self.folder)
        self._registered: dict[str, Stateful] = {}
        self._sync = StepSync(accelerator.device)
        self._ema: EMA | None = None
        self._new_best: Best | None = None
        self._test_metrics: dict[str, float] = {}
        self._last_words: list[str] = []
        self._started = self._in_epoch = self._in_batches = self._read_only = False

    def _new_folder(self) -> Path:
        return on_main_rank(lambda: new_folder_name(self._recipe, self._accelerator.launcher.outermost))

    def __enter__(self) -> Self:
        self._keepalive, backend = Keepalive(), self._accelerator.backend
        launch = {"recipe": self._recipe, "backend": backend.name, "precision": self._accelerator.mixed_precision}
        check_same("options", launch | self._config.resolved())
        check_same(f"settings for {backend.name}", backend.settings())
        inherit_options(self._config, self.inherited().get("config") or {})
        self._initial_weights = on_main_rank(lambda: identify_initial_weights(self._config.resolved()))
        # Before data and model are built, so that a clash is reported at once. A new folder waits for `start`.
        on_main_rank(lambda: self._acquire_folder({}) if self.folder.exists() else None)
        check_shared(self.folder)
        return self

    def _acquire_folder(self, record: dict[str, Any]) -> None:
        given = {"config": self._config.resolved(), "initial_weights": self._initial_weights}
        self._folder.acquire(given | record, default_values(self._config))

    def register(self, name: str, owner: Stateful) -> None:
        """Have checkpoints carry an object's `state_dict()`. Call this before `start`."""
        if self._started or name in self._registered:
            raise ShardwiseError(f"Register {name!r} once, and before run.start().")
        self._registered[name] = owner

    def inherited(self) -> dict[str, Any]:
        """Return what was given as `export` with the weights that this run will resume or start from; else nothing."""
        source = self._config.init_from
        return on_main_rank(lambda: self._folder.read_about() or (InitialWeights(source).describe() if source else {}))

    def has_weights(self) -> bool:
        """Return whether `start` will load a checkpoint or `init_from`, so the model needs no weights of its own."""
        return on_main_rank(lambda: bool(self._config.init_from or CheckpointStore(self._folder.checkpoints).paths()))

    def start(self, data: str = "", identity: Mapping[str, Any] = {}, export: Mapping[str, Any] = {}) -> None:
        """Open the run folder and resume from it, once everything has been prepared.

        Args:
            data: One line on the data, for the log.
            identity: JSON values outside the config that a resumed run must share, such as a vocabulary.
            export: JSON values that using the model needs, to be stored in model.safetensors.
        """
        accelerator, config, resolved = self._accelerator, self._config, self._config.resolved()
        accelerator.finish_preparing()
        if not accelerator.loaders:
            raise ShardwiseError("There is no batch to train on. Prepare a training loader before run.start().")
        accumulation = accelerator.gradient_accumulation_steps
        if accumulation > 1 and not accelerator.gradient_state.sync_with_dataloader:
            raise ShardwiseError(
                "A run saves after each epoch, so a step cannot span two: leave sync_with_dataloader on."
            )
        self._epochs = epochs = Epochs(config, accelerator.loaders[0], accumulation)
        identity = {**identity, "steps_per_epoch": epochs.steps_per_epoch}
        check_same("data", json.loads(json.dumps(identity)))
        on_main_rank(lambda: self._acquire_folder({"identity": identity}))
        self._read_only = bool(config.trial_steps) and on_main_rank(self._folder.has_weights)
        previous = on_main_rank(self._folder.intact_summary)
        unit = "max_steps" if config.max_steps else "epochs"
        is_long_enough = previous.get(unit, 0) >= getattr(config, unit)
        if previous.get("status") == "finished" and is_long_enough and "metrics" in previous:
            if not self._read_only:
                repair_model(self._folder)
            logger.info("%s is already finished; a larger --%s would carry it on.", self.folder, unit)
            logger.info(format_metrics(previous["metrics"]))
            raise Stop("finished", 0)
        if self._read_only:
            self.folder = self._new_folder()
            logger.info("This trial leaves %s as it is, and saves nothing.", self._folder.path)

        self._setup = setup = describe_setup(accelerator)
        for line in opening_lines(accelerator, setup, str(epochs), data, self.folder):
            logger.info(line)
        self._ema = EMA(accelerator, config.ema_decay) if config.ema_decay else None
        registered = self._registered | ({"shardwise.stream": epochs} if epochs.is_counted else {})
        self._checkpointer = Checkpointer(self._folder, config, accelerator, registered, self._ema)
        self._clock.enter("loading")
        self.progress = self._checkpointer.restore()
        if not self._read_only:
            self._checkpointer.repair(self.progress)
        self._clock.enter("other")
        if self._checkpointer.latest:
            logger.info("Resuming after step %d, from %s.", self.progress.step, self._checkpointer.latest)
        if (config.stop_at_step or math.inf) <= self.progress.step < (epochs.total_steps or math.inf):
            logger.info(
                "The run has reached --stop_at_step %d. Raise it or leave it out to go on.", config.stop_at_step
            )
            raise Stop("stopped", 0)

        output = RunFolder(self.folder) if self._read_only else self._folder
        record = {"recipe": self._recipe, "config": resolved, **export, "identity": identity}
        on_main_rank(lambda: self._write_records(output, record))
        log_to_file(output.log)
        launched_at, first_steps = (
            accelerator.launcher.outermost.create_time(),
            1 + accelerator.captures * CHECKED_REPLAYS,
        )
        self._timer = StepTimer(config, launched_at, 12 * setup["local_parameters"], first_steps)
        self._reporter = Reporter(output, accelerator, config, self.progress, setup, epochs, tracks=not self._read_only)
        self._profiling = Profiling(config.profile_steps, self.folder, accelerator.device)
        self._signals = SignalWatch()
        BEFORE_ABANDONING[:] = [self._summarise_failure]
        self._started = True
        self._reporter.summarise("running", self._timer, {})

    def _write_records(self, output: RunFolder, record: dict[str, Any]) -> None:
        began_with = self._folder.read_about().get("initial_weights") if self._checkpointer.latest else None
        record = record | {"initial_weights": began_with or self._initial_weights}
        output.path.mkdir(parents=True, exist_ok=True)
        output.write_records(record, describe_launch(self._accelerator))

    # Training

    def epochs(self) -> Iterator[int]:
        """Yield the epochs that remain, counted from 1. Each ends in a checkpoint."""
        progress, patience = self.progress, self._config.patience or math.inf
        if progress.ended:
            logger.info("The recipe ended training after epoch %d, so no further one is run.", progress.epochs_done)
        while self._epochs.remain(progress) and not progress.ended:
            if progress.best and progress.epochs_done - progress.best.epoch >= patience:
                logger.info("No better score for %d epoch(s): training ends here.", patience)
                return
            self._in_epoch = True
            yield progress.epochs_done + 1
            if self._config.max_steps and not progress.batches_done:
                raise ShardwiseError("An epoch took no step in run.batches(), so --max_steps would never be reached.")
            self._close_epoch()
            if progress.step == self._config.stop_at_step and self._epochs.remain(progress):
                self._stop("stopped", 0, "Stopped as asked")

    def batches(self, loader: ShardedLoader) -> Iterator[Any]:
        """Yield this rank's micro-batches of what remains of the epoch, with the trained models in training mode."""
        accelerator = self._accelerator
        sizes: list[int] = []  # of the step's batches
        for model in accelerator.trained_models:
            model.train()
        self._timer.start_step()
        self._clock.enter("data")
        for batch in self._epochs.read(cast(PreparedLoader, loader), self.progress):
            micro_batch, optimizers = accelerator.micro_batch, accelerator.optimizers
            lr = (optimizers[0].param_groups[0].get("lr") or 0) if optimizers else 0
            ends_pass = loader.end_of_dataloader
            self._clock.enter("forward_backward")
            self._in_batches = True
            try:
                yield batch
            finally:
                self._in_batches = False
            if micro_batch and micro_batch.is_last:
                sizes.append(micro_batch.batch_samples)
                if accelerator.sync_gradients:
                    self._clock.enter("other")
                    self._epochs.count_step(micro_batch.key, ends_pass)
                    self._close_step(float(lr), sizes)
                    sizes = []
            self._clock.enter("data")
        self._clock.enter("other")

    def _close_step(self, lr: float, sizes: list[int]) -> None:
        progress, config = self.progress, self._config
        progress.step += 1
        progress.batches_done += 1
        self._timer.end_step(sum(sizes))
        self._profiling.end_step()
        record = partial(self._record_step, progress.step, progress.epochs_done + 1, lr)
        loss, full = self._accelerator.loss_share, self._accelerator.gradient_accumulation_steps
        if len(sizes) < full:  # the gradient of a short last step is smaller, but its mean loss is not
            loss = loss * (full / len(sizes))
        agreed = self._sync.exchange(self._flags(), loss, record)
        self._stop_if_asked(agreed)
        if config.trial_steps and progress.step >= config.trial_steps:
            raise Stop("stopped", 0)
        if self._epochs.is_over(progress):
            return  # validation and the epoch's checkpoint come next
        if progress.step == config.stop_at_step:
            self._stop("stopped", 0, "Stopped as asked")
        if agreed.checkpoint_due or (config.checkpoint_every and progress.step % config.checkpoint_every == 0):
            self._save()

    def _record_step(self, step: int, epoch: int, lr: float, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._diverged(step, f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}")
        self._reporter.step(step, epoch, loss, lr)

    def _close_epoch(self) -> None:
        progress = self.progress
        progress.epochs_done, progress.batches_done, self._in_epoch = progress.epochs_done + 1, 0, False
        # Not before now: a checkpoint may name as the best only one that exists, or itself.
        if self._new_best or progress.best is None or progress.best.score is None:
            progress.best, self._new_best = self._new_best or Best(progress.step, progress.epochs_done, None, {}), None
        self._save()

    # Evaluation

    def evaluate(self, loader: ShardedLoader, measure: Measure) -> dict[str, float]:
        """Average `measure`, which returns means over a micro-batch, over all samples, and add their count `samples`.

        Where the data set has `targets_per_sample`, the means and the count are over targets. With `ema_decay`,
        the models have their averaged weights meanwhile.
        """
        self._clock.enter("evaluation")
        self._timer.start_step()
        with self._ema.applied() if self._ema else nullcontext():
            means = _evaluate(self._accelerator, loader, measure, self._close_evaluation_step)
        self._clock.enter("other")
        return means

    def _close_evaluation_step(self) -> None:
        if not self._in_batches:  # inside a training step, there is no consistent state to save
            self._timer.end_step()
            self._stop_if_asked(self._sync.exchange(self._flags()))

    def validate(self, metrics: Mapping[str, float], score: str, higher_is_better: bool = False) -> None:
        """Log the epoch's validation metrics. The one named by `score` picks the best epoch."""
        if self._in_batches or not self._in_epoch:
            raise ShardwiseError("Call run.validate inside run.epochs(), after the epoch's batches.")
        self._sync.settle()
        progress = self.progress
        # Rank 0's numbers decide, so that no rank can come to another conclusion.
        logged = on_main_rank(lambda: {f"val/{key}": value for key, value in metrics.items()})
        value = -logged[f"val/{score}"] if higher_is_better else logged[f"val/{score}"]
        if not math.isfinite(value):
            raise self._diverged(progress.step, f"val/{score} is NaN or infinite")
        is_best = progress.best is None or progress.best.score is None or value < progress.best.score
        if is_best:
            self._new_best = Best(progress.step, progress.epochs_done + 1, value, logged)
        self._reporter.validation(progress.step, progress.epochs_done + 1, logged, is_best)

    def end_training(self, reason: str) -> None:
        """Make this epoch the last. Unlike `break`, it holds for a run that is resumed before it has finished."""
        self.progress.ended = True
        logger.info("%s: training ends here.", reason)

    def load_best(self) -> None:
        """End training, and put the best epoch's weights into the model."""
        if self._in_epoch:  # the recipe left its loop by `break`
            self._close_epoch()
        self._epochs.close()
        if self._read_only:  # its best epoch was not saved
            raise Stop("stopped", 0)
        self._checkpointer.load_best(self.progress.best)
        self._ema = None  # the models now hold the best epoch's average, which the latest must not replace

    def report_test(self, metrics: Mapping[str, float], show: bool = True) -> None:
        """Put test metrics in summary.json, over any earlier ones of the same name, and show them as the run ends."""
        logged = {f"test/{key}": value for key, value in metrics.items()}
        self._test_metrics |= logged
        if show:
            self._last_words.append(format_metrics(logged))

    # Saving and stopping

    def _flags(self) -> StopFlags:
        return StopFlags(
            self._signals.received, self._timer.out_of_time, self._timer.checkpoint_due, self._timer.slow_step
        )

    def _stop_if_asked(self, agreed: StopFlags) -> None:
        if agreed.signal or agreed.out_of_time:
            self._stop("interrupted", EXIT_INTERRUPTED, "Interrupted" if agreed.signal else "The time limit is near")

    def _stop(self, status: str, code: int, reason: str) -> None:
        self._save()
        saved = f"{reason}: step {self.progress.step} is saved. Run again with --output {self.folder} to go on."
        self._last_words.append(f"{reason}." if self._read_only else saved)
        raise Stop(status, code)

    def _save(self) -> None:
        self._sync.settle_for_save()  # a step is saved only when its loss is known to be finite
        if self._read_only or self._checkpointer.has(self.progress):
            return
        self._clock.enter("checkpoint")
        with self._timer.saving():
            self._reporter.flush()
            try:
                self._checkpointer.save(self.progress)
            except FloatingPointError as error:
                raise self._diverged(self.progress.step, str(error)) from error
        self._clock.enter("other")

    def _diverged(self, step: int, cause: str) -> ShardwiseError:
        kept = (
            f"The last good checkpoint is {self._checkpointer.latest}."
            if self._checkpointer.latest
            else "Nothing was saved."
        )
        return ShardwiseError(f"Training diverged at step {step}: {cause}. {kept}")

    def _summarise_failure(self) -> None:
        with suppress(OSError):  # a full disk must not hide the first error
            self._reporter.summarise("failed", self._timer, {})

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if not self._started:
                return
            self._setup["cuda_graphs"] = self._accelerator.captures  # the step may have proved not to be capturable
            if error is None or isinstance(error, Stop):
                if error is None and self._in_epoch:
                    self._close_epoch()
                self._sync.settle()
                self._profiling.close()
                self._reporter.summarise(error.status if error else "finished", self._timer, self._test_metrics)
                for line in self._last_words:
                    logger.info(line)
                return
            self._summarise_failure()
            if isinstance(error, FloatingPointError):
                self._sync.settle()
                raise self._diverged(self.progress.step + 1, str(error)) from error
        finally:
            if error is None or isinstance(error, Stop):
                self._keepalive.release()
            BEFORE_ABANDONING.clear()
            self._folder.release()


@torch.no_grad()
def _evaluate(
    accelerator: Accelerator, loader: ShardedLoader, measure: Measure, after_micro_batch: Callable[[], None]
) -> dict[str, float]:
    """Return the means of `measure` and their count, as `samples`. All ranks call this, and get the same."""
    modes = {module: module.training for model in accelerator.models for module in model.modules()}
    for model in accelerator.models:
        model.eval()
    loader.set_epoch(0)
    sums: dict[str, Any] = {}
    count: Any = 0
    for batch in loader:
        means, weight = measure(batch), accelerator.metric_weight()
        count += weight
        # Made on the device: a copy from the host would wait for it.
        counts = weight > 0 if torch.is_tensor(weight) else torch.full((), weight > 0, device=accelerator.device)
        for key, mean in means.items():  # a mean over no targets is NaN
            sums[key] = sums.get(key, 0) + torch.where(counts, mean.double() * weight, 0)
        after_micro_batch()
    parts = from_each_rank((int(count), {key: total.item() for key, total in sums.items()}))
    samples = sum(count for count, _ in parts)
    for model in accelerator.models:
        model.train(modes[model])
    for module, was_training in modes.items():  # the script may keep a layer frozen
        module.training = was_training
    return {key: sum(part[key] for _, part in parts) / (samples or math.nan) for key in sums} | {"samples": samples}
