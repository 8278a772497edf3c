"""A recipe with accumulation, a second model and several kinds of loader, for runs that are measured in steps."""

import random
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from shardwise import Accelerator, Run, RunConfig, run_recipe, warmup_cosine


@dataclass
class Config(RunConfig):
    batch_size: int = 3
    lr: float = 0.05
    source: str = "list"
    accumulation: int = 2
    warmup_steps: int = 100


def point(number):
    return torch.tensor([number % 7 / 7, number % 5 / 5])


class Stream(IterableDataset):
    """Its generator goes on from pass to pass."""

    def __init__(self, length):
        self.length, self.rng = length, random.Random(0)

    def __iter__(self):
        return (point(self.rng.randrange(35)) for _ in islice(count(), self.length))


def training_loader(config):
    data = {"list": [*map(point, range(14))], "stream": Stream(14), "endless": Stream(None)}[config.source]
    return DataLoader(data, config.batch_size)


def loss_of(model, x):
    return (model(x) - x.prod(1, keepdim=True)).square().mean()


def main(config):
    accelerator = Accelerator(**config.accelerator_arguments(), gradient_accumulation_steps=config.accumulation)
    with Run(accelerator, config) as run:
        model, train = nn.Sequential(nn.Linear(2, 1), nn.Identity()), training_loader(config)
        optimizer = torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)
        steps = 1 if config.warmup_steps else config.total_steps(train, config.accumulation)
        scheduler = warmup_cosine(optimizer, steps, config.warmup_steps)
        model, optimizer, scheduler, train, validation = accelerator.prepare(
            model, optimizer, scheduler, train, DataLoader([*map(point, range(5))], 2)
        )
        teacher = accelerator.prepare(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
        teacher[1].eval()

        def measure(x):
            assert not (model.training or teacher.training)
            return {"loss": loss_of(model, x)}

        run.start()
        for _ in run.epochs():
            for x in run.batches(train):
                assert (model.training, teacher.training, teacher[1].training) == (True, True, False)
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, x))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            run.validate(run.evaluate(validation, measure), score="loss")
        run.load_best()
        run.report_test(run.evaluate(validation, measure))


if __name__ == "__main__":
    run_recipe(main, Config)
