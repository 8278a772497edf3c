"""Ways of handling gradients, to run under ZeRO. On one process and without Shardwise, they give the reference.

Its arguments are a folder for the results, and DeepSpeed configs.
"""

import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

IDIOMS = {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.other = nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.norm, self.last = nn.BatchNorm1d(4), nn.Linear(7, 1)

    def forward(self, x, extra=True, routed=False, reentrant=False):
        hidden = self.first(self.norm(x)).tanh()
        if routed:
            chosen = x[:, :1] > 1
            return self.last(torch.where(chosen, self.extra(hidden), hidden) if chosen.any() else hidden)
        hidden = checkpoint(self.other, hidden, use_reentrant=True) if reentrant else self.other(hidden)
        return self.last(self.extra(hidden.tanh()) if extra else hidden)


ADAMW = partial(torch.optim.AdamW, eps=1e-4)  # or it magnifies the rounding of tiny gradients


def idiom(kind=ADAMW, accumulation=1, **options):
    def register(step):
        IDIOMS[step.__name__] = step, kind, accumulation, options
        return step

    return register


SGD = {"kind": torch.optim.SGD, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}


def update(optimizer, **options):
    optimizer.step()
    optimizer.zero_grad(**options)


@idiom()
def discard_a_batch(accelerator, model, optimizer, loss, index):
    accelerator.backward(loss())
    if index != 2:
        optimizer.step()
    model.zero_grad()


@idiom(accumulation=2, **SGD)
def discard_half_an_accumulation(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss())
        if index == 2:
            for parameter in model.parameters():
                parameter.grad = None
        if index == 4:
            model.zero_grad()
        update(optimizer)


@idiom(**SGD)
def accumulate_by_hand(accelerator, model, optimizer, loss, index):
    with accelerator.no_sync(model) if index < 3 else nullcontext():
        accelerator.backward(loss())
    if index % 3 == 2:
        update(optimizer)


@idiom(accumulation=3, **SGD)
def clip_each_micro_step(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss())
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
        update(optimizer)
    return norm


@idiom(**SGD)
def clip_in_other_ways(accelerator, model, optimizer, loss, index):
    accelerator.backward(loss())
    accelerator.clip_grad_value_(model.last.parameters(), 0.2)
    norm = accelerator.clip_grad_norm_(model.first.parameters(), 0.05)
    norm += accelerator.clip_grad_norm_(model.parameters(), 0.1, torch.inf)
    norm += nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    model.last.bias.grad = torch.ones(1)
    update(optimizer)
    return norm


@idiom(accumulation=2, **SGD)
def read_on_one_rank(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss())
        optimizer.step()
        norm = model.last.weight.grad.norm() if accelerator.is_main_process else None
        optimizer.zero_grad()
    return norm


@idiom(weight_decay=0.5)
def never_used(accelerator, model, optimizer, loss, index):
    accelerator.backward(loss(extra=False, reentrant=index > 2))
    missing = model.extra.weight.grad is None
    update(optimizer)
    return missing


@idiom(accumulation=2, weight_decay=0.5)
def used_in_some_steps(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss(extra=index == 2))
        update(optimizer)


@idiom(kind=torch.optim.Adagrad, weight_decay=0.5, initial_accumulator_value=0.1)
def zeros_in_place_of_none(accelerator, model, optimizer, loss, index):
    accelerator.backward(loss(extra=index == 1))
    update(optimizer, set_to_none=False)


@idiom(accumulation=2, **SGD)
def used_on_some_ranks(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss(routed=True))
        update(optimizer)


@idiom(accumulation=2, **SGD)
def penalty(accelerator, model, optimizer, loss, index):
    with accelerator.accumulate(model):
        accelerator.backward(loss(extra=False) + 0.1 * sum(p.square().sum() for p in model.parameters()))
        update(optimizer)


@idiom(**SGD)
def two_passes_through_one_graph(accelerator, model, optimizer, loss, index):
    accelerator.backward(shared := loss(), retain_graph=True)
    accelerator.backward(shared * 2)
    update(optimizer)


def run(name, make_accelerator):
    """Return what an idiom's steps return, and then the weights."""
    step, kind, accumulation, options = IDIOMS[name]
    accelerator = make_accelerator(gradient_accumulation_steps=accumulation)
    torch.manual_seed(0)
    model, x = Net(), torch.rand(48, 4)
    x[[1, 14, 16, 23, 41], 0] = 2  # routed: on the first rank, the second, both, neither
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), 8)
    model, optimizer, loader = accelerator.prepare(model, kind(groups, 0.02, **options), loader)
    values = []
    for index, (x, y) in enumerate(loader):
        value = step(accelerator, model, optimizer, lambda x=x, y=y, **how: F.mse_loss(model(x, **how), y), index)
        values.append(float(value or 0))
    return values + torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


if __name__ == "__main__":
    from several import finish, forget_accelerator

    from shardwise import Accelerator, ShardwiseError
    from shardwise.distributed.collectives import rank

    for config in map(Path, sys.argv[2:]):
        results = {}
        for name in IDIOMS:
            forget_accelerator()
            try:
                results[name] = run(name, partial(Accelerator, deepspeed_config=config))
            except ShardwiseError as error:
                results[name] = str(error)
        if rank() == 0:
            Path(sys.argv[1], f"{config.stem}.out").write_text(json.dumps(results))
    finish()
