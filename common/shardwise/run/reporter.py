"""Reports a run's progress: on the screen, in its logs, summary.json and curves.png, and to trackers."""

import logging
import time
from pathlib import Path
from typing import Any

from shardwise.accelerator.accelerator import Accelerator
from shardwise.checkpoints.progress import Progress
from shardwise.config import RunConfig
from shardwise.distributed.collectives import from_each_rank
from shardwise.run.console import ProgressDisplay
from shardwise.run.epochs import Epochs
from shardwise.run.folder import RunFolder
from shardwise.run.summary import ModelFlops, cost_line, format_metrics, measure_rank
from shardwise.run.timing import StepTimer
from shardwise.run.trackers import Trackers
from shardwise.utils import metrics_log
from shardwise.utils.files import flush_to_disk, replacing, write_json
from shardwise.utils.metrics_log import Timeline

_SECONDS_BETWEEN_PLOTS = 120

logger = logging.getLogger(__name__)


class Reporter:
    """Logs steps and validation results, and writes the summary. All ranks may call every method; rank 0 writes."""

    def __init__(
        self,
        folder: RunFolder,
        accelerator: Accelerator,
        config: RunConfig,
        progress: Progress,
        setup: dict[str, Any],
        epochs: Epochs,
        tracks: bool,
    ) -> None:
        self._folder, self._accelerator, self._config, self._progress = folder, accelerator, config, progress
        self._setup, self._planned = setup, epochs.planned(progress)
        self._plotted_at, self._flops = time.monotonic(), ModelFlops(accelerator)
        self._display: ProgressDisplay | None = None
        if accelerator.is_main_process:
            kept = metrics_log.rows_up_to(folder.metrics, progress.step, progress.epochs_done)
            self._rows = metrics_log.RowWriter(folder.metrics, kept)
            self._timeline = Timeline(folder.times, progress.step)
            self._trackers = Trackers(
                config.trackers if tracks else [], folder.path, folder.read_about(), progress.step
            )
            is_known = config.max_steps or config.epoch_steps or not epochs.is_counted
            self._display = ProgressDisplay(progress.step, epochs.total_steps if is_known else None, self._planned)

    def step(self, step: int, epoch: int, loss: float, lr: float) -> None:
        if self._display:
            self._display.show(step, epoch, loss, lr)
            self._timeline.note_if_due(step)
            if step % self._config.log_every == 0:
                self._log({"step": step, "epoch": epoch, "loss": loss, "lr": lr})

    def validation(self, step: int, epoch: int, metrics: dict[str, float], is_best: bool) -> None:
        if self._display:
            self._log({"step": step, "epoch": epoch} | metrics)
            shown = format_metrics({key: value for key, value in metrics.items() if key != "val/samples"})
            logger.info("epoch %d/%s  %s%s", epoch, self._planned or "?", shown, "  (best)" if is_best else "")
            if time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
                self._plot()

    def _log(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._trackers.log(row)

    def flush(self) -> None:
        """Flush the metrics to disk, so that no checkpoint gets there ahead of the rows that lead up to it."""
        if self._display:
            self._timeline.note(self._progress.step)
            flush_to_disk(self._folder.metrics)

    def summarise(self, status: str, timer: StepTimer, metrics: dict[str, float]) -> None:
        """Write summary.json. A failed run asks the other ranks nothing: they may be gone."""
        measured = measure_rank(self._accelerator)
        ranks = [measured] if status == "failed" else from_each_rank(measured)
        flops = self._flops.per_sample() if status in ("finished", "stopped") else None  # others have no time to spare
        if not self._display:
            return
        best, earlier = self._progress.best, self._folder.intact_summary()
        sent = earlier.get("bytes_sent_per_step") if timer.bytes_sent_per_step is None else timer.bytes_sent_per_step
        rate = timer.samples_per_second
        summary = {
            "status": status,
            **self._setup,
            "cuda_graphs": self._accelerator.captures,  # a step may since have proved not to be capturable
            "epochs": self._planned or self._progress.epochs_done,
            **({"max_steps": self._config.max_steps} if self._config.max_steps else {}),
            "steps": self._progress.step,
            "best_epoch": best and best.epoch,
            "samples_per_second": rate or earlier.get("samples_per_second"),
            "model_flops_per_second": flops and flops * rate if rate else earlier.get("model_flops_per_second"),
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
            for line in cost_line(summary).splitlines():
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


def plot_curves(rows: list[dict[str, Any]], path: Path) -> None:
    """Write a PNG of the training loss, the validation metrics and the learning rate."""
    from matplotlib.figure import Figure

    validation = [key for key in dict.fromkeys(key for row in rows for key in row) if key.startswith("val/")]
    panels = {
        "training loss": ["loss"],
        "validation": [key for key in validation if key != "val/samples"],
        "learning rate": ["lr"],
    }
    figure = Figure(figsize=(13, 3.8))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14, top=0.91, wspace=0.28)
    for axes, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True)
        values = []
        for key in keys:
            points = [(row["step"], row[key]) for row in rows if key in row]
            values += [value for _, value in points]
            if points:
                axes.plot(*zip(*points, strict=True), label=key, linewidth=1, marker="." if len(points) < 50 else "")
        if title == "validation" and keys:
            axes.legend()
        if title != "learning rate" and values and 0 < 10 * min(values) < max(values):
            axes.set_yscale("log")
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
