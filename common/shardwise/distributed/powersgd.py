"""PowerSGD (Vogels et al., NeurIPS 2019): ranks average two thin factors of each gradient matrix."""

from collections.abc import Mapping, Sequence
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from shardwise.distributed import traffic
from shardwise.distributed.collectives import rank, ranks
from shardwise.utils.seeding import derive_seed

_WHOLE_MODEL = "all"


class PowerSGD:
    """Compresses gradients by one power iteration a step, and adds what that leaves out to the next gradient.

    Every operation before an all-reduce is linear, so only the mean of the ranks' errors matters to the result.
    """

    def __init__(self, matrix_rank: int, sent_as: torch.dtype, as_one_matrix: bool, seed: int) -> None:
        self._rank, self._sent_as, self._as_one_matrix, self._seed = matrix_rank, sent_as, as_one_matrix, seed
        self._errors: dict[str, Tensor] = {}
        self._right_factors: dict[str, Tensor] = {}

    def allocate(self, parameters: Mapping[str, Tensor]) -> None:
        """Create the factor and the error buffer of each matrix that is worth compressing."""
        shapes = {name: (len(p), p[:1].numel()) for name, p in parameters.items() if p.ndim > 1}
        if self._as_one_matrix:
            side = isqrt(sum(p.numel() for p in parameters.values()) - 1) + 1
            shapes = {_WHOLE_MODEL: (side, side)}
        self._errors, self._right_factors = {}, {}
        device = next(iter(parameters.values())).device
        for name, (rows, columns) in shapes.items():
            if 2 * (rows + columns) * self._rank < rows * columns:  # or it is sent whole
                generator = torch.Generator().manual_seed(derive_seed("powersgd", self._seed, name))
                self._right_factors[name] = torch.randn(columns, self._rank, generator=generator).to(device)
                self._errors[name] = torch.zeros(rows, columns, device=device)

    @torch.no_grad()
    def average(self, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        """Replace this rank's gradients by an estimate of the mean over ranks."""
        if _WHOLE_MODEL not in self._errors:
            self._average(gradients, loss_scale)
            return
        flat = [gradient.view(-1) for gradient in gradients.values()]
        flat.append(flat[0].new_zeros(self._errors[_WHOLE_MODEL].numel() - sum(map(len, flat))))
        square = torch.cat(flat)
        self._average({_WHOLE_MODEL: square}, loss_scale)
        torch._foreach_copy_(flat, square.split(list(map(len, flat))))

    def _average(self, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        if loss_scale != 1:  # errors outlive a loss scale
            torch._foreach_div_(list(gradients.values()), loss_scale)
        # In new memory: a product's rounding depends on alignment, which in DDP's buckets differs after a resume.
        matrices = {name: gradients[name].view_as(error) + error for name, error in self._errors.items()}
        whole = [gradient for name, gradient in gradients.items() if name not in matrices]
        lefts = [matrix @ _orthonormal(self._right_factors[name]) for name, matrix in matrices.items()]
        self._all_reduce(lefts + whole)
        lefts = list(map(_orthonormal, lefts))
        rights = [(left.T @ matrix).T for matrix, left in zip(matrices.values(), lefts, strict=True)]
        self._all_reduce(rights)
        # A step that overflowed will be skipped, and must leave no trace.
        is_kept = loss_scale == 1 or all(part.isfinite().all() for part in rights + whole)
        for (name, matrix), left, right in zip(matrices.items(), lefts, rights, strict=True):
            estimate = left @ right.T
            gradients[name].view_as(matrix).copy_(estimate)
            if is_kept:
                self._errors[name] = matrix.sub_(estimate)
                self._right_factors[name].copy_(right)
        if loss_scale != 1:
            torch._foreach_mul_(list(gradients.values()), loss_scale)

    def _all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Average tensors in place, in one message."""
        if tensors:
            sent = torch.cat([tensor.flatten() for tensor in tensors]).div_(ranks()).to(self._sent_as)
            traffic.all_reduce(sent)
            for tensor, part in zip(tensors, sent.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def state_dict(self) -> dict[str, Any]:
        errors = {f"error {rank()} {name}": error for name, error in self._errors.items()}
        return {"ranks": ranks(), "right_factors": self._right_factors} | errors

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sources = [rank()] if state["ranks"] == ranks() else range(state["ranks"])
        for name, factor in state["right_factors"].items():
            self._right_factors[name].copy_(factor)
            error = self._errors[name].zero_()
            for source in sources:
                error.add_(state[f"error {source} {name}"].to(error.device), alpha=1 / len(sources))


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q
