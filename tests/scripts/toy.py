"""A user's recipe with everything awkward in it: tied, frozen and odd-sized weights, buffers, groups, own state.

FAULT, as "kind step rank", makes it misbehave.
"""

import os
import resource
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from shardwise import Accelerator, Run, RunConfig, run_recipe, warmup_cosine


@dataclass
class Config(RunConfig):
    epochs: int = 3
    batch_size: int = 4
    lr: float = 0.02
    width: int = 7
    dropout: float = 0.0
    optimizer: str = "adam"
    workers: int = 0
    score_sign: int = 1
    variables: list[str] = field(default_factory=lambda: ["u", "v", "w"])


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.inner, self.dropout, self.outer = nn.Linear(width, 5), nn.Dropout(dropout), nn.Linear(5, width)

    def forward(self, x):
        return x + self.outer(self.dropout(torch.tanh(self.inner(x))))


class Net(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Linear(3, width, bias=False), nn.Linear(3, width, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(2))
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("steps_seen", torch.tensor(0))

    def forward(self, x):
        hidden = self.embed(x) + self.head(x.flip(-1))
        self.hidden_dtype = hidden.dtype
        for block in self.blocks:
            hidden = block(hidden)
        return hidden[:, :3] * self.gain + self.frozen


class Points(Dataset):
    def __init__(self, count, noise=0.0):
        self.x, self.noise = torch.randn(count, 3, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.noise and os.environ.get("FAULT") == f"corrupt {index}":
            raise ValueError(f"sample {index} is corrupt")
        x = self.x[index]
        return index, x + self.noise * torch.randn(3), x.roll(1) * x


class Seen:
    """The samples that each step trained on, kept by whichever rank saw them."""

    def __init__(self):
        self.samples = {}

    def state_dict(self):
        return self.samples

    def load_state_dict(self, state):
        self.samples = dict(state)


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [], "lr": 9.0},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]


def misbehave(step, rank, loss):
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    kind, *where = os.environ.get("FAULT", "none").split()
    if kind == "raise_and_block" and where[0] == str(step) and where[1] != str(rank):
        time.sleep(300)  # as a rank does that waits in NCCL
    if where != [str(step), str(rank)] or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return loss
    if kind in ("raise", "raise_and_block"):
        raise KeyError("the toy broke")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "die_in_save":
        sys.addaudithook(die_before_publishing)
    if kind == "full_disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    if kind == "nan_gradient":
        loss.register_hook(lambda gradient: gradient * torch.nan)
    return loss * torch.nan if kind == "nan" else loss


def die_before_publishing(event, arguments):
    if event == "os.rename" and Path(arguments[0]).name.startswith(".partial-"):
        os.kill(os.getpid(), signal.SIGKILL)


def main(config, **accelerator_options):
    accelerator = Accelerator(**config.accelerator_arguments(), **accelerator_options)
    with Run(accelerator, config) as run:
        net = Net(config.width, config.dropout)
        if config.optimizer == "adam":
            optimizer = torch.optim.AdamW(groups(net), config.lr, fused=True)
        else:
            optimizer = torch.optim.SGD(groups(net), config.lr, momentum=0.9, fused=True)
        train = DataLoader(Points(21, noise=0.1), config.batch_size, shuffle=True, num_workers=config.workers)
        scheduler = warmup_cosine(optimizer, config.epochs * len(train), warmup_steps=2)
        model, optimizer, scheduler, train, validation = accelerator.prepare(
            net, optimizer, scheduler, train, DataLoader(Points(5), config.batch_size)
        )
        seen = Seen()
        run.register("seen", seen)
        run.start(identity={"variables": config.variables, "vocabulary": os.environ.get("VOCABULARY", "abcdefghij")})

        def errors(batch):
            return {"mse": (model(batch[1]) - batch[2]).square().mean()}

        for _ in run.epochs():
            for index, x, y in run.batches(train):
                step = run.progress.step + 1
                with accelerator.accumulate(model):
                    accelerator.backward(misbehave(step, accelerator.process_index, (model(x) - y).square().mean()))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                net.steps_seen += accelerator.sync_gradients
                if accelerator.micro_batch.samples:
                    seen.samples |= {f"{step}/{sample}": torch.tensor([step, sample]) for sample in index.tolist()}
            run.validate(run.evaluate(validation, errors), score="mse", higher_is_better=config.score_sign < 0)
            if os.environ.get("FAULT") == f"signal_after_validation {run.progress.step}":
                os.kill(os.getpid(), signal.SIGTERM)
                run.evaluate(validation, errors)
        run.load_best()
        run.report_test(run.evaluate(validation, errors))
    return accelerator, net


if __name__ == "__main__":
    run_recipe(main, Config)
