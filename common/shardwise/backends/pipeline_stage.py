"""One rank's slice of a layered model, as the pipeline engine and evaluation call it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.backends.placement import Placement
from shardwise.models.layers import LayerStack


class Stage(nn.Module):
    """Takes and returns one packed tensor: the engine would run a whole backward pass for each of several."""

    def __init__(
        self, layers: LayerStack, input_rows: tuple[int, ...] | None, is_last: bool, autocast: Callable[[], Any]
    ) -> None:
        super().__init__()
        self.layers, self._input_rows, self._is_last, self._autocast = layers, input_rows, is_last, autocast

    def forward(self, packed: Tensor) -> Tensor:
        with self._autocast():
            output = self.layers(*(packed.split(self._input_rows) if self._input_rows else [packed]))
        if self._is_last:
            return output.float()
        return output.contiguous() if isinstance(output, Tensor) else torch.cat(output)


class PipelinedModel(nn.Module):
    """The whole model, for evaluation: a call passes the input down the stages, and gives every stage the output.

    So recipes evaluate and roll out as on any other backend. The engine's own `eval_batch` returns only the last
    micro-batch, or crashes after training.
    """

    def __init__(self, stage: Stage, placement: Placement, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.stage, self._place, self._group = stage, placement, group

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        place = self._place
        if not place.is_first_stage:
            previous = place.rank_of_stage(place.stage - 1)
            x = _transfer(None, x.device, lambda tensor: dist.recv(tensor, previous))
        x = self.stage(x)
        if not place.is_last_stage:
            _transfer(x, x.device, lambda tensor: dist.send(tensor, place.rank_of_stage(place.stage + 1)))
        last = place.rank_of_stage(place.stages - 1)
        return _transfer(x if place.is_last_stage else None, x.device, lambda t: dist.broadcast(t, last, self._group))


_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_AXES = 8


def _transfer(tensor: Tensor | None, device: torch.device, move: Callable[[Tensor], object]) -> Tensor:
    """Move a tensor to ranks that give None, and know neither its type nor its shape."""
    header = torch.full((1 + _MOST_AXES,), -1, device=device)
    if tensor is not None:
        header[: 1 + tensor.ndim] = torch.tensor([_DTYPES.index(tensor.dtype), *tensor.shape])
    move(header)
    if tensor is None:
        dtype, *shape = (number for number in header.tolist() if number >= 0)
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
    tensor = tensor.contiguous()
    move(tensor)
    return tensor
