"""The classifier's options."""

from dataclasses import dataclass
from typing import Literal

from shardwise.options.checks import ModelOptions, is_count
from shardwise.utils.files import expand_home

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt")
_LARGEST_SMALL_IMAGE = 64


@dataclass
class ResNetConfig(ModelOptions):
    """Which of torchvision's classifiers to train, and from which weights."""

    name: str = "resnet50"
    """Any of torchvision's classifiers, such as resnet18, resnext50_32x4d, convnext_tiny or vit_b_16."""
    stem: Literal["auto", "small", "standard"] = "auto"
    """A ResNet's first layers. Small is a 3x3 convolution with no stride or max-pool; auto takes it for images of up to
    64 pixels, unless weights are given."""
    layers: list[int] | None = None
    """Blocks in each of a ResNet's four stages; null keeps those of the name."""
    width: int | None = None
    """Channels of a ResNet's stem, which every stage scales with; null is torchvision's 64."""
    zero_init_residual: bool = True
    """Start each block of a ResNet as the identity, by zeroing its last BatchNorm's weight."""
    weights: str | None = None
    """Start from a state dict (.safetensors, .pth or .pt) or from torchvision's weights of this name, such as DEFAULT.
    A head for another number of classes is left out."""

    def __post_init__(self) -> None:
        self._require("name", isinstance(self.name, str), "the name of a torchvision classifier")
        self._require("stem", self.stem in ("auto", "small", "standard"), "auto, small or standard")
        if self.layers is not None:
            has_four = isinstance(self.layers, list | tuple) and len(self.layers) == 4
            self._require("layers", has_four and all(map(is_count, self.layers)), "four positive integers or null")
        self._require("width", self.width is None or is_count(self.width), "a positive integer or null")
        self._require("zero_init_residual", isinstance(self.zero_init_residual, bool), "true or false")
        is_named = isinstance(self.weights, str) and self.weights != ""
        self._require("weights", self.weights is None or is_named, "a file, a name such as DEFAULT, or null")
        if self.weights and self.weights.lower().endswith(WEIGHT_SUFFIXES):
            self.weights = str(expand_home(self.weights, "model.weights").absolute())
        if not self.is_resnet:
            reason = f"for {self.name}, which is no ResNet, ResNeXt or Wide ResNet"
            self._require("stem", self.stem != "small", f"auto or standard {reason}")
            self._require("layers", self.layers is None, f"null {reason}")
            self._require("width", self.width is None, f"null {reason}")

    @property
    def is_resnet(self) -> bool:
        return self.name.startswith(("resnet", "resnext", "wide_resnet"))

    def has_small_stem(self, size: int) -> bool:
        return self.stem == "small" or (self.stem == "auto" and size <= _LARGEST_SMALL_IMAGE and not self.weights)
