"""Model FLOPs, against counts by hand and against torch's counter on stock models."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from launching import GRAPHCAST, LSTM, MNIST, TFNO, as_a_rank, run_here, summary
from scripts.several import forget_accelerator
from shardwise import Accelerator
from shardwise.compare import compare_runs
from shardwise.kernels import plain_kernels
from shardwise.models.resnet import ResNetConfig, build_classifier
from shardwise.run.summary import ModelFlops
from shardwise.utils.flops import count_flops, on_meta


def count(model, *inputs, trains=True):
    with plain_kernels():
        return count_flops(model, [(on_meta(inputs), {}, trains)])


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(5, 7)

    def forward(self, x):
        return self.function(self.layer, x)


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T @ x


opaque.register_fake(torch.empty_like)


def test_a_layer_costs_a_product_for_its_output_and_one_for_each_gradient():
    layer, x, product = nn.Linear(5, 7), torch.zeros(3, 5), 2 * 3 * 5 * 7
    assert count(layer, x, trains=False) == product
    assert count(layer, x) == 2 * product
    assert count(layer, x.requires_grad_()) == 3 * product
    assert count(Applying(lambda f, x: checkpoint(lambda x: f(x).sin(), x, use_reentrant=False)), x) == 3 * product
    assert count(nn.Linear(5, 7, dtype=torch.cfloat), x.cfloat()) == 4 * 3 * product
    assert layer.weight.grad is None


def test_a_grouped_convolution_costs_its_share():
    image = torch.zeros(1, 8, 6, 6, requires_grad=True)
    assert count(nn.Conv2d(8, 8, 3, groups=4), image) == 3 * 2 * (8 * 4 * 4) * (2 * 3 * 3)


def test_resnet_costs_what_torchvision_s_does():
    with torch.device("meta"):
        ours, stock = (
            build_classifier(ResNetConfig(name="resnet18"), 10, 224),
            torchvision.models.resnet18(num_classes=10),
        )
        images = torch.zeros(2, 3, 224, 224)
    with FlopCounterMode(display=False) as counter:
        stock(images).sum().backward()
    assert count(ours, images) == counter.get_total_flops()


@pytest.mark.parametrize("function", [lambda f, x: f(opaque(x)), lambda f, x: f(x[x.sum(1) > 0])])
def test_what_cannot_be_counted_raises(function):
    with pytest.raises((NotImplementedError, RuntimeError)):
        count(Applying(function), torch.zeros(3, 5))


def per_sample(folder, *command):
    run_here([*command, "--trial_steps", 2, "--output", folder])
    return summary(folder)["model_flops_per_second"] / summary(folder)["samples_per_second"]


@pytest.mark.parametrize("words", [200, 2000])  # the plain output layer, and the fused one
def test_the_lstm_s_summary_counts_its_gates_and_its_output_layer(words, tmp_path):
    window, width, layers = 6, 16, 2
    gates, output = 2 * 4 * width * width, 2 * width * words
    # The state that a window starts from needs no gradient.
    expected = 3 * window * (2 * layers * gates + output) - layers * gates
    flags = ["--data.window", window, "--data.generated_words", words, "--data.generated_tokens", 8000]
    assert per_sample(tmp_path, *LSTM, *flags) == pytest.approx(expected)


def test_micro_batches_change_nothing_in_the_count(tmp_path):
    first, second, hidden, last = 26 * 26 * 8 * 9, 24 * 24 * 16 * 72, 12 * 12 * 16 * 32, 32 * 10
    expected = 2 * (2 * first + 3 * (second + hidden + last))
    assert per_sample(tmp_path, *MNIST, "--micro_batch_size", 24) == pytest.approx(expected)


@pytest.mark.parametrize("recipe", [TFNO, GRAPHCAST], ids=["tfno", "graphcast"])
def test_recomputation_is_not_counted(recipe, tmp_path):
    recomputed = per_sample(tmp_path / "recomputed", *recipe, "--activation_checkpointing", "true")
    assert recomputed == pytest.approx(per_sample(tmp_path / "plain", *recipe))


@pytest.mark.parametrize(("lengths", "expected"), [([4, 4], 4 * 2 * 2 * 5 * 7), ([4, 6], None)])
def test_samples_of_varying_shape_give_no_figure(lengths, expected):
    with as_a_rank():
        forget_accelerator()
        accelerator, model = Accelerator(), nn.Linear(5, 7)
        loader = DataLoader([torch.ones(length, 5) for length in lengths])
        model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
        flops = ModelFlops(accelerator)
        for batch in loader:
            accelerator.train_step(batch, lambda model, batch: model(batch).mean())
        assert flops.per_sample() == expected


def test_compare_shows_the_figure(tmp_path):
    per_sample(tmp_path / "run", *TFNO)
    assert "model TFLOP/s" in compare_runs([tmp_path / "run"])
