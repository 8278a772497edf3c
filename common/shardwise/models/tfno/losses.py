"""neuraloperator's relative errors, as means over the batch and the channels of (batch, channels, *grid) tensors.

They are the same in any units. An all-zero target has no relative error: it counts as 1, or as 0 if the prediction is
zero too, and gives no gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError


def relative_l2(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the L2 norm of the error over that of the target."""
    return _relative(_l2_norm, prediction, target)


def relative_h1(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the relative error in the H1 norm, which adds the periodic central differences on the unit cube."""
    return _relative(_h1_norm, prediction, target)


def _relative(norm: Callable[[Tensor], Tensor], prediction: Tensor, target: Tensor) -> Tensor:
    # Not neuraloperator's own losses: their import shows in a launch's time, and their many operations in a step's.
    prediction, target = _comparable(prediction, target)
    grid = tuple(range(2, target.ndim))
    # In units of the target's peak, so that no square underflows or overflows.
    peak = target.detach().abs().amax(grid, keepdim=True)
    is_zero = peak == 0
    unit, is_zero = peak.masked_fill(is_zero, torch.inf), is_zero.flatten(1)
    errors = norm((prediction - target) / unit) / (norm(target / unit) + is_zero)
    return (errors + (is_zero & prediction.any(grid))).mean()


def _l2_norm(field: Tensor) -> Tensor:
    return torch.linalg.vector_norm(field.flatten(2), dim=2)


def _h1_norm(field: Tensor) -> Tensor:
    slopes = [(field.roll(-1, axis) - field.roll(1, axis)) * (field.shape[axis] / 2) for axis in range(2, field.ndim)]
    return _l2_norm(torch.stack([field, *slopes], dim=2))


def _comparable(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in float32 at least, since sums of squared derivatives overflow float16."""
    if prediction.shape != target.shape or not 3 <= target.ndim <= 5:
        raise ShardwiseError(
            "The prediction and the target must both be (batch, channels, a grid of 1 to 3 axes), "
            f"but have shapes {tuple(prediction.shape)} and {tuple(target.shape)}."
        )
    dtype = torch.promote_types(torch.result_type(prediction, target), torch.float32)
    return prediction.to(dtype), target.to(dtype)
