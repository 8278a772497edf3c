"""The samplers in a plain PyTorch script, with DDP when it is launched, and then the recipes that it is given."""

import json
import os
import sys
from pathlib import Path

import several
import torch
import torch.distributed as dist
from collectives import check_collectives
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from shardwise.distributed import traffic
from shardwise.distributed.collectives import rank, ranks
from shardwise.ordering import DRR, CDGraB

EPOCHS = 3
CASES = {
    "even": {"samples": 48, "batch_size": 8, "workers": 4},
    "ragged": {"samples": 45, "batch_size": 10, "workers": 4},  # odd counts, unequal units, and a worker with fewer
    "many": {"samples": 150, "batch_size": 32, "workers": 32},
    "fewer_than_ranks": {"samples": 21, "batch_size": 4, "workers": 1},
    "examples": {"samples": 45, "batch_size": 11, "workers": 4, "unit": "example"},
}


def problem(samples):
    torch.manual_seed(samples)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
    data = TensorDataset(torch.randn(samples, 5), torch.randn(samples, 2))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), data


def loss_of(model, x, y):
    return (model(x) - y).square().mean()


def train(samples, batch_size, kind=CDGraB, stop=None, state=None, given=lambda model, net: model, **options):
    net, optimizer, data = problem(samples)
    model = DistributedDataParallel(net) if dist.is_initialized() else net
    sampler = kind(len(data), batch_size, given(model, net), **options)
    loader, steps, orders = DataLoader(data, batch_sampler=sampler), 0, []
    if state:
        for owner, part in zip((net, optimizer, sampler), state["parts"], strict=True):
            owner.load_state_dict(part)
        steps = state["steps"]
    for epoch in range(steps // sampler.units.steps, EPOCHS):
        for x, y in loader:
            if sampler.unit == "example":
                sampler.step_examples(loss_of, x, y)
            else:
                loss_of(model, x, y).backward()
                if not sampler.step():
                    continue
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) == stop:
                return {"steps": steps, "parts": [owner.state_dict() for owner in (net, optimizer, sampler)]}
        orders.append(sampler.orders(epoch + 1))
    return {"orders": orders, "weights": net.state_dict()}


def bytes_a_step():
    """At one worker a rank: what was counted, and what the kernel says that this process wrote."""
    model = nn.Linear(500, 400)
    sampler = CDGraB(10 * ranks(), ranks(), model)

    def written():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = traffic.bytes_sent(), written()
    for _ in sampler:
        model(torch.randn(1, 500)).sum().backward()
        sampler.step()
    return {"counted": (traffic.bytes_sent() - before[0]) / 10, "written": (written() - before[1]) / 10}


def main(folder):
    dist.init_process_group("gloo")
    results = {name: train(**case) for name, case in CASES.items()}
    results["D-RR"] = train(**CASES["ragged"], kind=DRR)
    results["bare"] = train(**CASES["ragged"], given=lambda model, net: net)
    results["compiled"] = train(**CASES["ragged"], given=lambda model, net: torch.compile(model, backend="eager"))
    results["stopped"] = {name: train(**case, stop=9) for name, case in CASES.items()}
    results["bytes"] = bytes_a_step()
    results["collectives"] = check_collectives()
    if rank() == 0:
        torch.save(results, folder / f"plain{os.environ['WORLD_SIZE']}.pt")
    for command in json.loads(sys.argv[2]):
        several.run(*command)
    several.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
