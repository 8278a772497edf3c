"""Tells the user, and the run folder, how training goes."""

import logging
import time
from typing import Any

from shardwise.backends.accelerator import Accelerator
from shardwise.collectives import from_each_rank
from shardwise.config import RunConfig
from shardwise.files import flush_to_disk, write_json
from shardwise.run import metrics_log, report
from shardwise.run.console import ProgressDisplay
from shardwise.run.curves import plot_curves
from shardwise.run.folder import RunFolder
from shardwise.run.pace import Pace
from shardwise.run.progress import Progress
from shardwise.run.timeline import Timeline
from shardwise.run.trackers import Trackers

_SECONDS_BETWEEN_PLOTS = 120

logger = logging.getLogger(__name__)


class Journal:
    """All ranks may call every method; rank 0 writes."""

    def __init__(
        self,
        folder: RunFolder,
        accelerator: Accelerator,
        config: RunConfig,
        progress: Progress,
        setup: dict[str, Any],
        tracks: bool,
    ) -> None:
        self._folder, self._accelerator, self._config, self._progress = folder, accelerator, config, progress
        self._setup = setup
        self._plotted_at = time.monotonic()
        self._display: ProgressDisplay | None = None
        if accelerator.is_main_process:
            kept = metrics_log.rows_up_to(folder.metrics, progress.step, progress.epochs_done)
            self._rows = metrics_log.RowWriter(folder.metrics, kept)
            self._timeline = Timeline(folder.times, progress.step)
            self._trackers = Trackers(
                config.trackers if tracks else [], folder.path, folder.read_about(), progress.step
            )
            self._display = ProgressDisplay(progress.step, config.epochs * len(accelerator.loaders[0]), config.epochs)

    def step(self, step: int, epoch: int, loss: float, lr: float) -> None:
        if self._display:
            self._display.show(step, epoch, loss, lr)
            self._timeline.note_if_due(step)
            if step % self._config.log_every == 0:
                self._log({"step": step, "epoch": epoch, "loss": loss, "lr": lr})

    def validation(self, step: int, epoch: int, metrics: dict[str, float], is_best: bool) -> None:
        if self._display:
            self._log({"step": step, "epoch": epoch} | metrics)
            shown = report.format_metrics({key: value for key, value in metrics.items() if key != "val/samples"})
            logger.info("epoch %d/%d  %s%s", epoch, self._config.epochs, shown, "  (best)" if is_best else "")
            if time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
                self._plot()

    def _log(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._trackers.log(row)

    def flush(self) -> None:
        """A checkpoint must not reach the disk ahead of the rows that lead up to it."""
        if self._display:
            self._timeline.note(self._progress.step)
            flush_to_disk(self._folder.metrics)

    def summarise(self, status: str, pace: Pace, metrics: dict[str, float]) -> None:
        """Write summary.json. A failed run asks the other ranks nothing: they may be gone."""
        measured = report.measure_rank(self._accelerator)
        ranks = [measured] if status == "failed" else from_each_rank(measured)
        if not self._display:
            return
        best, earlier = self._progress.best, self._folder.intact_summary()
        sent = earlier.get("bytes_sent_per_step") if pace.bytes_sent_per_step is None else pace.bytes_sent_per_step
        summary = {
            "status": status,
            **self._setup,
            "epochs": self._config.epochs,
            "steps": self._progress.step,
            "best_epoch": best and best.epoch,
            "samples_per_second": pace.samples_per_second or earlier.get("samples_per_second"),
            "seconds": measured["seconds"],
            "peak_memory_bytes": max(rank["peak_memory_bytes"] for rank in ranks),
            "bytes_sent_per_step": sent if self._accelerator.backend.counts_bytes else None,
            "ranks": ranks,
            "metrics": (best.metrics if best else {}) | metrics,
        }
        if status != "running":
            self._display.close()
            if metrics:
                self._trackers.log({"step": self._progress.step} | metrics)
        if status not in ("running", "failed"):
            for line in report.cost_line(summary).splitlines():
                logger.info(line)
        if status == "finished":  # the summary comes last, since nothing is written after it says this
            self._plot()
        write_json(self._folder.summary, summary)
        if status not in ("running", "finished"):
            self._plot()
        if status != "running":  # last, since a service may be slow to answer and a preempted job has little time
            self._trackers.finish()

    def _plot(self) -> None:
        plot_curves(metrics_log.read_rows(self._folder.metrics), self._folder.path / "curves.png")
        self._plotted_at = time.monotonic()
