"""What CD-GraB buys: how close logistic regression on MNIST comes to its optimal loss, beside D-RR."""

import argparse
import statistics
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from measuring import print_header, print_row
from shardwise.data.images import ImageConfig, ImageFormat, load_images
from shardwise.ordering import DRR, CDGraB

IMAGES, WEIGHT_DECAY, WORKERS, BATCH = 16_384, 1e-3, 4, 16


def load(folder: Path) -> tuple[Tensor, Tensor]:
    data = load_images(ImageConfig(path=folder), "mnist", ImageFormat(1, 28, (0.0,), (1.0,)))
    images, labels, _ = data.train[:IMAGES]
    return F.avg_pool2d(images / 255, 2).flatten(1), labels


def loss_of(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def objective(weight: Tensor, bias: Tensor, x: Tensor, y: Tensor) -> Tensor:
    penalty = WEIGHT_DECAY / 2 * (weight.square().sum() + bias.square().sum())
    return F.cross_entropy(F.linear(x.double(), weight, bias), y) + penalty


def optimal_loss(x: Tensor, y: Tensor) -> float:
    model = nn.Linear(x.shape[1], 10).double()
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=1000, tolerance_grad=1e-9, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective(model.weight, model.bias, x, y)
        loss.backward()
        return loss

    optimizer.step(closure)
    return closure().item()


def train(kind: type[DRR], unit: str, seed: int, epochs: int, x: Tensor, y: Tensor) -> float:
    torch.manual_seed(seed)
    model = nn.Linear(x.shape[1], 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=WEIGHT_DECAY)
    sampler = kind(len(x), BATCH, model, workers=WORKERS, unit=unit, seed=seed)
    for epoch in range(epochs):
        # D-RR has no use for a unit's own gradient, so here it takes a batch at once.
        for indices in sampler if kind is CDGraB else (sampler.plan(epoch, n).batch for n in range(len(x) // BATCH)):
            if kind is CDGraB and unit == "example":
                sampler.step_examples(loss_of, x[indices], y[indices])
            else:
                loss_of(model, x[indices], y[indices]).backward()
                if kind is CDGraB and not sampler.step():
                    continue
            optimizer.step()
            optimizer.zero_grad()
    return objective(model.weight.double(), model.bias.double(), x, y).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="a folder that holds MNIST's files")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x, y = load(options.mnist)
    optimum = optimal_loss(x, y)

    print_header("unit", "D-RR, loss above the optimum", "CD-GraB", "times closer")
    for unit in ("batch", "example"):
        gaps = [
            [train(kind, unit, seed, options.epochs, x, y) - optimum for seed in range(options.seeds)]
            for kind in (DRR, CDGraB)
        ]
        cells = [f"{statistics.mean(each):.2e} ({min(each):.2e} to {max(each):.2e})" for each in gaps]
        print_row(unit, *cells, f"{sum(gaps[0]) / sum(gaps[1]):.0f}")


if __name__ == "__main__":
    main()
