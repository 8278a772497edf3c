"""The language model against stock torch, with its output layer fused and not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.accelerator.blocks import compile_blocks, recompute_blocks
from shardwise.errors import ShardwiseError
from shardwise.kernels import cross_entropy
from shardwise.models.lstm import LanguageModel, LSTMConfig

WORDS = 5003


def model_of(words=WORDS, **options):
    torch.manual_seed(0)
    return LanguageModel(LSTMConfig(**options), words)


def batch_for(model, streams=4, window=9):
    """Tokens that repeat, a state, and targets with padding."""
    generator = torch.Generator().manual_seed(1)
    tokens, targets = (torch.rand(2, streams, window, generator=generator) ** 8 * model.words).long()
    targets[0, window // 2 :] = -100
    return tokens, torch.randn(streams, *model.state_shape, generator=generator), targets


def train(model, batch, autocast=None):
    model.zero_grad()
    with torch.autocast(batch[0].device.type, autocast, enabled=autocast is not None):
        loss, state = model(*batch)
    (3 * loss).backward()
    return {"loss": loss.detach(), "state": state} | {name: p.grad for name, p in model.named_parameters()}


def assert_near(actual, expected, tolerance):
    """Relative to each tensor's largest element."""
    for name, wanted in expected.items():
        found = actual[name].cpu().double()
        assert_close(found, wanted.double(), rtol=0, atol=tolerance * wanted.abs().max().item(), msg=name)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("width, layers", [(32, 2), (7, 1), (33, 3)])
def test_matches_stock_modules(fused, width, layers):
    model = model_of(width=width, layers=layers, fused_output=fused)
    tokens, state, targets = batch = batch_for(model)
    assert cross_entropy.is_worth_fusing(tokens.numel(), WORDS)
    table, lstm = nn.Parameter(model.embedding.detach().clone()), nn.LSTM(width, width, layers, batch_first=True)
    lstm.load_state_dict(model.recurrence.state_dict())
    hidden, last = lstm(table[tokens], tuple(state[:, part].transpose(0, 1).contiguous() for part in (0, 1)))
    logits = hidden @ table.T
    loss = F.cross_entropy(logits.transpose(1, 2), targets)
    (3 * loss).backward()
    expected = {"loss": loss, "state": torch.stack(last).permute(2, 0, 1, 3), "embedding": table.grad}
    found = train(model, batch)
    assert_near(found, expected | {f"recurrence.{name}": p.grad for name, p in lstm.named_parameters()}, 2e-5)
    assert not found["state"].requires_grad
    assert_close(model(tokens, state)[0], logits)
    assert_close(model.log_likelihoods(*batch)[0], -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none"))
    with torch.no_grad():
        assert_close(model(*batch)[0], loss)


@pytest.mark.parametrize(
    "words, streams, window, width", [(10, 512, 5, 32), (300, 512, 5, 32), (200_000, 1, 3, 32), (WORDS, 4, 9, 650)]
)
def test_extreme_sizes(words, streams, window, width):
    fused, plain = (model_of(words, width=width, layers=1, fused_output=fuse) for fuse in (True, False))
    batch = batch_for(fused, streams, window)
    assert_near(train(fused, batch), train(plain, batch), 1e-4)


@pytest.mark.parametrize("fused", [True, False])
def test_only_padding_gives_zero_loss_and_gradients(fused):
    model = model_of(fused_output=fused)
    tokens, state, targets = batch_for(model)
    found = train(model, (tokens, state, targets.fill_(-100)))
    assert not any(value.any() for name, value in found.items() if name != "state")


def test_the_state_carries_a_text_across_windows():
    model = model_of()
    tokens, _, targets = batch_for(model, window=18)
    first, state = model.log_likelihoods(tokens[:, :9], None, targets[:, :9])
    second, state = model.log_likelihoods(tokens[:, 9:], state, targets[:, 9:])
    assert_close(
        (torch.cat([first, second], 1), state), model.log_likelihoods(tokens, torch.zeros_like(state), targets)
    )


def test_repeats_exactly_and_accumulates():
    model = model_of()
    batch = batch_for(model)
    once = train(model, batch)
    assert_close(train(model, batch), once, rtol=0, atol=0)
    model.zero_grad()
    loss = 3 * model(*batch)[0]
    loss.backward(retain_graph=True)
    assert_close(model.embedding.grad, once["embedding"], rtol=0, atol=0)
    loss.backward()
    assert_close(model.embedding.grad, 2 * once["embedding"])


def test_frozen_embeddings():
    model = model_of()
    batch = batch_for(model)
    expected = train(model, batch) | {"embedding": None}
    model.embedding.requires_grad_(False)
    assert_close(train(model, batch), expected)


def test_a_broken_weight_shows_in_the_loss():
    model = model_of()
    model.embedding.data[-1, 0] = torch.nan
    assert model(*batch_for(model))[0].isnan()
    assert model.log_likelihoods(*batch_for(model))[0][1:].isnan().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [32, cross_entropy.WIDE])
@pytest.mark.parametrize("streams", [4, 30])
def test_low_precision(device, dtype, width, streams, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_TILE", 1)
    monkeypatch.setattr(cross_entropy, "GPU_TILE", 1)
    model = model_of(width=width, layers=1)
    batch = batch_for(model, streams)
    expected = train(model, batch)
    model, batch = copy.deepcopy(model).to(device), [tensor.to(device) for tensor in batch]
    with torch.no_grad(), torch.autocast(device, dtype):
        assert_close(model(*batch)[0].cpu(), expected["loss"], rtol=2e-4, atol=0)
    for found in (train(model, batch, autocast=dtype), train(copy.deepcopy(model).to(dtype), batch)):
        assert found["loss"].dtype == found["state"].dtype == torch.float32
        assert_close(found["loss"].cpu(), expected["loss"], rtol=2e-4, atol=0)
        assert_near(found, expected, 0.03)


class Watch(TorchDispatchMode):
    largest = products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.products += "mm" in function.__name__
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("training", [True, False])
def test_never_holds_all_logits(training):
    model = model_of(33_278)
    batch = batch_for(model, 16, 35)
    with torch.set_grad_enabled(training), Watch() as watch:
        model(*batch)
    assert watch.products and watch.largest < 16 * 35 * 33_278 / (4 if training else 16)


@pytest.mark.parametrize("change", ["recompute", "compile blocks", "compile"])
def test_recomputed_or_compiled_with_dropout(change):
    model = model_of(dropout=0.3)
    batch = batch_for(model)
    torch.manual_seed(2)
    expected = train(model, batch)
    if change == "recompute":
        recompute_blocks(model)
    elif change == "compile blocks":
        compile_blocks(model, {"backend": "aot_eager"})
    else:
        model.compile(backend="aot_eager")
    torch.manual_seed(2)
    assert_near(train(model, batch), expected, 1e-5)


def test_dropout_acts_in_training_only():
    model, without = model_of(dropout=0.5), model_of()
    batch = batch_for(model)
    assert model(*batch)[0] != without(*batch)[0]
    assert model.eval()(*batch)[0] == without(*batch)[0]


@pytest.mark.gpu
def test_cuda_matches_the_cpu_without_synchronising(monkeypatch):
    monkeypatch.setattr(cross_entropy, "GPU_TILE", 2**19)
    model = model_of()
    batch = batch_for(model, 8, 35)
    expected = train(model, batch) | {"scores": model.log_likelihoods(*batch)[0]}
    model, batch = copy.deepcopy(model).cuda(), [tensor.cuda() for tensor in batch]
    train(model, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = train(model, batch) | {"scores": model.log_likelihoods(*batch)[0]}
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(found, expected, 5e-3)  # cuDNN uses TF32


@pytest.mark.parametrize(
    "name, value",
    [("width", 0), ("width", 2.5), ("layers", True), ("dropout", 1), ("dropout", "0"), ("fused_output", "no")],
)
def test_refuses_bad_options(name, value):
    with pytest.raises(ShardwiseError, match=f"model.{name} must be"):
        LSTMConfig(**{name: value})


def test_refuses_bad_inputs():
    model = model_of()
    tokens, state, targets = batch_for(model)
    for batch in [
        (tokens[0], None, None),
        (tokens[:, :0], None, None),
        (tokens, state[:2]),
        (tokens, state, targets.T),
    ]:
        with pytest.raises(ShardwiseError, match="must be"):
            model(*batch)
    for target in (-1, WORDS):
        for call in (model, model.log_likelihoods):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                call(tokens, state, torch.full_like(targets, target))
