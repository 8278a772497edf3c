"""Prepares a loader as any one of several ranks would, without a launch."""

from math import ceil

from accelerate.state import GradientState

from shardwise.accelerator.loading.loaders import prepare_loader
from shardwise.accelerator.tracking import BatchTracker
from shardwise.distributed.batching import BatchPlan, Placement


def prepared(loader, rank=0, ranks=1, limit=None, seed=None, number=0, **others):
    tracker = BatchTracker()
    result = prepare_loader(
        loader,
        number=number,
        plan_for=lambda size: BatchPlan(size or 0, ranks, limit or ceil((size or 1) / ranks), limit is not None),
        placement=Placement(rank, ranks),
        seed=seed or 0,
        seed_was_given=seed is not None,
        device=None,
        tracker=tracker,
        gradient_state=GradientState(),
        **{"whole_batches": False, "sorting": None} | others,
    )
    result.tracker = tracker
    return result


def on_ranks(make, ranks, **options):
    return [prepared(make(), rank, ranks, **options) for rank in range(ranks)]


def parts(loaders):
    """One pass: for each batch, the data of its real micro-batches in order."""
    batches = {}
    for loader in loaders:
        for data in loader:
            if (piece := loader.tracker.current).samples:
                batches.setdefault(piece.key[2], {})[piece.offset] = data
    return [[batch[offset] for offset in sorted(batch)] for _, batch in sorted(batches.items())]


def rows(loaders):
    """One pass through loaders of plain tensors: each batch, put together again, as a list."""
    return [[row for part in batch for row in part.tolist()] for batch in parts(loaders)]
