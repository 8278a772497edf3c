"""Runs that are measured in steps: --max_steps, --epoch_steps, accumulation and streams."""

import json
import math
from itertools import batched, count, islice

import pytest
import torch
from torch import nn

from launching import ROOT, SEVERAL, as_json, launcher, run_here, succeed
from shardwise import ShardwiseError, warmup_cosine

import stepped  # isort: skip (launching has put it on the path)

SCRIPT = ROOT / "tests/scripts/stepped.py"


def command(folder, **options):
    return [SCRIPT, "--output", folder, *(item for name, value in options.items() for item in (f"--{name}", value))]


def column(folder, name, key=None):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[key or name] for row in rows if name in row]


def plain_losses(source, steps):
    """The same training in PyTorch alone: two batches to a step, and what is left at the end of a pass."""
    config = stepped.Config(source=source)
    torch.manual_seed(0)
    model, loader, losses = nn.Linear(2, 1), stepped.training_loader(config), []
    optimizer = torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)
    scheduler = warmup_cosine(optimizer, 1, config.warmup_steps)
    for batches in islice((pair for _ in count() for pair in batched(loader, 2)), steps):
        loss = sum(stepped.loss_of(model, x) for x in batches) / 2
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item() * 2 / len(batches))
    return losses


def assert_trained_as_plain(folder, source, steps):
    assert column(folder, "loss") == pytest.approx(plain_losses(source, steps), rel=1e-5)


@pytest.mark.parametrize(
    "source, options, validated",
    [
        ("list", {"epochs": 2}, [3, 6]),
        ("list", {"max_steps": 7}, [3, 6, 7]),
        ("list", {"epoch_steps": 2, "epochs": 4}, [2, 4, 6, 8]),
        ("stream", {"epochs": 2}, [3, 6]),
        ("stream", {"max_steps": 7}, [3, 6, 7]),
        ("stream", {"max_steps": 7, "epoch_steps": 4}, [4, 7]),
        ("endless", {"max_steps": 7, "epoch_steps": 3}, [3, 6, 7]),
    ],
)
def test_a_run_stopped_after_every_step_trains_as_plain_pytorch(tmp_path, source, options, validated):
    steps, whole, pieces = validated[-1], tmp_path / "whole", tmp_path / "pieces"
    run_here(command(whole, source=source, **options))
    run_here(*(command(pieces, source=source, stop_at_step=step, **options) for step in range(1, steps + 1)))
    assert_trained_as_plain(whole, source, steps)
    assert (pieces / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    assert column(whole, "val/loss", "step") == validated
    summary = json.loads((pieces / "summary.json").read_text())
    assert (summary["status"], summary["epochs"], summary["metrics"]["test/samples"]) == ("finished", len(validated), 5)


@pytest.mark.parametrize("source", ["list", "stream"])
def test_more_steps_carry_a_run_on_from_its_next_batch(tmp_path, source):
    run_here(*(command(tmp_path, source=source, max_steps=steps) for steps in (4, 4, 8)))
    assert_trained_as_plain(tmp_path, source, 8)
    assert column(tmp_path, "val/loss", "step") == [3, 4, 6, 8]
    with pytest.raises(ShardwiseError, match="max_steps was 8 and is now 5"):
        run_here(command(tmp_path, source=source, max_steps=5))


def test_the_schedule_spans_the_steps_and_is_stretched_with_them(tmp_path):
    run_here(*(command(tmp_path, max_steps=steps, epochs=9, warmup_steps=0) for steps in (4, 8)))
    shares = [step / 4 for step in range(4)] + [step / 8 for step in range(4, 8)]
    assert column(tmp_path, "lr") == pytest.approx([0.025 * (1 + math.cos(math.pi * share)) for share in shares])


def test_a_stream_resumes_on_other_ranks(tmp_path):
    options = {"source": "endless", "max_steps": 7, "epoch_steps": 3}
    run_here(command(tmp_path, stop_at_step=2, **options))
    succeed(*launcher("ddp"), SEVERAL, as_json([command(tmp_path, stop_at_step=5, **options)]))
    run_here(command(tmp_path, **options))
    assert_trained_as_plain(tmp_path, "endless", 7)
