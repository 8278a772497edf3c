"""The data, the model and the plain loop that the idioms vary."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def samples(count=11):
    """With batches of 5, the last has one sample, so some ranks have none."""
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator))


def batches(count=11, batch_size=5, **options):
    return DataLoader(samples(count), batch_size, **options)


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Net(nn.Sequential):
    _no_split_modules = ("Block",)


def net(*middle, outputs=3):
    return Net(Block(4, 7), *middle, nn.Linear(7, outputs))


def sgd(parameters):
    """Unlike Adam, it shows a wrong scale of the gradient."""
    return torch.optim.SGD(parameters, 0.2, momentum=0.5)


def prepared(accelerator, model=None, optimizer=sgd, loader=None):
    model = net() if model is None else model
    return accelerator.prepare(model, optimizer(model.parameters()), batches() if loader is None else loader)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def step(accelerator, optimizer, loss):
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


def train(accelerator, model, optimizer, loader, loss=cross_entropy, after_step=lambda: None, epochs=1):
    """Run the plain loop, and return the trained model's outputs."""
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                step(accelerator, optimizer, loss(model, batch))
            after_step()
    return outputs(model) if isinstance(model, Net) else None


def fit(accelerator, model=None, optimizer=sgd, loader=None, **options):
    return train(accelerator, *prepared(accelerator, model, optimizer, loader), **options)


@torch.no_grad()
def outputs(model):
    was_training = model.training
    result = model.eval()(samples(3).tensors[0])
    model.train(was_training)
    return result


def sentences(count=11):
    generator = torch.Generator().manual_seed(count)
    return [torch.randint(1, 13, (2 + 3 * index % 5,), generator=generator) for index in range(count)]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def text_batches(batch_size=5):
    return DataLoader(sentences(), batch_size, collate_fn=pad)


def language_model(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3, **options))


def own_loss(model, batch):
    return model(**batch).loss


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.tensor([[3, 4, 5]])).logits


def only_ours(accelerator, **arguments):
    """Return arguments that only Shardwise takes, or none for stock Accelerate."""
    return arguments if hasattr(accelerator, "gather_with_grad") else {}
