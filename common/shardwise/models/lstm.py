"""A word-level LSTM language model: embeddings, LSTM layers, and the same embeddings again as the decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.errors import ShardwiseError
from shardwise.kernels import cross_entropy
from shardwise.kernels.recurrence import Recurrence
from shardwise.options.models import LSTMConfig

__all__ = ["LSTMConfig", "LanguageModel"]


class LanguageModel(nn.Module):
    """Predicts each next word.

    Tokens and targets are int64 [streams, window], and a target of -100 is padding, which counts for nothing.
    A state is float32 [streams, *state_shape], holding h and c; None stands for zeros. New states are detached.
    """

    _no_split_modules = ("Recurrence",)

    def __init__(self, config: LSTMConfig, words: int) -> None:
        super().__init__()
        if words < 1:
            raise ShardwiseError(f"A language model needs at least one word, but was given {words}.")
        self.config = config
        self.words = words
        self.state_shape = (2, config.layers, config.width)
        # The root module's own, so that FSDP and ZeRO-3 keep it gathered from the lookup to the loss.
        self.embedding = nn.Parameter(torch.empty(words, config.width).uniform_(-0.1, 0.1))
        self.recurrence = Recurrence(config.width, config.layers, config.dropout)

    def forward(self, tokens: Tensor, state: Tensor | None, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the mean loss over the real targets (0 if none) or, without targets, the logits; and the new state."""
        self._check(tokens, state, targets)
        hidden, state = self._encode(tokens, state)
        if targets is None:
            return F.linear(hidden, self.embedding), state  # [streams, window, words]
        loss = cross_entropy.fused_loss if self._fuses(tokens) else cross_entropy.plain_loss
        return loss(hidden.flatten(0, 1), self.embedding, targets.flatten()), state

    @torch.no_grad()
    def log_likelihoods(self, tokens: Tensor, state: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each target's natural log-probability (0 for padding), and the new state. Not for a sharded model."""
        self._check(tokens, state, targets)
        hidden, state = self._encode(tokens, state)
        fuses = self._fuses(tokens)
        score = cross_entropy.fused_log_probabilities if fuses else cross_entropy.plain_log_probabilities
        return score(hidden.flatten(0, 1), self.embedding, targets.flatten()).view(targets.shape), state

    def _fuses(self, tokens: Tensor) -> bool:
        return self.config.fused_output and cross_entropy.is_worth_fusing(tokens.numel(), self.words)

    def _encode(self, tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        embedded = F.embedding(tokens, self.embedding)  # [streams, window, width], as is hidden
        if state is None:
            state = embedded.new_zeros(len(embedded), *self.state_shape)
        hidden, new_state = self.recurrence(F.dropout(embedded, self.config.dropout, self.training), state)
        return F.dropout(hidden, self.config.dropout, self.training), new_state

    def _check(self, tokens: Tensor, state: Tensor | None, targets: Tensor | None) -> None:
        """Refuse wrong shapes. torch.lstm does not, and reads past the end of a state that is too small."""
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ShardwiseError(f"Tokens must be [streams, window] and not empty, but are {list(tokens.shape)}.")
        if targets is not None and targets.shape != tokens.shape:
            raise ShardwiseError(
                f"Targets must be {list(tokens.shape)} like the tokens, but are {list(targets.shape)}."
            )
        expected = [len(tokens), *self.state_shape]
        if state is not None and list(state.shape) != expected:
            raise ShardwiseError(f"The state must be {expected}, but is {list(state.shape)}.")
