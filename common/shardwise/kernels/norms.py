"""The squared 2-norm of many tensors, for clipping.

On a CPU torch's float32 norm adds squares one after another, and is off by 3e-4 at a million elements. The error
depends on how the gradient is sharded, so backends would take different steps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_RUN = 2048


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the sum of all squares, as float64 on `device`."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    tensors = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    norms = torch.cat([*map(_norms_of_runs, tensors)]) if tensors[0].is_cpu else _plain_norms(tensors)
    return norms.double().square().sum().to(device)


def _plain_norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))


def _norms_of_runs(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    whole = len(flat) - len(flat) % _RUN
    runs = (flat[:whole].view(-1, _RUN), flat[None, whole:])
    return torch.cat([torch.linalg.vector_norm(rows, dim=1) for rows in runs])
