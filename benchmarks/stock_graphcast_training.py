"""The baseline: the plain GraphCast in a plain training loop, on the recipe's samples and loss."""

import argparse
from pathlib import Path

import torch

from shardwise.data.weather import WeatherConfig, load_weather
from shardwise.models.graphcast import GraphCastConfig
from shardwise.models.graphcast.graphs import cached_graphs
from stock_graphcast import StockGraphCast
from stock_training import RANKS, replicated, shuffled, time_training
from weather_sizes import MEDIUM_MODEL, noise_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    data, config = load_weather(WeatherConfig(path=str(noise_file(37, 123)))), GraphCastConfig(**MEDIUM_MODEL)
    task = data.task
    graphs = cached_graphs(config, task.lat, task.lon)
    model = replicated(StockGraphCast(config, graphs, task.in_channels, task.out_channels), broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, betas=(0.9, 0.95), weight_decay=0.05)

    def step(inputs: torch.Tensor, _: torch.Tensor, targets: torch.Tensor) -> None:
        task.loss(model(inputs), targets[:, 0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 32)
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, shuffled(data.samples("train"), RANKS), options.steps, options.output)


if __name__ == "__main__":
    main()
