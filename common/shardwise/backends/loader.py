"""What a backend sees of a prepared loader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from shardwise.distributed.batching import BatchPlan, MicroBatch


@dataclass(frozen=True)
class WholeBatch:
    """A replica's micro-batches of one batch, for a pipeline. Their data are read only if the stage asks for them."""

    micro_batches: list[MicroBatch]
    data: Iterator[Any]


class ShardedLoader(DataLoader):
    """A DataLoader that yields this rank's part of each of the script's batches. Its length counts those batches.

    Any attribute that it lacks is that of the script's own loader.
    """

    def __init__(self, loader: DataLoader, plan: BatchPlan) -> None:
        self.base_dataloader, self.plan = loader, plan

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # a copy that is still being built
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)
