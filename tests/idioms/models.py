"""Kinds of model, and several models at once."""

from functools import partial

import torch
from accelerate import utils
from torch import nn
from torch.nn import functional as F

from idioms import idiom
from idioms.parts import (
    Block,
    Net,
    batches,
    cross_entropy,
    fit,
    net,
    outputs,
    prepared,
    sgd,
    step,
    text_batches,
    train,
)


def adversarial(accelerator, penalty):
    generator, critic = net(outputs=4), net(outputs=1)
    generator, critic, first, second, loader = accelerator.prepare(
        generator, critic, sgd(generator.parameters()), sgd(critic.parameters()), batches()
    )
    for x, _ in loader:
        fake = generator(x.flip(1))
        second.zero_grad()
        step(
            accelerator,
            second,
            F.softplus(critic(fake.detach())).mean()
            + F.softplus(-critic(x)).mean()
            + penalty(critic, x, fake.detach()),
        )
        step(accelerator, first, F.softplus(-critic(fake)).mean())
    return outputs(generator), outputs(critic)


@idiom
def gan(Accelerator):
    return adversarial(Accelerator(), lambda *_: 0)


@idiom
def wgan_gp(Accelerator):
    def penalty(critic, real, fake):
        between = ((real + fake) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return adversarial(Accelerator(), penalty)


@idiom
def physics_informed(Accelerator):
    def loss(model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean()

    return fit(Accelerator(), loss=loss)


@idiom
def adversarial_examples(Accelerator):
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
        return F.cross_entropy(model(x.detach() + 0.1 * slope.sign()), batch[1])

    return fit(Accelerator(), loss=loss)


@idiom
def teacher(Accelerator):
    accelerator = Accelerator()
    teacher = accelerator.prepare_model(net(), evaluation_mode=True)

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(batch[0])
        return F.mse_loss(model(batch[0]), target)

    return fit(accelerator, loss=loss)


@idiom
def two_models_one_optimizer(Accelerator):
    accelerator, encoder, decoder = Accelerator(), net(outputs=4), net()
    encoder, decoder, optimizer, loader = accelerator.prepare(
        encoder, decoder, sgd([*encoder.parameters(), *decoder.parameters()]), batches()
    )
    return train(
        accelerator,
        encoder,
        optimizer,
        loader,
        lambda model, batch: F.cross_entropy(decoder(model(batch[0])), batch[1]),
    ), outputs(decoder)


@idiom
def unused_head(Accelerator):
    model = net()
    model[0].spare = nn.Linear(2, 2)
    handler = utils.DistributedDataParallelKwargs(find_unused_parameters=True)
    return fit(
        Accelerator(kwargs_handlers=[handler]), model, partial(torch.optim.SGD, lr=0.2, weight_decay=0.1)
    ), model[0].spare.weight.detach().clone()


class Experts(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.experts, self.skips = nn.ModuleList(nn.Linear(7, 7) for _ in range(3)), skips

    def forward(self, x):
        result, choice = torch.zeros_like(x), x[:, :3].argmax(1)
        for number, expert in enumerate(self.experts):
            if (rows := choice == number).any() or not self.skips:
                result[rows] = expert(x[rows])
        return result


@idiom
def experts_skipped_when_idle(Accelerator):
    return fit(Accelerator(), net(Experts(skips=True)))


@idiom
def experts_always_called(Accelerator):
    return fit(Accelerator(), net(Experts(skips=False)))


@idiom
def heads_in_turn(Accelerator):
    class Heads(nn.ModuleList):
        turn = 0

        def forward(self, x):
            self.turn += 1
            return self[self.turn % 2](x)

    return fit(Accelerator(), net(Heads([Block(7, 7), Block(7, 7)])), epochs=2)


@idiom
def frozen_group(Accelerator):
    model = net()
    model[0].requires_grad_(False)
    return fit(Accelerator(), model, lambda _: sgd([{"params": layer.parameters()} for layer in model]))


@idiom
def unfreeze_after_prepare(Accelerator):
    accelerator, model = Accelerator(), net()
    model[0].requires_grad_(False)
    objects = prepared(accelerator, model)
    train(accelerator, *objects)
    model.requires_grad_(True)
    return train(accelerator, *objects)


@idiom
def freeze_after_prepare(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    for p in model[0].parameters():
        p.requires_grad = False
    return train(accelerator, model, optimizer, loader)


@idiom
def tied_weights(Accelerator):
    model = net(Block(7, 7), Block(7, 7))
    model[2].weight = model[1].weight
    return fit(Accelerator(), model)


@idiom
def block_called_twice(Accelerator):
    return fit(Accelerator(), net(*[Block(7, 7)] * 2))


@idiom
def batchnorm(Accelerator):
    return fit(Accelerator(), net(nn.BatchNorm1d(7)), loader=batches(14))


@idiom
def spectral_norm(Accelerator):
    return fit(Accelerator(), net(nn.utils.parametrizations.spectral_norm(nn.Linear(7, 7))))


@idiom
def weight_norm(Accelerator):
    return fit(Accelerator(), net(nn.utils.parametrizations.weight_norm(nn.Linear(7, 7))))


@idiom
def running_mean_in_a_buffer(Accelerator):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(7))

        def forward(self, x):
            if self.training:
                self.mean.lerp_(x.detach().mean(0), 0.5)
            return x - self.mean

    return fit(Accelerator(), net(Centre()))


@idiom
def packed_lstm(Accelerator):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(13, 4), nn.LSTM(4, 3, batch_first=True)

        def forward(self, ids):
            self.lstm.flatten_parameters()
            packed = nn.utils.rnn.pack_padded_sequence(
                self.embedding(ids), (ids > 0).sum(1), batch_first=True, enforce_sorted=False
            )
            return self.lstm(packed)[1][0][0]

    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, Reader(), loader=text_batches())
    train(
        accelerator,
        model,
        optimizer,
        loader,
        lambda model, batch: F.cross_entropy(model(batch["input_ids"]), batch["input_ids"][:, 0] % 3),
    )
    return model(torch.tensor([[3, 4]]))


@idiom
def sparse_embedding(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, nn.Embedding(3, 4, sparse=True), partial(torch.optim.SGD, lr=0.2))
    train(accelerator, model, optimizer, loader, lambda model, batch: F.mse_loss(model(batch[1]), batch[0]))
    return model(torch.arange(3))


def recomputed(accelerator, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=reentrant)

    return fit(accelerator, net(Recomputed(Block(7, 7))))


@idiom
def activation_checkpoint(Accelerator):
    return recomputed(Accelerator(), False)


@idiom
def reentrant_checkpoint(Accelerator):
    return recomputed(Accelerator(), True)


@idiom
def traced_by_fx(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 3), nn.Tanh())))
    train(accelerator, model, optimizer, loader)
    return outputs(model)


@idiom
def compile_before_prepare(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, torch.compile(net(), backend="eager"))
    train(accelerator, model, optimizer, loader)
    return outputs(model)


@idiom
def compile_after_prepare(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, torch.compile(model, backend="aot_eager"), optimizer, loader)
    return outputs(model)


@idiom
def loss_in_a_custom_method(Accelerator):
    class Model(Net):
        temperature = 2.0

        def loss(self, x, y):
            return F.cross_entropy(self[1](self[0](x)) / self.temperature, y)

    return fit(Accelerator(), Model(*net()), loss=lambda model, batch: model.loss(*batch))


@idiom
def forward_called_by_name(Accelerator):
    return fit(Accelerator(), loss=lambda model, batch: F.cross_entropy(model.forward(batch[0]), batch[1]))


@idiom
def dot_module_on_several_ranks(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    return outputs(model.module if accelerator.num_processes > 1 else model)


@idiom
def features_from_a_hook(Accelerator):
    model, features = net(), []
    model[0].register_forward_hook(lambda module, inputs, output: features.append(output))
    return fit(
        Accelerator(), model, loss=lambda model, batch: cross_entropy(model, batch) + features.pop().square().mean()
    )


@idiom
def ranks_seeded_apart(Accelerator):
    accelerator = Accelerator()
    utils.set_seed(5, device_specific=True)
    return fit(accelerator)
