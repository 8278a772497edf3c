"""Clipping by the global norm, on CPUs.

There torch's float32 norm adds squares one after another, and is off by 3e-4 at a million elements. The error
depends on how the gradient is sharded, so backends would take different steps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.distributed import traffic

_RUN = 2048


@torch.no_grad()
def clip_gradients(gradients: Sequence[Tensor], max_norm: float, are_shards: bool) -> Tensor:
    """Scale them in place as torch does, and return the norm that they had."""
    norms = [torch.zeros(1)]
    for gradient in gradients:
        flat = gradient.reshape(-1)
        whole = len(flat) - len(flat) % _RUN
        norms += [torch.linalg.vector_norm(runs, dim=1) for runs in (flat[:whole].view(-1, _RUN), flat[None, whole:])]
    squared = torch.cat(norms).double().square().sum()
    if are_shards:
        traffic.all_reduce(squared)
    norm = squared.sqrt().float()
    if not (factor := max_norm / (norm + 1e-6)) >= 1:  # a NaN spreads, and stops the run
        torch._foreach_mul_(list(gradients), factor)
    return norm
