"""torch's LSTM, as a block that the backends can shard, recompute and compile."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Recurrence(nn.LSTM):
    """Maps [streams, window, width] and a state of [streams, 2, layers, width] to the same; the state is detached."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__(width, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0)

    # Compiling would unroll the window, in place of one call to oneDNN or cuDNN.
    @torch.compiler.disable
    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # nn.LSTM.forward moves weights that were swapped into a new cuDNN buffer, which FSDP would never gather into.
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if not x.is_cpu:
            return self._run(x, state, weights)
        # Few CPUs have LSTM kernels for low precisions, and oneDNN fails on those that don't.
        dtype = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast("cpu", enabled=False):
            y, state = self._run(x.to(dtype), state, [weight.to(dtype) for weight in weights])
        return y.to(x.dtype), state

    def _run(self, x: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        if not (self.training and self.dropout):
            return self._layers(x, state, weights)
        # cuDNN's dropout has a generator of its own, which neither recomputation nor a checkpoint would restore.
        states = []
        for layer, own in enumerate(state.split(1, dim=2)):
            x, own = self._layers(F.dropout(x, self.dropout) if layer else x, own, weights[4 * layer : 4 * layer + 4])
            states.append(own)
        return x, torch.cat(states, dim=2)

    def _layers(self, x: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        first = state.to(x.dtype).permute(1, 2, 0, 3).contiguous().unbind()
        y, h, c = torch.lstm(x, first, weights, True, state.shape[2], 0.0, self.training, False, True)
        return y, torch.stack([h.detach().transpose(0, 1), c.detach().transpose(0, 1)], dim=1).float().contiguous()
