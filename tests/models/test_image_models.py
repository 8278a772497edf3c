"""The image models against their plain forms, and BatchNorm over ranks against one process."""

import copy
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from shardwise import ShardwiseError
from shardwise.accelerator.blocks import compile_blocks, find_blocks, recompute_blocks
from shardwise.distributed import traffic
from shardwise.distributed.batchnorm import patch_local_batchnorm, synchronise_batchnorm
from shardwise.kernels.winograd import WinogradConv2d
from shardwise.models.mnist import MNISTConfig, MNISTNet
from shardwise.models.resnet import ResNetConfig, build_classifier
from shardwise.utils.clock import PhaseClock

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY = {"name": "resnet18", "layers": [1, 1, 1, 1], "width": 4, "zero_init_residual": False}


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(WinogradConv2d, "pays_for", lambda layer, x: True)


def images(*shape, **options):
    return torch.randn(shape, **options).contiguous(memory_format=torch.channels_last)


def tiny(classes=3, load_weights=True, **changes):
    return build_classifier(ResNetConfig(**TINY | changes), classes, 32, load_weights=load_weights)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_step(model, plain, x, tolerance):
    """Errors count against a tensor's norm, as rounding can flip a single ReLU."""
    results = []
    for network, batch in ((model, x), (plain, x.contiguous())):
        logits = network(batch)
        F.cross_entropy(logits, torch.arange(len(x), device=x.device) % logits.shape[1]).backward()
        results.append({"logits": logits} | gradients(network) | dict(network.named_buffers()))
    assert results[0].keys() == results[1].keys()
    for name, expected in results[1].items():
        assert (results[0][name] - expected).double().norm() <= tolerance * (expected.double().norm() + 0.1), name
    assert all(p.is_contiguous() and p.grad.is_contiguous() for p in model.parameters())


# The MNIST network


def plain_mnist():
    layers = OrderedDict(conv1=nn.Conv2d(1, 32, 3), bn1=nn.BatchNorm2d(32), relu1=nn.ReLU())
    layers.update(conv2=nn.Conv2d(32, 64, 3), bn2=nn.BatchNorm2d(64), relu2=nn.ReLU(), pool=nn.MaxPool2d(2))
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(9216, 128), relu3=nn.ReLU(), fc2=nn.Linear(128, 10))
    return nn.Sequential(layers)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-3)])
def test_the_mnist_network_is_the_plain_one(device, dtype, tolerance, always_winograd):
    model, plain = MNISTNet(MNISTConfig(conv_dropout=0, linear_dropout=0), 10), plain_mnist()
    nn.init.normal_(model.bn2.weight)  # both signs
    plain.load_state_dict(model.state_dict())
    x = images(9, 1, 28, 28, device=device, dtype=dtype)
    assert_same_step(model.to(device, dtype), plain.to(device, dtype), x, tolerance)
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))


def test_the_mnist_network_refuses_other_images():
    with pytest.raises(ShardwiseError, match="1x28x28"):
        MNISTNet(MNISTConfig([2, 2], 4), 10)(images(2, 3, 28, 28))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (MNISTConfig, {"channels": [8]}),
        (MNISTConfig, {"hidden": 0}),
        (MNISTConfig, {"conv_dropout": 1}),
        (ResNetConfig, {"layers": [1, 1, 0, 1]}),
        (ResNetConfig, {"width": -1}),
        (ResNetConfig, {"weights": ""}),
        (ResNetConfig, {"stem": "small", "name": "vgg11"}),
        (ResNetConfig, {"width": 8, "name": "vgg11"}),
    ],
)
def test_a_bad_option_is_named(config, options):
    with pytest.raises(ShardwiseError, match=f"model.{next(iter(options))} must be"):
        config(**options)


# Classifiers


@pytest.mark.parametrize("device", DEVICES)
def test_a_resnet_is_torchvisions(device, always_winograd):
    model = build_classifier(ResNetConfig(layers=[1, 1, 1, 1], zero_init_residual=False, stem="standard"), 5, 64).to(
        device
    )
    plain = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1], 5).to(device)
    plain.load_state_dict(model.state_dict())
    assert isinstance(model.layer1[0].conv2, WinogradConv2d)
    assert len(find_blocks(model)) == 4
    assert_same_step(model, plain, images(4, 3, 64, 64, device=device), 2e-2)


def test_gradients_stay_channels_last():
    """BatchNorm is what a wrong layout slows. The pool's own gradient may be a broadcast, which has no layout."""

    def layouts(inputs):
        model, seen = tiny(), []

        def watch(layer, inputs, output):
            output.register_hook(lambda grad: seen.append(grad.is_contiguous(memory_format=torch.channels_last)))

        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_hook(watch)
        model(inputs).sum().backward()
        return seen

    assert layouts(images(2, 3, 32, 32)) == [True] * 12
    assert not all(layouts(torch.randn(2, 3, 32, 32)))


@pytest.mark.parametrize(
    ("size", "options", "kernel"),
    [(64, {}, 3), (65, {}, 7), (32, {"weights": "x.pt"}, 7), (32, {"stem": "standard"}, 7), (96, {"stem": "small"}, 3)],
)
def test_the_stem_suits_the_images(size, options, kernel):
    model = build_classifier(ResNetConfig(**TINY | options), 3, size, load_weights=False)
    assert model.conv1.weight.shape == (4, 3, kernel, kernel)
    assert isinstance(model.maxpool, nn.Identity) == (kernel == 3)


def test_residual_branches_start_at_zero():
    assert not tiny(zero_init_residual=True).layer2[0].bn2.weight.any()


@pytest.mark.parametrize(
    "options", [{"name": "squeezenet1_1"}, {"name": "googlenet"}, TINY | {"name": "resnext50_32x4d", "width": 16}]
)
def test_other_classifiers_give_logits_and_have_blocks(options):
    model = build_classifier(ResNetConfig(**options), 7, 32)
    assert model.training
    assert model(images(2, 3, 32, 32)).shape == (2, 7)
    assert len(find_blocks(model)) > 1


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("resnet5", 32, "Did you mean resnet50"), ("squeezenet1_1", 8, "8x8.*224"), ("vit_b_16", 30, "30x30.*patch")],
)
def test_a_classifier_that_cannot_be_built_says_why(name, size, message):
    with pytest.raises(ShardwiseError, match=message):
        build_classifier(ResNetConfig(name), 10, size)


@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_weights_load_but_for_another_head(tmp_path, classes, file):
    given = tiny(stem="standard").state_dict()
    save_file(given, tmp_path / "w.safetensors")
    old = {f"module.{key}": value for key, value in given.items() if "num_batches" not in key}
    torch.save({"state_dict": old, "epoch": 3}, tmp_path / "w.pth")
    for key, value in tiny(classes, weights=str(tmp_path / file)).state_dict().items():
        assert torch.equal(value, given[key]) == (classes == 3 or not key.startswith("fc.")), key


def test_unusable_weights_are_refused(tmp_path):
    torch.save(tiny().state_dict(), tmp_path / "stem.pt")
    torch.save(tiny(stem="standard", layers=[2, 1, 1, 1]).state_dict(), tmp_path / "deeper.pt")
    torch.save(nn.Linear(1, 1), tmp_path / "module.pt")
    torch.save([torch.ones(1)], tmp_path / "list.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"cut")
    messages = {
        "stem.pt": r"another shape: conv1\.weight",
        "deeper.pt": r"Not in the model: layer1\.1\.",
        "module.pt": "objects other than tensors",
        "list.pt": "no state dict",
        "cut.safetensors": "Cannot read",
        "absent.pt": "no such file",
        "IMAGENET": "IMAGENET1K_V1",
    }
    for name, message in messages.items():
        with pytest.raises(ShardwiseError, match=message):
            tiny(weights=str(tmp_path / name))


def test_published_weights_download_or_say_what_to_fetch(monkeypatch):
    given = tiny(1000, stem="standard").state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda url, **options: given)
    assert torch.equal(tiny(weights="DEFAULT").conv1.weight, given["conv1.weight"])

    def offline(url, **options):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", offline)
    with pytest.raises(ShardwiseError, match=r"no route.*\nFetch https://\S+resnet18\S+ .*--model\.weights"):
        tiny(weights="IMAGENET1K_V1")


# BatchNorm over ranks


@pytest.fixture
def on_ranks(monkeypatch):
    """Runs forward and backward on a copy of a layer for each part of a batch, with threads for ranks."""

    def run(layer, parts, grads, counted):
        barrier, offered = threading.Barrier(len(parts), timeout=20), {}

        def all_reduce(tensor):
            offered[threading.get_ident()] = tensor.clone()
            barrier.wait()
            tensor.copy_(sum(offered.values()))
            barrier.wait()

        def rank(x, grad, counts):
            own, x = copy.deepcopy(layer), x.clone().requires_grad_()
            synchronise_batchnorm(own, lambda: counts, PhaseClock(x.device))
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's one autograd thread cannot be every rank
                y = own(x)
                y.backward(grad)
            return own, y, x.grad

        monkeypatch.setattr(traffic, "all_reduce", all_reduce)
        with ThreadPoolExecutor(len(parts)) as pool:
            return list(zip(*pool.map(rank, parts, grads, counted), strict=True))

    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.BatchNorm2d, (5, 3), {}),
        (nn.BatchNorm2d, (5, 3), {"momentum": None}),
        (nn.BatchNorm2d, (1, 1), {"affine": False}),
        (nn.BatchNorm1d, (), {"track_running_stats": False}),
        (nn.BatchNorm3d, (2, 3, 2), {}),
    ],
)
def test_unequal_ranks_and_a_stand_in_give_one_process(on_ranks, device, kind, shape, options):
    layer = kind(4, **options).to(device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    x, grad = torch.randn(2, 7, *shape, 4, device=device).movedim(-1, 2)
    layer(x * 2 + 1)
    sizes = [5, 1, 1]
    layers, ys, grads = on_ranks(layer, x.split(sizes), grad.contiguous().split(sizes), [True, True, False])

    whole = x[:6].clone().requires_grad_()
    expected = layer(whole)
    expected.backward(grad[:6])
    torch.testing.assert_close((torch.cat(ys[:2]), torch.cat(grads[:2])), (expected, whole.grad))
    assert not grads[2].any()
    for name, expected_grad in gradients(layer).items():
        torch.testing.assert_close(sum(gradients(own)[name] for own in layers), expected_grad)
    for own in layers:
        torch.testing.assert_close(own.state_dict(), layer.state_dict())
        torch.testing.assert_close(own.eval()(x), layer.eval()(x))


def test_a_large_mean_does_not_swamp_the_variance(on_ranks):
    x = images(6, 2, 4, 4) + 3000
    (layer, _), _, _ = on_ranks(nn.BatchNorm2d(2, momentum=1), x.split([4, 2]), x.split([4, 2]), [True, True])
    torch.testing.assert_close(layer.running_var, x.double().var((0, 2, 3)).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("counted", [[True, False], [False, False]])
def test_one_value_or_none_leaves_all_finite(on_ranks, counted):
    parts = torch.randn(2, 1, 3)
    (layer, _), ys, grads = on_ranks(nn.BatchNorm1d(3, momentum=None), parts, parts, counted)
    assert all(tensor.isfinite().all() for tensor in (*ys, *grads, *layer.buffers(), *gradients(layer).values()))
    assert layer.num_batches_tracked == any(counted)
    assert layer.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("synchronised", [True, False])
def test_low_precision_parameters_keep_float32_statistics(device, dtype, synchronised):
    layer, plain = nn.BatchNorm2d(4, device=device), nn.BatchNorm2d(4, device=device)
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    patch_local_batchnorm(layer)
    if synchronised:
        synchronise_batchnorm(layer, lambda: True, PhaseClock(torch.device(device)))
    x, grad = (images(6, 4, 3, 3, device=device, dtype=dtype) for _ in range(2))
    results = []
    for norm, batch in ((layer, x.clone().requires_grad_()), (plain, x.float().requires_grad_())):
        y = norm(batch)
        y.backward(grad.to(y.dtype))
        results.append([t.to(dtype) for t in (y, batch.grad, norm.weight.grad, norm.eval()(batch))])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)
    torch.testing.assert_close(dict(layer.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("synchronised", [True, False])
def test_recomputation_counts_a_batch_once(device, synchronised):
    plain = tiny().to(device)
    plain.layer1[0].bn1.momentum = None
    model = copy.deepcopy(plain)
    if synchronised:
        synchronise_batchnorm(model, lambda: True, PhaseClock(torch.device(device)))
    recompute_blocks(model)
    buffers = list(model.buffers())
    for _ in range(2):
        assert_same_step(model, plain, images(4, 3, 16, 16, device=device), 1e-3)
    assert all(before is after for before, after in zip(buffers, model.buffers(), strict=True))


def test_synchronised_blocks_compile():
    plain = nn.Sequential(WinogradConv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten())
    model = copy.deepcopy(plain)
    synchronise_batchnorm(model, lambda: True, PhaseClock(torch.device("cpu")))
    compile_blocks(model, {"backend": "aot_eager"})
    assert_same_step(model, plain, images(4, 3, 5, 5), 1e-4)


def test_a_batchnorm_that_does_more_is_refused():
    class WithReLU(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(ShardwiseError, match="WithReLU"):
        synchronise_batchnorm(nn.Sequential(WithReLU(2)), lambda: True, PhaseClock(torch.device("cpu")))
