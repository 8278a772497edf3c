"""The network: embeddings, LSTM layers, and the same embeddings again as the decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.models.lstm.config import LSTMConfig

PADDING = -100


class Recurrence(nn.Module):
    def __init__(self, config: LSTMConfig) -> None:
        super().__init__()
        dropout = config.dropout if config.layers > 1 else 0.0
        self.lstm = nn.LSTM(config.width, config.width, config.layers, batch_first=True, dropout=dropout)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = state.to(x.dtype).permute(1, 2, 0, 3).contiguous()
        y, last = self.lstm(x, (h, c))
        return y, torch.stack(last).detach().permute(2, 0, 1, 3).float().contiguous()


class LanguageModel(nn.Module):
    _no_split_modules = ("Recurrence",)

    def __init__(self, config: LSTMConfig, words: int) -> None:
        super().__init__()
        self.config = config
        self.state_shape = (2, config.layers, config.width)
        self.embedding = nn.Parameter(torch.empty(words, config.width).uniform_(-0.1, 0.1))
        self.recurrence = Recurrence(config)

    def forward(self, tokens: Tensor, state: Tensor | None, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if state is None:
            state = torch.zeros(len(tokens), *self.state_shape, device=tokens.device)
        x = F.dropout(F.embedding(tokens, self.embedding), self.config.dropout, self.training)
        hidden, state = self.recurrence(x, state)
        logits = F.linear(F.dropout(hidden, self.config.dropout, self.training), self.embedding)
        if targets is None:
            return logits, state
        total = F.nll_loss(logits.float().log_softmax(-1).flatten(0, 1), targets.flatten(), reduction="sum")
        return total / (targets != PADDING).sum().clamp(min=1), state

    @torch.no_grad()
    def log_likelihoods(self, tokens: Tensor, state: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits, state = self(tokens, state)
        return -F.cross_entropy(logits.float().transpose(1, 2), targets, reduction="none"), state
