"""SGD, which shows a wrong gradient scale where Adam hides it, through pipelines of several shapes in one launch."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from several import forget_accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise import Accelerator, Run, RunConfig
from shardwise.models.layers import LayerPlan
from shardwise.run.entry import leave_process_group
from shardwise.run.stopping import Stop

SCENARIOS = {
    "default": {},
    "8x1": {"micro_batch_size": 1},
    "uneven": {"micro_batch_size": 3},
    "clipped": {"clip_norm": 0.01},
    "recomputed": {"activation_checkpointing": True},
}
LR, BATCH = 0.05, 8


class Layer(nn.Module):
    """Two tensors of different rows cross each boundary. The third layer has no bias, so a stage lacks a group."""

    def __init__(self, index):
        super().__init__()
        self.index, self.linear = index, nn.Linear(5, 5, bias=index != 2)
        self.register_buffer("mark", torch.randn(5))

    def forward(self, *tensors):
        if self.index == 0:
            return self.linear(tensors[0].transpose(0, 1)).split([1, 2])
        first, second = (torch.tanh(self.linear(tensor) + self.mark.to(tensor.dtype)) for tensor in tensors)
        return ((first + second).transpose(0, 1),) if self.index == 3 else (first, second + first)


PLANS = [LayerPlan(f"layer{i}", partial(Layer, i), 1, (1, 2) if i else None) for i in range(4)]


def samples(count):
    x = torch.randn(count, 3, 5, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, 10 * x[:, :2].roll(1, -1))


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def train(output, stages, precision="no", **settings):
    forget_accelerator()
    config = RunConfig(output=output, epochs=3, batch_size=BATCH, lr=LR, **settings)
    accelerator = Accelerator(**config.accelerator_arguments(), pipeline_stages=stages, mixed_precision=precision)
    with suppress(Stop), Run(accelerator, config) as run:
        model = accelerator.build(PLANS)
        groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]
        model, _, loader, ragged = accelerator.prepare(
            model, torch.optim.SGD(groups, LR, momentum=0.9), DataLoader(samples(17), BATCH), DataLoader(samples(11), 7)
        )
        run.start()
        for _ in run.epochs():
            for batch in run.batches(loader):
                accelerator.train_step(batch, loss_of)
            run.validate(run.evaluate(ragged, lambda batch: {"loss": loss_of(model, batch)}), score="loss")


def main(folder):
    for stages in (2, 4):
        for name, settings in SCENARIOS.items():
            train(folder / f"{stages}-{name}", stages, **settings)
    for precision in ("no", "bf16", "fp16"):
        train(folder / f"{precision}-unbroken", 2, precision)
        for stop in (4, None):
            train(folder / f"{precision}-resumed", 2, precision, stop_at_step=stop)
    for stages, stop in ((4, 2), (1, 5), (2, None)):
        train(folder / "restaged", stages, stop_at_step=stop)
    dist.barrier()
    leave_process_group(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
