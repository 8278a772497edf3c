"""Cut a text into parallel streams of windows, for truncated backpropagation through time."""

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from shardwise.errors import ShardwiseError

PADDING = -100  # the target that cross_entropy ignores


class Windows(TensorDataset):
    """A data set of int64 (stream number, inputs, targets), in which every token is a target exactly once.

    The text is cut into `streams` contiguous streams whose lengths differ by one at most. Sample `t * streams + s` is
    window t of stream s, so each batch of `streams` samples in order continues the one before. Past a stream's end
    the targets are `PADDING` and the inputs 0. `start_token` is the input for the text's first token.
    """

    targets_per_sample: Tensor
    """The number of targets that are not padding. A prepared loader weights losses by this."""

    def __init__(self, tokens: Tensor, streams: int, window: int, start_token: int) -> None:
        if min(len(tokens), streams, window) < 1:
            raise ShardwiseError(
                f"Tokens, streams and window must each be at least 1, not {len(tokens)}, {streams} and {window}."
            )
        shortest, longer = divmod(len(tokens), streams)
        lengths = shortest + (torch.arange(streams) < longer)
        steps = -(-int(lengths[0]) // window)
        weights = (lengths - window * torch.arange(steps)[:, None]).clamp(0, window)
        inputs = torch.zeros(steps, streams, window, dtype=torch.int64)
        targets = torch.full_like(inputs, PADDING)
        before = tokens.new_tensor([start_token])
        for stream, own in enumerate(tokens.split(lengths.tolist())):
            _fill(inputs[:, stream], torch.cat([before, own])[:-1])
            _fill(targets[:, stream], own)
            before = own[-1:]
        super().__init__(torch.arange(streams).repeat(steps), inputs.view(-1, window), targets.view(-1, window))
        self.targets_per_sample = weights.flatten()


def _fill(windows: Tensor, tokens: Tensor) -> None:
    """Write a stream's tokens into its windows in place: a text can be too large for a further copy."""
    whole, rest = divmod(len(tokens), windows.shape[1])
    windows[:whole] = tokens[: len(tokens) - rest].view(whole, windows.shape[1])
    if rest:
        windows[whole, :rest] = tokens[-rest:]
