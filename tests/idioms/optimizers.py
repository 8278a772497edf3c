"""Optimizers, schedulers, and work on gradients."""

import math
from functools import partial

import torch
from accelerate import utils
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    fit,
    net,
    outputs,
    prepared,
    sgd,
    step,
    train,
)


class LARS(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad * p.norm() / p.grad.norm() * group["lr"])


def with_gradients(accelerator, action):
    """Call `action(model)` between each backward pass and its step."""
    model, optimizer, loader = prepared(accelerator)
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model, batch))
            if accelerator.sync_gradients:
                seen.append(action(model))
            optimizer.step()
            optimizer.zero_grad()
    return seen, outputs(model)


def scheduled(accelerator, make):
    model = net()
    optimizer = sgd(model.parameters())
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, batches(), make(optimizer))
    return train(accelerator, model, optimizer, loader, after_step=scheduler.step, epochs=2), optimizer.param_groups[0][
        "lr"
    ]


@idiom
def adamw_with_groups(Accelerator):
    def optimizer(parameters):
        weight, bias, *rest = parameters
        return torch.optim.AdamW(
            [{"params": [bias], "weight_decay": 0, "lr": 0.1}, {"params": [weight, *rest]}], 0.02, weight_decay=0.5
        )

    return fit(Accelerator(), optimizer=optimizer)


@idiom
def adafactor(Accelerator):
    return fit(Accelerator(), optimizer=partial(torch.optim.Adafactor, lr=0.1))


@idiom
def lars(Accelerator):
    return fit(Accelerator(), optimizer=LARS)


@idiom
def muon_with_adamw(Accelerator):
    accelerator, model = Accelerator(), net()
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.02)
    adam = torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2], 0.02)
    model, muon, adam, loader = accelerator.prepare(model, muon, adam, batches())
    for batch in loader:
        step(accelerator, muon, cross_entropy(model, batch))
        adam.step()
        adam.zero_grad()
    return outputs(model)


@idiom
def lbfgs(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(
        accelerator, optimizer=partial(torch.optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"), loader=batches(10)
    )

    def closure(batch):
        optimizer.zero_grad()
        accelerator.backward(loss := cross_entropy(model, batch))
        return loss

    for batch in loader:
        optimizer.step(partial(closure, batch))
    return outputs(model)


@idiom
def sharpness_aware(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for batch in loader:
        accelerator.backward(cross_entropy(model, batch))
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            moves = [(p, p.grad * 0.3 / norm) for p in model.parameters()]
            for p, move in moves:
                p.add_(move)
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model, batch))
        for p, move in moves:
            p.data.sub_(move)
        optimizer.step()
        optimizer.zero_grad()
    return outputs(model)


@idiom
def optimizer_made_after_prepare(Accelerator):
    accelerator = Accelerator()
    model = accelerator.prepare_model(net())
    optimizer = accelerator.prepare_optimizer(sgd(model.parameters()))
    scheduler = accelerator.prepare_scheduler(lr_scheduler.StepLR(optimizer, 1, 0.5))
    return train(accelerator, model, optimizer, accelerator.prepare_data_loader(batches()), after_step=scheduler.step)


@idiom
def unprepared_second_optimizer(Accelerator):
    accelerator, model = Accelerator(), net()
    head = sgd(model[1].parameters())
    model, optimizer, loader = accelerator.prepare(model, sgd(model[0].parameters()), batches())
    return train(accelerator, model, optimizer, loader, after_step=lambda: (head.step(), head.zero_grad()))


@idiom
def new_optimizer_for_a_second_phase(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    return train(accelerator, model, accelerator.prepare(torch.optim.RMSprop(model.parameters())), loader)


@idiom
def add_param_group(Accelerator):
    accelerator, model = Accelerator(), net()
    model[0].requires_grad_(False)
    model, optimizer, loader = accelerator.prepare(model, sgd(model[1].parameters()), batches())
    train(accelerator, model, optimizer, loader)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
    return train(accelerator, model, optimizer, loader)


@idiom
def learned_temperature_outside_the_model(Accelerator):
    scale = nn.Parameter(torch.ones(()))
    result = fit(
        Accelerator(),
        optimizer=lambda parameters: sgd([*parameters, scale]),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]) * scale, batch[1]),
    )
    return result, scale.item()


@idiom
def update_by_hand(Accelerator):
    accelerator = Accelerator()
    model, loader = accelerator.prepare(net(), batches())
    for batch in loader:
        accelerator.backward(cross_entropy(model, batch))
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.2 * p.grad
                p.grad = None
    return outputs(model)


@idiom
def rate_set_by_hand(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)

    def decay():
        for group in optimizer.param_groups:
            group["lr"] /= 2

    return train(accelerator, model, optimizer, loader, after_step=decay)


@idiom
def one_cycle(Accelerator):
    return scheduled(Accelerator(), lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=6))


@idiom
def warmup_then_cosine(Accelerator):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    return scheduled(Accelerator(gradient_accumulation_steps=2), make)


@idiom
def unprepared_scheduler(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    return train(
        accelerator, model, optimizer, loader, after_step=lr_scheduler.LambdaLR(optimizer, lambda at: 0.5**at).step
    )


@idiom
def scheduler_for_each_epoch(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2, step_scheduler_with_optimizer=False)
    model, optimizer, loader = prepared(accelerator)
    scheduler = accelerator.prepare(lr_scheduler.StepLR(optimizer, 1, 0.5))
    for _ in range(2):
        train(accelerator, model, optimizer, loader)
        scheduler.step()
    return scheduler.get_last_lr(), outputs(model)


@idiom
def reduce_on_plateau(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    scheduler = accelerator.prepare(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9))
    for _ in range(2):
        train(accelerator, model, optimizer, loader)
        with torch.no_grad():
            scheduler.step(sum(accelerator.gather(cross_entropy(model, batch)).mean() for batch in loader))
    return optimizer.param_groups[0]["lr"], outputs(model)


@idiom
def clip_norm(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    return with_gradients(accelerator, lambda model: accelerator.clip_grad_norm_(model.parameters(), 0.1).item())


@idiom
def clip_norm_of_a_part(Accelerator):
    accelerator = Accelerator()
    return with_gradients(
        accelerator, lambda model: float(accelerator.clip_grad_norm_(model[1].parameters(), 0.1, math.inf))
    )


@idiom
def clip_value(Accelerator):
    accelerator = Accelerator()
    return with_gradients(accelerator, lambda model: accelerator.clip_grad_value_(model.parameters(), 0.05))


@idiom
def clip_with_torch(Accelerator):
    accelerator = Accelerator()

    def clip(model):
        accelerator.unscale_gradients()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()

    return with_gradients(accelerator, clip)


@idiom
def gradient_norms_by_hand(Accelerator):
    return with_gradients(
        Accelerator(), lambda model: [p.grad.norm().item() for p in model.parameters() if p.grad is not None]
    )


@idiom
def gradient_edits(Accelerator):
    def edit(model):
        model[0].weight.grad[:2] = 0
        model[1].weight.grad = model[1].weight.grad.sign() / 10
        model[1].bias.grad = None

    return with_gradients(Accelerator(), edit)


@idiom
def gradient_hook(Accelerator):
    model = net()
    model[0].weight.register_hook(lambda grad: grad * (torch.arange(4) > 1))
    return fit(Accelerator(), model)


@idiom(tolerance=0.02)
def bf16(Accelerator):
    return fit(Accelerator(mixed_precision="bf16")).norm()


@idiom(tolerance=0.01)
def fp16_with_unscale(Accelerator):
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[utils.GradScalerKwargs(init_scale=64.0)])
    norms, result = with_gradients(
        accelerator, lambda model: float(accelerator.clip_grad_norm_(model.parameters(), 0.1))
    )
    return norms, result.norm(), accelerator.optimizer_step_was_skipped
