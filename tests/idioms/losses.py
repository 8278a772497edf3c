"""Losses that are not a plain mean over samples, and random draws."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    DataLoader,
)

from idioms import idiom
from idioms.parts import (
    fit,
    language_model,
    logits,
    net,
    only_ours,
    outputs,
    own_loss,
    prepared,
    samples,
    step,
    text_batches,
    train,
)


def tagger():
    return nn.Sequential(nn.Embedding(13, 4), nn.Tanh(), nn.Linear(4, 13))


def fit_tagger(accelerator, loss):
    model, optimizer, loader = prepared(accelerator, tagger(), loader=text_batches())
    train(accelerator, model, optimizer, loader, lambda model, batch: loss(model(batch["input_ids"]), batch["labels"]))
    return model(torch.arange(3))


def token_losses(scores, labels):
    return F.cross_entropy(scores.transpose(1, 2), labels, reduction="none")


def fit_with(accelerator, loss):
    return fit(accelerator, loss=lambda model, batch: loss(model(batch[0]), batch[1]))


def backward_with(accelerator, loss, **ours):
    accelerator.backward(loss, **only_ours(accelerator, **ours))


CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


@idiom
def label_smoothing(Accelerator):
    return fit_with(Accelerator(), nn.CrossEntropyLoss(label_smoothing=0.2))


@idiom
def class_weights(Accelerator):
    return fit_with(Accelerator(), nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1))


@idiom
def padded_labels(Accelerator):
    return fit_tagger(Accelerator(), lambda scores, labels: F.cross_entropy(scores.transpose(1, 2), labels))


@idiom
def padded_labels_with_smoothing(Accelerator):
    return fit_tagger(
        Accelerator(),
        lambda scores, labels: F.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing=0.2),
    )


@idiom
def all_labels_of_a_rank_ignored(Accelerator):
    data = samples(10)
    data.tensors[1][:3] = -100
    return fit(Accelerator(), loader=DataLoader(data, 5))


@idiom
def masked_mean(Accelerator):
    return fit_tagger(Accelerator(), lambda scores, labels: token_losses(scores, labels).sum() / (labels >= 0).sum())


@idiom
def mean_of_selected(Accelerator):
    return fit_tagger(Accelerator(), lambda scores, labels: token_losses(scores, labels)[labels >= 0].mean())


@idiom
def mse_of_selected(Accelerator):
    return fit_tagger(
        Accelerator(), lambda scores, labels: F.mse_loss(scores[labels >= 0][:, 0], labels[labels >= 0] / 13)
    )


@idiom
def loss_with_a_count(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, tagger(), loader=text_batches())
    for batch in loader:
        kept = token_losses(model(batch["input_ids"]), batch["labels"])[batch["labels"] >= 0]
        backward_with(accelerator, kept.mean(), count=len(kept))
        optimizer.step()
        optimizer.zero_grad()
    return model(torch.arange(3))


@idiom
def summed_loss(Accelerator):
    return fit_with(Accelerator(), nn.CrossEntropyLoss(reduction="sum"))


@idiom
def sum_by_hand(Accelerator):
    return fit_with(Accelerator(), lambda scores, y: F.cross_entropy(scores, y, reduction="none").sum())


@idiom
def sum_declared(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for x, y in loader:
        backward_with(accelerator, 0.1 * F.cross_entropy(model(x), y, reduction="none").sum(), reduction="sum")
        optimizer.step()
        optimizer.zero_grad()
    return outputs(model)


@idiom
def scaled_sum(Accelerator):
    return fit_with(Accelerator(), lambda scores, y: 0.1 * F.cross_entropy(scores, y, reduction="sum"))


@idiom
def sum_over_a_constant(Accelerator):
    return fit_with(Accelerator(), lambda scores, y: F.cross_entropy(scores, y, reduction="sum") / 5)


@idiom
def vae_sums_over_len(Accelerator):
    return fit_with(
        Accelerator(),
        lambda scores, y: (F.cross_entropy(scores, y, reduction="sum") + 0.5 * scores.square().sum()) / len(y),
    )


@idiom
def batchmean_kl(Accelerator):
    return fit_with(
        Accelerator(),
        lambda scores, y: F.kl_div(scores.log_softmax(1), F.one_hot(y, 3) * 0.7 + 0.1, reduction="batchmean"),
    )


@idiom
def two_terms_with_own_counts(Accelerator):
    return fit_tagger(
        Accelerator(),
        lambda scores, labels: F.cross_entropy(scores.transpose(1, 2), labels) + 0.3 * scores[:, 0].square().mean(),
    )


@idiom
def root_mean_square(Accelerator):
    return fit_with(Accelerator(), lambda scores, y: F.mse_loss(scores[:, 0], y.float()).sqrt())


@idiom
def contrastive(Accelerator):
    accelerator = Accelerator()
    whole = getattr(accelerator, "gather_with_grad", lambda rows: rows)

    def loss(model, batch):
        left, right = whole(model(batch[0])), whole(model(batch[0].flip(1)))
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))

    return fit(accelerator, loss=loss)


@idiom
def transformers_loss(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator, language_model(tie_word_embeddings=True), loader=text_batches())
    train(accelerator, model, optimizer, loader, own_loss)
    return logits(model)


@idiom
def tokens_counted_across_ranks(Accelerator):
    """As in Accelerate's example of accumulation for autoregressive models."""
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, language_model(), loader=text_batches())
    for batch in loader:
        tokens = accelerator.gather(batch["labels"].ne(-100).sum()).sum().item()
        step(accelerator, optimizer, model(**batch, num_items_in_batch=tokens).loss * accelerator.num_processes)
    return logits(model)


@idiom(reference="single")
def dropout(Accelerator):
    return fit(Accelerator(), net(nn.Dropout(0.5)), epochs=2)


@idiom(reference="single")
def diffusion_noise(Accelerator):
    def loss(model, batch):
        noise, times = torch.randn_like(batch[0]), torch.randint(10, (len(batch[0]),))
        return F.mse_loss(model(batch[0] + noise * times[:, None] / 10), noise)

    return fit(Accelerator(), net(outputs=4), loss=loss)


@idiom
def mean_of_a_scalar_loss(Accelerator):
    """Scripts from the days of DataParallel call `loss.mean()`."""
    return fit_with(Accelerator(), lambda scores, y: F.cross_entropy(scores, y, CLASS_WEIGHTS).mean())


@idiom
def weighted_mean_with_epsilon(Accelerator):
    def loss(scores, y):
        return (F.cross_entropy(scores, y, reduction="none") * CLASS_WEIGHTS[y]).sum() / (CLASS_WEIGHTS[y].sum() + 1e-8)

    return fit_with(Accelerator(), loss)


@idiom
def term_for_each_sample(Accelerator):
    def loss(scores, labels):
        return sum(F.cross_entropy(*pair) for pair in zip(scores, labels, strict=True)) / len(scores)

    return fit_tagger(Accelerator(), loss)


@idiom
def many_decaying_terms(Accelerator):
    def loss(scores, labels):
        total = first = F.cross_entropy(scores.transpose(1, 2), labels)
        for number in range(30):
            total = 0.9 * total + 0.1 * F.cross_entropy(scores.transpose(1, 2) / (1 + number), labels)
        return total + 0.3 * first

    return fit_tagger(Accelerator(), loss)


@idiom
def compiled_language_model(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, tagger(), loader=text_batches())
    loss = torch.compile(F.cross_entropy, backend="aot_eager", dynamic=True)
    for batch in loader:
        step(accelerator, optimizer, loss(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()))
    return model(torch.arange(3))


@idiom
def flattened_sum(Accelerator):
    return fit_tagger(Accelerator(), lambda scores, labels: token_losses(scores, labels).flatten().sum())


@idiom
def norm_of_the_errors(Accelerator):
    return fit_with(Accelerator(), lambda scores, y: torch.norm(scores - y[:, None]))


@idiom
def term_on_some_ranks(Accelerator):
    return fit_with(
        Accelerator(), lambda scores, y: F.cross_entropy(scores, y) + (scores[y == 0].mean() if (y == 0).any() else 0)
    )
