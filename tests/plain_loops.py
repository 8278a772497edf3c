"""Each recipe as a plain PyTorch loop on one process: the reference of the agreement tests.

Only the model, the data and their order come from the library, and the model runs the plain kernels. The loop, the
optimizer, the schedule and the clipping are torch's. A batch is never cut into micro-batches.
"""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR, StepLR
from torch.utils.data import BatchSampler, RandomSampler, default_collate

from launching import column, losses
from scripts.several import import_recipe
from shardwise.checkpoints.model_file import load_model
from shardwise.config import parse_config
from shardwise.data.darcy import load_darcy
from shardwise.data.images import ImageFormat, Transform, load_images
from shardwise.data.text import load_text
from shardwise.data.weather import WeatherTask, load_weather
from shardwise.kernels import plain_kernels
from shardwise.models.graphcast import graphcast_layers
from shardwise.models.layers import LayerStack
from shardwise.models.lstm import LanguageModel
from shardwise.models.mnist import MNISTNet
from shardwise.models.resnet import build_classifier
from shardwise.models.tfno import TFNO, relative_h1, relative_l2
from shardwise.ordering import DRR
from shardwise.utils.seeding import derive_seed


@dataclass
class Training:
    score_name: str
    losses: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    """Each epoch's validation score."""
    weights: list = field(default_factory=list)
    """Each epoch's state_dict."""

    def assert_equals(self, run):
        assert losses(run) == pytest.approx(self.losses, rel=1e-4)
        assert column(run, "lr") == pytest.approx(self.rates, rel=1e-9)
        assert column(run, f"val/{self.score_name}") == pytest.approx(self.scores, rel=1e-4)
        best = self.scores.index((max if self.score_name == "top1" else min)(self.scores))
        torch.testing.assert_close(load_file(run / "model.safetensors"), self.weights[best], rtol=1e-4, atol=1e-4)


def train_plainly(command):
    """Train what a recipe's command describes."""
    script, *flags = map(str, command)
    recipe = import_recipe(script)
    config = parse_config(recipe.Config, flags)
    torch.manual_seed(config.seed)
    loops = {"tfno": tfno, "lstm": lstm, "mnist": mnist, "resnet": resnet, "graphcast": graphcast}
    with plain_kernels():
        return loops[Path(script).stem](config) if Path(script).stem in loops else example(config, recipe)


def loop(config, model, optimizer, scheduler, data, loss_of, score_name, score, shuffle=True):
    training = Training(score_name)
    for epoch in range(config.epochs):
        model.train()
        for indices in batches(config, len(data), epoch, shuffle):
            loss = loss_of(collate(data, indices), epoch + 1)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm or math.inf)
            training.losses.append(loss.item())
            training.rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            training.scores.append(float(score()))
        training.weights.append(copy.deepcopy(dict(model.state_dict())))
    return training


def batches(config, count, epoch, shuffle):
    def order(epoch):
        torch.manual_seed(derive_seed("order", config.seed, epoch))
        return list(RandomSampler(range(count)) if shuffle else range(count))

    if not config.sorter:
        return BatchSampler(order(epoch), config.batch_size, drop_last=False)
    sorter = DRR(order(0), config.batch_size, workers=config.sorter_workers, seed=config.seed)
    return [sorter.plan(epoch, step).batch for step in range(math.ceil(count / config.batch_size))]


def collate(data, indices=None):
    return default_collate([data[index] for index in indices or range(len(data))])


def total_steps(config, data):
    return config.epochs * math.ceil(len(data) / config.batch_size)


def cosine(optimizer, total, warmup=0):
    if not warmup:
        return CosineAnnealingLR(optimizer, total)
    rising = LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
    return SequentialLR(optimizer, [rising, CosineAnnealingLR(optimizer, total - warmup)], [warmup])


def tfno(config):
    data = load_darcy(config.data, len(config.model.n_modes))
    model, scale = TFNO(config.model, data.in_channels, data.out_channels), data.normalizer
    optimizer = Adam(model.parameters(), config.lr, weight_decay=config.weight_decay)
    scheduler = cosine(optimizer, total_steps(config, data.train), config.warmup_steps)

    def loss_of(batch, _):
        return relative_h1(model(scale.encode_input(batch[0])), scale.encode_target(batch[1]))

    def score():
        x, y = collate(data.validation)
        return relative_l2(scale.decode_target(model(scale.encode_input(x))), y)

    return loop(config, model, optimizer, scheduler, data.train, loss_of, f"l2_{data.resolution}", score)


def lstm(config):
    text, streams = load_text(config.data), config.batch_size
    train, validation = text.windows("train", streams), text.windows("validation", streams)
    model = LanguageModel(config.model, len(text.vocabulary))
    optimizer = SGD(model.parameters(), config.lr, config.momentum)
    scheduler = StepLR(optimizer, config.decay_epochs * math.ceil(len(train) / streams), config.decay_factor)
    states = torch.zeros(1 + config.epochs, streams, *model.state_shape)  # each epoch starts from zeros

    def token_losses(batch, state):
        stream, tokens, targets = batch
        logits, hidden = model(tokens, state[stream])
        state[stream] = hidden.detach()
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")[targets >= 0]

    def loss_of(batch, epoch):
        return token_losses(batch, states[epoch]).mean()

    def score():
        state, windows = torch.zeros_like(states[0]), BatchSampler(range(len(validation)), streams, drop_last=False)
        return torch.cat([token_losses(collate(validation, indices), state) for indices in windows]).mean()

    return loop(config, model, optimizer, scheduler, train, loss_of, "loss", score, shuffle=False)


def classify(config, data, transform, model, schedule, label_smoothing=0.0):
    optimizer = SGD(model.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay)
    scheduler = schedule(optimizer, total_steps(config, data.train))

    def loss_of(batch, epoch):
        images, labels, numbers = batch
        logits = model(transform.augmented(images, numbers, epoch))
        return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)

    def score():
        images, labels, _ = collate(data.validation)
        return (model(transform(images)).argmax(1) == labels).double().mean()

    return loop(config, model, optimizer, scheduler, data.train, loss_of, "top1", score)


def mnist(config):
    form = ImageFormat(1, 28, (0.1307,), (0.3081,))
    data, transform = load_images(config.data, "mnist", form), Transform(form, "cpu", config.seed, config.crop_padding)
    return classify(config, data, transform, MNISTNet(config.model, len(data.classes)), cosine)


def resnet(config):
    def one_cycle(optimizer, total):
        peak = round(total / 4)
        rising = LinearLR(optimizer, 1 / peak, total_iters=peak - 1)
        falling = LinearLR(optimizer, 1, 0, total_iters=total - peak + 1)
        return SequentialLR(optimizer, [rising, falling], [peak - 1])

    form = ImageFormat(3, config.image_size, config.mean, config.std)
    data = load_images(config.data, "cifar10", form)
    transform = Transform(form, "cpu", config.seed, config.crop_padding, config.flip, config.cutout)
    model = build_classifier(config.model, len(data.classes), form.size)
    return classify(config, data, transform, model, one_cycle, config.label_smoothing)


def graphcast(config):
    weights, about = load_model(config.init_from) if config.init_from else (None, None)
    data = load_weather(config.data, about and WeatherTask.from_dict(about["task"]))
    task, train = data.task, data.samples("train", config.rollout_steps)
    layers = graphcast_layers(config.model, task.lat, task.lon, task.in_channels, task.out_channels)
    model = LayerStack(layers, config.seed)
    if weights:
        model.load_state_dict(weights)
    groups = [{"params": [p], "weight_decay": config.weight_decay * (p.ndim > 1)} for p in model.parameters()]
    optimizer = AdamW(groups, config.lr, betas=(0.9, 0.95))
    scheduler = cosine(optimizer, total_steps(config, train), config.warmup_steps)

    def loss_of(batch, _=None):
        inputs, later_forcings, targets = batch
        forecast = enumerate(task.rollout(model, inputs, later_forcings))
        return sum(task.loss(prediction, targets[:, step]) for step, prediction in forecast) / config.rollout_steps

    def score():
        return loss_of(collate(data.samples("validation", config.rollout_steps)))

    return loop(config, model, optimizer, scheduler, train, loss_of, "loss", score)


def example(config, recipe):
    """The recipe of docs/your-own-model.md."""
    model, train = recipe.Net(config.width), recipe.curve(150)
    optimizer = AdamW(model.parameters(), config.lr)
    scheduler = cosine(optimizer, total_steps(config, train))

    def loss_of(batch, _=None):
        return F.mse_loss(model(batch[0]), batch[1])

    def score():
        return loss_of(recipe.curve(50).tensors)

    return loop(config, model, optimizer, scheduler, train, loss_of, "mse", score)
