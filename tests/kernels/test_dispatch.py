"""The switch to the plain forms, and that the models leave every such choice to the kernels."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardwise.models
from kernel_checks import assert_same_function, handwritten_steps
from shardwise.kernels import linear, plain_kernels
from shardwise.kernels.dispatch import use_tuned
from shardwise.kernels.winograd import WinogradConv2d
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack
from shardwise.models.lstm import LanguageModel, LSTMConfig
from shardwise.models.mnist import MNISTConfig, MNISTNet
from shardwise.models.tfno import TFNO, TFNOConfig

QUESTIONS = {
    *("is_cpu", "is_cuda", "cuda", "backends", "get_capabilities", "get_num_threads", "use_tuned", "use_tuned_float32"),
    *("is_compiling", "is_tracing", "compiler", "_dynamo", "autocast", "is_autocast_enabled", "is_faster_and_exact"),
}


def questions(source):
    for node in ast.walk(ast.parse(source)):
        name = getattr(node, "attr", None) or getattr(node, "id", None)
        is_comparison = isinstance(node, ast.Compare) and "device" in ast.unparse(node)
        if name in QUESTIONS or is_comparison or (name == "type" and ast.unparse(node).endswith("device.type")):
            yield ast.unparse(node)


def test_no_model_asks_for_the_device_type():
    assert all(any(questions(line)) for line in ("x.is_cpu", "f(x.device.type)", "x.device == other"))
    paths = list(Path(shardwise.models.__file__).parent.rglob("*.py"))
    assert paths
    assert [(path.name, found) for path in paths for found in questions(path.read_bytes())] == []


def tfno():
    return TFNO(TFNOConfig(n_modes=[4, 4], hidden_channels=8, n_layers=2), 1, 1), [torch.randn(2, 1, 8, 8)]


def lstm():
    tokens, targets = torch.randint(5003, (2, 4, 9))
    return LanguageModel(LSTMConfig(), 5003), [tokens, None, targets]


def mnist():
    return MNISTNet(MNISTConfig([4, 8], 16), 10).eval(), [torch.randn(3, 1, 28, 28)]


def graphcast():
    config = GraphCastConfig(latent_size=8, gnn_msg_steps=2, mesh_size=1)
    plans = graphcast_layers(config, np.linspace(-90, 90, 5), np.arange(6) * 60.0, 3, 2)
    return LayerStack(plans, seed=0), [torch.randn(2, 30, 3)]


@pytest.mark.parametrize(
    ("build", "cpu_only", "everywhere"),
    [
        (tfno, {"TiledMLP", "TiledLayer"}, {"AlongAxes", "TuckerProduct"}),
        (lstm, set(), {"FusedLoss"}),
        (mnist, {"Convolve", "Flatten", "Linear"}, set()),
        (graphcast, {"Linear"}, set()),
    ],
)
def test_the_switch_leaves_what_a_gpu_runs_and_the_same_function(build, cpu_only, everywhere, monkeypatch):
    monkeypatch.setattr(WinogradConv2d, "pays_for", lambda layer, x: True)
    monkeypatch.setattr(linear, "is_faster_and_exact", lambda: True)
    monkeypatch.setattr(linear, "SMALLEST_FAST_PRODUCT", 0)
    torch.manual_seed(0)
    model, inputs = build()
    tuned = model(*inputs)
    with plain_kernels():
        plain = model(*inputs)
    if build is lstm:
        tuned, plain = tuned[0], plain[0]
    assert (handwritten_steps(tuned), handwritten_steps(plain)) == (cpu_only | everywhere, everywhere)
    assert_same_function(tuned, plain, list(model.parameters()), 2e-5)


def test_the_switch_nests_and_survives_an_error():
    x = torch.ones(1)
    with pytest.raises(KeyError), plain_kernels():
        with plain_kernels():
            assert not use_tuned(x)
        assert not use_tuned(x)
        raise KeyError
    assert use_tuned(x)


@pytest.mark.parametrize(("value", "said"), [("1", "False"), ("yes", "SHARDWISE_PLAIN_KERNELS is 'yes'")])
def test_the_environment_sets_the_switch(value, said):
    script = "from shardwise.kernels.dispatch import torch, use_tuned; print(use_tuned(torch.ones(1)))"
    environment = os.environ | {"SHARDWISE_PLAIN_KERNELS": value}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert said in result.stdout + result.stderr
