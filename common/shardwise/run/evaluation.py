"""Means over a data set, with each sample counted once however it is divided among the ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwise.backends.accelerator import Accelerator
from shardwise.backends.loader import ShardedLoader
from shardwise.collectives import from_each_rank

Measure = Callable[[Any], Mapping[str, torch.Tensor]]
"""Takes a micro-batch, and returns means over it by name."""


@torch.no_grad()
def evaluate(
    accelerator: Accelerator, loader: ShardedLoader, measure: Measure, after_micro_batch: Callable[[], None]
) -> dict[str, float]:
    """All ranks call this, and get the same means and the count, as `samples`."""
    model = accelerator.backend.model
    was_training = model.training
    model.eval()
    loader.set_epoch(0)
    sums: dict[str, torch.Tensor] = {}
    samples = 0
    for batch in loader:
        micro_batch, means = accelerator.micro_batch, measure(batch)
        assert micro_batch
        samples += micro_batch.weight
        for key, mean in means.items():
            sums[key] = sums.get(key, 0) + mean.double() * micro_batch.weight
        after_micro_batch()
    parts = from_each_rank((samples, {key: total.item() for key, total in sums.items()}))
    samples = sum(count for count, _ in parts)
    model.train(was_training)
    return {key: sum(part[key] for _, part in parts) / samples for key in sums} | {"samples": samples}
