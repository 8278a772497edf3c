"""Reading and writing parameters outside the forward pass."""

import copy

import accelerate
import torch
from accelerate import utils
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils

import shardwise
from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    fit,
    net,
    outputs,
    prepared,
    samples,
    sgd,
    train,
)


@idiom
def count_and_read_parameters(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    shapes = {name: p.shape for name, p in model.named_parameters()}
    return (
        shapes,
        sum(p.numel() for p in model.parameters()),
        model[0].weight.detach().cpu().numpy(),
        nn.utils.parameters_to_vector(model.parameters()),
    )


@idiom
def clamp_weights(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    return train(
        accelerator, model, optimizer, loader, after_step=lambda: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()]
    )


@idiom
def assign_to_data(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)

    def normalise():
        model[1].weight.data = F.normalize(model[1].weight.data)

    return train(accelerator, model, optimizer, loader, after_step=normalise)


@idiom
def initialise_after_prepare(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    nn.init.eye_(model[0].weight)
    nn.init.zeros_(model[1].bias)
    return train(accelerator, model, optimizer, loader)


@idiom
def penalty_on_parameters(Accelerator):
    return fit(
        Accelerator(),
        loss=lambda model, batch: cross_entropy(model, batch) + 0.1 * sum(p.square().sum() for p in model.parameters()),
    )


@idiom
def penalty_divided_by_a_constant(Accelerator):
    return fit(
        Accelerator(), loss=lambda model, batch: cross_entropy(model, batch) + model[1].weight.square().sum() / 2
    )


@idiom
def ema_by_deepcopy(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    average = copy.deepcopy(accelerator.unwrap_model(model)).requires_grad_(False)

    @torch.no_grad()
    def update():
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.mul_(0.5).add_(p, alpha=0.5)

    return train(accelerator, model, optimizer, loader, after_step=update), outputs(average)


@idiom
def ema_of_the_state_dict(Accelerator):
    accelerator, average = Accelerator(), net()
    model, optimizer, loader = prepared(accelerator)

    def update():
        if accelerator.is_main_process:
            for name, value in model.state_dict().items():
                average.state_dict()[name].lerp_(value, 0.5)

    train(accelerator, model, optimizer, loader, after_step=update)
    accelerator.wait_for_everyone()
    return utils.broadcast(outputs(average))


@idiom
def averaged_model_and_update_bn(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, net(nn.BatchNorm1d(7)), loader=batches(14))
    average = swa_utils.AveragedModel(model)
    train(accelerator, model, optimizer, loader, after_step=lambda: average.update_parameters(model))
    swa_utils.update_bn(loader, average)
    return outputs(average)


@idiom
def copy_of_a_compiled_model(Accelerator):
    accelerator = Accelerator(dynamo_backend="eager")
    model, optimizer, loader = prepared(accelerator)
    before = copy.deepcopy(model)
    train(accelerator, model, optimizer, loader)
    return outputs(before), outputs(model)


@idiom
def restore_the_best(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    best = copy.deepcopy(model.state_dict())
    train(accelerator, model, optimizer, loader)
    model.load_state_dict(best)
    return outputs(model), train(accelerator, model, optimizer, loader)


@idiom
def prune_after_prepare(Accelerator):
    from torch.nn.utils import prune

    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    prune.l1_unstructured(model[1], "weight", 0.5)
    return train(accelerator, model, optimizer, loader)


@idiom
def head_replaced_after_prepare(Accelerator):
    accelerator, head = Accelerator(), nn.Linear(7, 3)
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    model[1] = head
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    return train(accelerator, model, optimizer, loader)


@idiom
def moved_after_prepare(Accelerator):
    accelerator = Accelerator(device_placement=False)
    model, optimizer, loader = prepared(accelerator)
    return train(accelerator, model.to(accelerator.device).float(), optimizer, loader)


@idiom
def inner_loop_of_maml(Accelerator):
    def loss(model, batch):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(
            model(samples(3).tensors[0]).square().mean(), list(weights.values()), create_graph=True
        )
        adapted = {name: p - 0.1 * slope for (name, p), slope in zip(weights.items(), slopes, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, adapted, batch[0]), batch[1])

    return fit(Accelerator(), loss=loss)


@idiom
def ema_of_shardwise(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    if Accelerator is accelerate.Accelerator:
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        return train(
            accelerator, model, optimizer, loader, after_step=lambda: average.update_parameters(model)
        ), outputs(average)
    average = shardwise.EMA(accelerator, 0.5, warmup=False)
    result = train(accelerator, model, optimizer, loader)
    with average.applied():
        return result, outputs(model)
