"""One link of a chain of launches: loads the states in FOLDER, trains on, and saves. Arguments: FOLDER and the link."""

import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise

sys.path.append(str(Path(__file__).parent.parent))
from scripts import released_state, several

BATCHES, DECAY = 4, 0.3
# The batches done after each link: inside an accumulation, at an epoch's end, and in mid-epoch.
STOPS = [0, 3, 8, 10, 16]


class Place:
    done = 0

    def state_dict(self):
        return {1: self.done}

    def load_state_dict(self, state):
        self.done = state[1]


class Counting(torch.optim.Optimizer):
    """Keeps a Python number for each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["calls"] = calls = self.state[parameter].get("calls", 0) + 1
            parameter -= parameter.grad * (0.1 / calls)


def network():
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 3))


def build(accelerator, is_several, seed=0):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(15, 3), torch.randn(15, 3))
    loader = DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(seed))
    torch.manual_seed(seed)
    models = [network() for _ in range(1 + is_several)]
    optimizers = [torch.optim.AdamW(models[0].parameters(), 0.05)]
    if is_several:
        optimizers += [torch.optim.Adafactor(models[1][0].parameters(), 0.05), Counting(models[1][2].parameters())]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.5)
    loader, scheduler, *prepared = accelerator.prepare(loader, scheduler, *models, *optimizers)
    accelerator.register_for_checkpointing(place := Place())
    return prepared[: len(models)], prepared[len(models) :], scheduler, loader, place


def train(accelerator, models, optimizers, scheduler, loader, place, until, after_batch=lambda: None):
    while place.done < until:
        skipped = place.done % BATCHES
        for x, y in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
            with accelerator.accumulate(*models):
                for model in models:
                    x = model(x)
                accelerator.backward(nn.functional.mse_loss(x, y))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                scheduler.step()
            place.done += 1
            after_batch()
            if place.done == until and until % BATCHES:
                return


def new_accelerator(**arguments):
    several.forget_accelerator()
    return shardwise.Accelerator(**arguments)


def go_on(folder, link, is_several):
    accelerator = new_accelerator(gradient_accumulation_steps=2)
    models, *rest, place = build(accelerator, is_several, seed=link)
    ema = shardwise.EMA(accelerator, DECAY)
    if link:
        accelerator.load_state(folder)
    stop = STOPS[link + 1]

    def save_in_loop():
        if place.done == stop and stop % BATCHES:
            accelerator.save_state(folder)
        elif place.done == 9 and accelerator.backend.name == "zero3":
            with pytest.raises(shardwise.ShardwiseError, match="would lose the gradient"):
                accelerator.save_state(folder)

    train(accelerator, models, *rest, place, stop, save_in_loop)
    if not stop % BATCHES:
        with ema.applied():  # which must not get into the state as the weights
            accelerator.save_state(folder)
    for number, model in enumerate(models):
        accelerator.save_model(model, folder / f"before{link}-{number}")
        with ema.applied():
            accelerator.save_model(model, folder / f"average{link}-{number}")
        accelerator.save_model(model, folder / f"weights{link}-{number}")
    if not is_several:
        call_on_main_rank(accelerator, models[0], folder, link)


@patch.multiple("shardwise.accelerator.saving", _BEFORE_REFUSING=0.2, _BEFORE_ACTING_ALONE=0.2)
def call_on_main_rank(accelerator, model, folder, link):
    if accelerator.is_main_process:
        accelerator.save_model(model, folder / f"alone{link}-0")
        with suppress(shardwise.ShardwiseError):
            accelerator.save_state(folder.parent / f"alone{link}")
    accelerator.wait_for_everyone()


def main(folder, link):
    go_on(folder / "one", link, is_several=False)
    if link != 2:  # ZeRO trains one model
        go_on(folder / "several", link, is_several=True)
    if link:
        source = ["", "fsdp", "zero3", "zero2"][link]
        released_state.check_load(new_accelerator(), Path(__file__).parent.parent / f"stored/format1-state-{source}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    several.finish()
