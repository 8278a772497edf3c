"""torchvision's image classifiers by name, with ResNets of any depth and width, from given or random weights."""

import pickle
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import ResNet, get_model, get_model_weights

from shardwise.errors import ShardwiseError
from shardwise.kernels.image_layers import use_fast_layers
from shardwise.options.models import WEIGHT_SUFFIXES, ResNetConfig

__all__ = ["ResNetConfig", "build_classifier"]

_BLOCKS = {
    *("BasicBlock", "Bottleneck", "ResBottleneckBlock", "_DenseBlock", "CNBlock", "Fire"),
    *("InvertedResidual", "_InvertedResidual", "MBConv", "FusedMBConv"),
    *("Inception", "InceptionA", "InceptionB", "InceptionC", "InceptionD", "InceptionE"),
    *("EncoderBlock", "SwinTransformerBlock", "SwinTransformerBlockV2", "PartitionAttentionLayer"),
}
_STOCK_WIDTH = 64
_STEMS_BY_KERNEL = {(3, 3): "small", (7, 7): "standard"}
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
# The published DenseNets date from when a module's name could hold a dot.
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")


def build_classifier(config: ResNetConfig, classes: int, size: int, *, load_weights: bool = True) -> nn.Module:
    """Build a model from RGB images of `size` pixels a side to logits, with torchvision's parameter names.

    With `load_weights` false it has the same shape, and `config.weights` is not read.
    """
    _check_name(config.name)
    model = SizedResNet(config, classes, size) if config.is_resnet else _build_other(config.name, classes, size)
    use_fast_layers(model)
    # AlexNet and VGG have no blocks, only their features and their classifier.
    model._no_split_modules = sorted(_BLOCKS & {type(module).__name__ for module in model.modules()}) or ["Sequential"]
    if config.weights and load_weights:
        _load_given_weights(model, config.name, config.weights)
    return model


def _check_name(name: str) -> None:
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        near = get_close_matches(name.lower(), names, n=4)
        advice = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(names)}."
        raise ShardwiseError(f"model.name is {name!r}, and torchvision has no such classifier. {advice}")


def _build_other(name: str, classes: int, size: int) -> Any:
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}  # auxiliary heads would need a loss of their own
    elif name.startswith("vit_"):
        options = {"image_size": size}
    elif name.startswith("maxvit_"):
        options = {"input_size": (size, size)}
    try:
        model = torchvision.models.get_model(name, num_classes=classes, **options)
        # torchvision records no reliable limits, so the only way to know is to try.
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        usual = torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        raise ShardwiseError(
            f"{name} cannot take images of {size}x{size} pixels: {str(error).rstrip('.')}. "
            f"Resize them to {usual}, or choose a ResNet, which takes any size."
        ) from error
    return model.train()


class SizedResNet(ResNet):
    """A ResNet, ResNeXt or Wide ResNet, with a choice of depth, width and stem."""

    def __init__(self, config: ResNetConfig, classes: int, size: int) -> None:
        with torch.device("meta"):
            named = get_model(config.name)
        stages = (named.layer1, named.layer2, named.layer3, named.layer4)
        block = type(named.layer1[0])
        self._width = width = config.width or _STOCK_WIDTH
        if width * named.base_width < _STOCK_WIDTH:
            raise ShardwiseError(f"model.width must be at least {_STOCK_WIDTH // named.base_width} for {config.name}.")
        layers = config.layers or [len(stage) for stage in stages]
        super().__init__(block, layers, classes, config.zero_init_residual, named.groups, named.base_width)

        if config.has_small_stem(size):
            self.conv1, self.maxpool = _stem(width, kernel=3, stride=1), nn.Identity()
        elif width != _STOCK_WIDTH:
            self.conv1 = _stem(width, kernel=7, stride=2)
        if width != _STOCK_WIDTH:
            self.bn1, self.fc = nn.BatchNorm2d(width), nn.Linear(self.inplanes, classes)

    def advice_on(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """Say what would make weights of these shapes fit. Images and classes shape a model, as well as options."""
        advice = []
        kernel = tuple(shapes.get("conv1.weight", ())[2:])
        if kernel != self.conv1.kernel_size and kernel in _STEMS_BY_KERNEL:
            advice.append(f"These weights need --model.stem {_STEMS_BY_KERNEL[kernel]}.")
        if "fc.bias" in shapes and tuple(shapes["fc.bias"]) != (self.fc.out_features,):
            advice.append("For another number of classes, give the weights' file as --model.weights.")
        return advice

    def _make_layer(self, block: type, planes: int, *args: Any, **kwargs: Any) -> nn.Sequential:
        if planes == _STOCK_WIDTH:  # the first stage, which reads the stem
            self.inplanes = self._width
        return super()._make_layer(block, planes * self._width // _STOCK_WIDTH, *args, **kwargs)


def _stem(width: int, kernel: int, stride: int) -> nn.Conv2d:
    convolution = nn.Conv2d(3, width, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


def _load_given_weights(model: nn.Module, name: str, source: str) -> None:
    """Load all of `source` into the classifier called `name`, except a head for another number of classes."""
    stored = _read(Path(source).expanduser()) if source.lower().endswith(WEIGHT_SUFFIXES) else _download(name, source)
    given, state = _tensors(stored, source), model.state_dict()
    head = [key for key, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
    for key, own in state.items():
        if key.endswith("num_batches_tracked"):  # older files have none
            given.setdefault(key, own)
        elif key.startswith(f"{head}.") and key in given and given[key].shape[1:] == own.shape[1:]:
            given[key] = given[key] if given[key].shape == own.shape else own
    advice = model.advice_on({key: given[key].shape for key in given}) if isinstance(model, SizedResNet) else []
    _check_fit(given, state, f"The weights {source} do not fit this {name}", advice)
    state.update(given)  # keeps the version notes that some models ask for
    model.load_state_dict(state)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ShardwiseError(f"model.weights is {path}, but there is no such file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ShardwiseError(
            f"{path} is damaged, or holds objects other than tensors, which could run code as they load. "
            "Save it with torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:  # a damaged file can fail in any way
        raise ShardwiseError(f"Cannot read the weights in {path}: {error or type(error).__name__}") from error


def _download(name: str, source: str) -> Any:
    published = get_model_weights(name).__members__
    if source not in published:
        raise ShardwiseError(
            f"model.weights is {source!r}. Give a file that ends in {', '.join(WEIGHT_SUFFIXES)}, "
            f"or one of torchvision's names for {name}: {', '.join(published)}."
        )
    try:
        return published[source].get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:
        url = published[source].url
        raise ShardwiseError(
            f"Could not download the {source} weights of {name}: {error}\n"
            f"Fetch {url} on another machine, and pass --model.weights path/to/{url.rpartition('/')[2]}."
        ) from error


def _tensors(stored: Any, source: str) -> dict[str, Tensor]:
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in _WRAPPERS if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise ShardwiseError(f"{source} holds no state dict: names with a tensor each, alone or under 'state_dict'.")
    renamed = {_OLD_DENSENET_NAME.sub(r"\1\2", _WRAPPER_PREFIX.sub("", str(key))): stored[key] for key in stored}
    return {key: tensor for key, tensor in renamed.items() if not key.startswith(_AUXILIARY_HEADS)}


def _check_fit(given: Mapping[str, Tensor], state: Mapping[str, Tensor], complaint: str, advice: list[str]) -> None:
    faults = {
        "Missing": [key for key in state if key not in given],
        "Not in the model": [key for key in given if key not in state],
        "Of another shape": [
            f"{key} ({list(given[key].shape)} for the model's {list(own.shape)})"
            for key, own in state.items()
            if key in given and given[key].shape != own.shape
        ],
    }
    lines = [
        f"{fault}: {', '.join(keys[:3])}" + (f" and {len(keys) - 3} more." if len(keys) > 3 else ".")
        for fault, keys in faults.items()
        if keys
    ]
    if lines:
        rule = "model.name, model.layers, model.width and model.stem must be those that they were trained with."
        raise ShardwiseError("\n".join([f"{complaint}.", *lines, rule, *advice]))
