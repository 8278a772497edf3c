"""Dropout that draws its mask in bulk on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.kernels.dispatch import use_tuned

_DRAWS = 2**16


class FastDropout(nn.Dropout):
    """`nn.Dropout` with 16 random bits for each value and p rounded to suit. torch draws 64, one value at a time."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _DRAWS)
        if not (self.training and 0 < dropped < _DRAWS and use_tuned(x)):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))  # so torch's state alone decides the mask
        draws = torch.from_numpy(bits.random_raw((x.numel() + 3) // 4).view(np.int16))[: x.numel()].view(x.shape)
        return x * draws.ge_(dropped - _DRAWS // 2).to(x.dtype).mul_(_DRAWS / (_DRAWS - dropped))
