"""Which samples each worker keeps, and how they form its units."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from shardwise.errors import ShardwiseError

Unit = list[int]
Orders = list[list[int]]
"""For each worker, the numbers of its units in the order of an epoch."""


class Units:
    """Each worker's units. The samples are cut into global batches, and a worker keeps the same columns of each."""

    def __init__(self, samples: Sequence[int], batch_size: int, workers: int, single_examples: bool) -> None:
        if not 1 <= workers <= batch_size:
            raise ShardwiseError(
                f"A batch of {batch_size} cannot be shared by {workers} sorter workers: each needs a sample of it."
            )
        shares = [len(columns) for columns in np.array_split(range(batch_size), workers)]
        owners = np.resize(np.repeat(range(workers), shares), len(samples))
        dealt = np.asarray(samples, dtype=np.int64)
        self._samples: list[list[int]] = [dealt[owners == worker].tolist() for worker in range(workers)]
        self._sizes = [1] * workers if single_examples else shares
        self._per_step = shares if single_examples else [1] * workers
        self.counts = [ceil(len(own) / size) for own, size in zip(self._samples, self._sizes, strict=True)]
        self.steps = ceil(len(samples) / batch_size)
        self.largest = self._sizes[0]

    def of_step(self, orders: Orders, step: int) -> list[list[Unit]]:
        """Return each worker's units in one step. In the last, a worker may have none left."""
        return [
            [own[number * size : (number + 1) * size] for number in order[step * count : (step + 1) * count]]
            for own, size, count, order in zip(self._samples, self._sizes, self._per_step, orders, strict=True)
        ]
