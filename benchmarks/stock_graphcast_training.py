"""The baseline: the plain GraphCast in a plain training loop, on the recipe's samples and loss."""

import torch

from shardwise.data.weather import WeatherConfig, load_weather
from shardwise.models.graphcast import GraphCastConfig
from shardwise.models.graphcast.graphs import cached_graphs
from stock_graphcast import StockGraphCast
from stock_training import RANKS, autocast, compiled, parse_options, replicated, shuffled, time_training
from weather_sizes import MEDIUM_MODEL, noise_file


def main() -> None:
    options = parse_options(__doc__, steps=20, data="", **MEDIUM_MODEL)

    data = load_weather(WeatherConfig(path=options.data or str(noise_file(37, 123))))
    config = GraphCastConfig(**{name: getattr(options, name) for name in MEDIUM_MODEL})
    task = data.task
    graphs = cached_graphs(config, task.lat, task.lon)
    network = StockGraphCast(config, graphs, task.in_channels, task.out_channels)
    for block in [*network.children(), *network.processor]:  # the processor's steps then share one compilation
        block.forward = compiled(block.forward, options)
    model = replicated(network, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, betas=(0.9, 0.95), weight_decay=0.05, fused=options.fused)

    def step(inputs: torch.Tensor, _: torch.Tensor, targets: torch.Tensor) -> None:
        with autocast(options):
            prediction = model(inputs)
        task.loss(prediction.float(), targets[:, 0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 32)
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, shuffled(data.samples("train"), RANKS, 4), options)


if __name__ == "__main__":
    main()
