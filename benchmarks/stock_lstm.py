"""The baseline: the LSTM language model that one would write with stock torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stock_training import DEVICE, RANK, RANKS, autocast, compiled, parse_options, replicated, time_training

WIDTH, LAYERS, WINDOW = 32, 2, 35


class StockModel(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.encoder = nn.Embedding(words, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, batch_first=True)
        self.decoder = nn.Linear(WIDTH, words, bias=False)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.decoder(hidden.flatten(0, 1)), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor, state: tuple | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        hidden, (h, c) = self.lstm(self.encoder(tokens), state)
        return self.loss(hidden, targets), (h.detach(), c.detach())


def main() -> None:
    size = parse_options(__doc__, "streams", "words", "steps")

    torch.manual_seed(0)
    length = size.steps * WINDOW
    zipf = 1 / torch.arange(1, size.words + 1)
    text = torch.multinomial(zipf, size.streams * (length + 1), replacement=True).view(size.streams, -1)
    text = text[RANK::RANKS].to(DEVICE)
    windows = [(text[:, at : at + WINDOW], text[:, at + 1 : at + WINDOW + 1]) for at in range(0, length, WINDOW)]
    network = StockModel(size.words)
    network.loss = compiled(network.loss, size)  # type: ignore[method-assign]  # nn.LSTM does not compile
    model = replicated(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=5, momentum=0.9, fused=size.fused)
    state = None

    def step(tokens: Tensor, targets: Tensor) -> None:
        nonlocal state
        with autocast(size):
            loss, state = model(tokens, targets, state)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, windows, size)


if __name__ == "__main__":
    main()
