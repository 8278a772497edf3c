"""Draws for the parts of a batch, held against those for the whole batch and against torch's distributions."""

import copy
import itertools
import random
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from torchvision.ops import stochastic_depth

from shardwise.accelerator.blocks import compile_blocks, recompute_blocks
from shardwise.accelerator.randomness import RandomStreams
from shardwise.accelerator.tracking import BatchTracker
from shardwise.distributed.batching import BatchPlan

BATCH = 7


class Rank:
    """What an Accelerator does for one rank: it reports batches to the tracker, and attaches models."""

    def __init__(self, *models, rank=0, ranks=1, seed=0):
        self.tracker, self.rank, self.ranks = BatchTracker(), rank, ranks
        self.streams = RandomStreams(self.tracker, seed, torch.device("cpu"))
        for model in models:
            model.register_forward_pre_hook(lambda _, inputs: self.tracker.saw_inputs(inputs))
            self.streams.attach(model)

    def read(self, data, key=(0, 0, 0)):
        (part,) = BatchPlan(len(data), self.ranks, len(data)).cut(range(len(data)), self.rank)
        rows = data[list(part.indices)]
        self.tracker.yielded(replace(part, key=key), rows)
        return rows

    @contextmanager
    def batch(self, data, key=(0, 0, 0)):
        try:
            yield self.read(data, key)
        finally:
            self.tracker.left(key[0], finished=True)


def on_ranks(ranks, work, data, model=None):
    results = []
    for rank in range(ranks):
        own = [copy.deepcopy(model)] if model else []
        with Rank(*own, rank=rank, ranks=ranks).batch(data) as rows:
            results.append(work(*own, rows))
    return results


def time_major(draw):
    return lambda x: draw(x.transpose(0, 1).contiguous()).transpose(0, 1)


PER_SAMPLE = {
    "module": nn.Dropout(0.3),
    "imported by name": dropout,
    "inplace": lambda x: F.dropout(x, inplace=True),
    "1d": nn.Dropout1d(),
    "2d": lambda x: F.dropout2d(x[..., None], inplace=True),
    "3d": lambda x: F.dropout3d(x[..., None, None]),
    "alpha": nn.AlphaDropout(),
    "feature alpha": nn.FeatureAlphaDropout(),
    "as on a GPU": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "half precision": lambda x: F.dropout(x.bfloat16()),
    "batch * time": lambda x: F.dropout(x.flatten(0, 1)).view(x.shape),
    "batch * heads": lambda x: F.dropout(x.new_ones(len(x) * 4, 3, 3)).view(len(x), -1),
    "time first": time_major(F.dropout),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None].cumsum(2) / 9] * 3, dropout_p=0.5),
    "stochastic depth": lambda x: torch.cat([stochastic_depth(x, 0.5, "row") for _ in range(9)], 1),
    "randn_like": torch.randn_like,
    "rand_like": torch.rand_like,
    "randint_like": lambda x: torch.randint_like(x, 9),
    "randn": lambda x: torch.randn(len(x), 3),
    "rand": lambda x: torch.rand(len(x)),
    "randint": lambda x: torch.randint(1, 1000, (len(x),)),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "normal": lambda x: torch.normal(x, 2 * x),
    "rsample": lambda x: torch.distributions.Normal(x, 1).rsample(),
    "multinomial": lambda x: torch.multinomial(x.flatten(1), 1),
    "gumbel": F.gumbel_softmax,
}


@pytest.mark.parametrize("draw", PER_SAMPLE.values(), ids=PER_SAMPLE)
@pytest.mark.parametrize("ranks", [2, 3, BATCH])
def test_ranks_draw_their_rows_of_the_whole_batch(draw, ranks):
    data = torch.ones(BATCH, 11, 12)
    (whole,) = on_ranks(1, draw, data)
    torch.testing.assert_close(torch.cat(on_ranks(ranks, draw, data)), whole)
    assert len(whole.unique(dim=0)) >= BATCH - 1


def test_padding_changes_no_mask():
    def masks(length):
        shapes = [(3, length, 8), (3, 2, length, length), (3 * length, 8)]
        with Rank(rank=1, ranks=2).batch(torch.ones(6)):
            hidden, attention, flat = (F.dropout(torch.ones(shape)) for shape in shapes)
        return hidden[:, :5], attention[..., :5, :5], flat.view(3, length, 8)[:, :5]

    torch.testing.assert_close(masks(5), masks(9))


SHARED = {
    "DropConnect": lambda layer, x: F.dropout(layer.weight),
    "of a view": lambda layer, x: F.dropout(layer.weight.T),
    "weight noise": lambda layer, x: torch.randn_like(layer.weight.data),
    "a new layer": lambda layer, x: nn.Linear(4, 4).weight,
    "layer drop": lambda layer, x: torch.rand([]),
    "one number": lambda layer, x: torch.rand(1) + torch.randint(0, 99, (1,)),
    "after noise": lambda layer, x: torch.randn_like(x).sum() * 0 + torch.randperm(20),
    "mixup": lambda layer, x: torch.distributions.Beta(0.4, 0.4).sample(),
    "numpy and Python": lambda layer, x: torch.tensor([np.random.beta(0.4, 0.4), random.random()]),
}


@pytest.mark.parametrize("draw", SHARED.values(), ids=SHARED)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_draws_with_no_batch_axis_are_the_same_on_all_ranks(draw, ranks):
    layer, data = nn.Linear(4, 4), torch.ones(8, 3)
    torch.testing.assert_close(on_ranks(ranks, draw, data, layer), on_ranks(1, draw, data, layer) * ranks)


@pytest.mark.parametrize(
    "draw",
    [
        *(PER_SAMPLE[name] for name in ("module", "alpha", "as on a GPU", "randn_like", "rand_like", "normal")),
        lambda x: x.uniform_(-2, 5),
        lambda x: x.double().normal_(3, 2),
        lambda x: x.exponential_(3),
        lambda x: x.random_(7),
        lambda x: torch.randint(-3, 4, x.shape),
        lambda x: torch.bernoulli(x / 5),
    ],
)
def test_draws_have_the_distribution_of_torchs(draw):
    data = torch.ones(100, 1000)
    (ours,) = on_ranks(1, draw, data)
    torch.manual_seed(0)
    stock = draw(data)
    assert ours.dtype == stock.dtype
    assert stats.ks_2samp(*(x.flatten().double().round(decimals=5) for x in (ours, stock))).pvalue > 1e-4


def test_a_uniform_draw_stays_below_its_bound_in_low_precision():
    assert on_ranks(1, torch.rand_like, torch.ones(100, 100, dtype=torch.bfloat16))[0].max() < 1


def test_bad_arguments_are_refused_as_by_torch():
    with Rank().batch(torch.ones(4)) as x:
        for draw in (lambda: x.bernoulli_(2.0), lambda: x.normal_(0, -1), lambda: torch.randint(5, 2, (4,))):
            with pytest.raises(RuntimeError):
                draw()
        with pytest.raises(RuntimeError):
            torch.bernoulli(x * 2)


def test_seeds_loaders_epochs_batches_calls_and_samples_are_independent():
    masks = []
    for seed, *key in itertools.product(range(2), repeat=4):
        with Rank(seed=seed).batch(torch.ones(4, 10_000), tuple(key)) as x:
            masks += [F.dropout(x), F.dropout(x)]
    scores = torch.corrcoef(torch.cat(masks))[tuple(torch.triu_indices(128, 128, 1))] * 100
    assert abs(scores.std() - 1) < 0.05
    assert scores.abs().max() < 5


def test_a_batch_that_is_kept_gets_new_masks_at_each_use():
    def masks(**place):
        rank = Rank(model := nn.Dropout(), **place)
        kept = [rank.read(torch.ones(4, 100), (0, 0, batch)) for batch in range(2)]
        rank.tracker.left(0, finished=True)
        return torch.stack([model(x) for x in kept * 3])

    whole = masks()
    assert len(whole.unique(dim=0)) == 6
    assert torch.equal(masks(rank=1, ranks=2), whole[:, 2:])


class Block(nn.Linear):
    def forward(self, x):
        return F.dropout1d(F.dropout(super().forward(x)).tanh(), 0.2) + torch.randn_like(x)


class Blocks(nn.Sequential):
    _no_split_modules = ("Block",)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Block(6, 6), Block(6, 6))


def gradient(change=lambda model: None, call=lambda model, x: model(x), steps=1):
    """Of a loss over two loaders' batches, the first of which goes through the model twice."""
    model, data = Blocks(), torch.randn(8, 5, 6, requires_grad=True)
    rank = Rank(model, rank=1, ranks=2)
    change(model)
    for step in range(steps):
        first, second = rank.read(data, (0, 0, step)), rank.read(data, (1, 0, step))
        sum(call(model, x).square().sum() for x in (first, second, first)).backward()
    for loader in range(2):
        rank.tracker.left(loader, finished=True)
    return [data.grad, *(parameter.grad for parameter in model.parameters())]


def test_recomputed_blocks_repeat_their_masks():
    torch.testing.assert_close(gradient(recompute_blocks), gradient())


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_scripts_own_checkpoint_repeats_its_masks(reentrant):
    actual = gradient(call=lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    torch.testing.assert_close(actual, gradient())


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiled_blocks_draw_the_same_in_one_graph(backend, dynamic):
    def change(model):
        compile_blocks(model, {"backend": backend, "fullgraph": True, "dynamic": dynamic})
        recompute_blocks(model)

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(gradient(change, steps=2), gradient(steps=2), rtol=1e-4, atol=1e-4)
    assert not torch._inductor.config.fallback_random


def test_a_layer_that_the_compiler_skips_draws_the_same():
    model, data = nn.LSTM(3, 3, 2, batch_first=True, dropout=0.5), torch.randn(8, 5, 3)
    (whole,) = on_ranks(1, lambda lstm, x: lstm(x)[0], data, model)
    compiled = torch.compile(lambda lstm, x: lstm(x * 1)[0], backend="aot_eager")
    torch.testing.assert_close(torch.cat(on_ranks(2, compiled, data, model)), whole)


def tiny(family):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {} if family == "gpt2" else {"intermediate_size": 16, "attention_dropout": 0.2}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes, **options)).train()


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "opt"])
def test_transformers_models_agree_with_gradient_checkpointing_on_three_ranks(family):
    model, tokens, direction = tiny(family), torch.randint(2, 20, (BATCH, 6)), torch.randn(16)

    def work(model, rows):
        (model(rows).last_hidden_state @ direction).square().sum().backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    (whole,) = on_ranks(1, work, tokens, model)
    model.activation_checkpointing_enable()
    assert (sum(on_ranks(3, work, tokens, model)) - whole).norm() < 1e-5 * whole.norm()


@pytest.mark.parametrize("length", [4, 5])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_layer_agrees(batch_first, length):
    layer, data = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=batch_first), torch.randn(8, length, 8)

    def work(layer, x):
        return layer(x) if batch_first else time_major(layer)(x)

    torch.testing.assert_close(torch.cat(on_ranks(2, work, data, layer)), on_ranks(1, work, data, layer)[0])


def test_torch_is_unchanged_under_a_seed_or_a_generator_of_the_scripts():
    def draws():
        torch.manual_seed(0)
        return torch.rand(3), F.dropout(torch.ones(8))

    with Rank().batch(torch.ones(3)):
        own = torch.rand(3, generator=torch.Generator().manual_seed(0))
        uniform, dropped = draws()
    generator = torch.Generator().manual_seed(0)
    assert uniform.tolist() == own.tolist() == pytest.approx([0.4963, 0.7682, 0.0885], abs=1e-4)
    torch.rand(3, generator=generator)
    assert torch.equal(dropped, 2 * torch.empty(8).bernoulli_(0.5, generator=generator))


def test_after_a_loop_ranks_share_an_ordinary_generator():
    seeds = set()
    for rank in range(2):
        with Rank(rank=rank, ranks=2).batch(torch.ones(8)):
            pass
        own = torch.Generator().manual_seed(torch.initial_seed())
        assert torch.equal(torch.rand(4), torch.rand(4, generator=own))
        seeds.add(torch.initial_seed())
    assert len(seeds) == 1


def test_a_seed_that_is_set_before_prepare_counts_and_is_saved():
    def mask(seed, state=None):
        torch.seed()
        rank = Rank(seed=torch.initial_seed())
        torch.manual_seed(seed)
        rank.streams.attach(nn.Linear(1, 1))
        rank.streams.load_state_dict(state or {})
        with rank.batch(torch.ones(4, 50)) as x:
            return F.dropout(x).tolist(), rank.streams.state_dict()

    assert mask(1) == mask(1) == mask(2, mask(1)[1])
    assert mask(1)[0] != mask(2)[0]
