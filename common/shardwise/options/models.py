"""The `--model.*` options of each recipe. TFNO's have neuraloperator's names, and GraphCast's have DeepMind's."""

import math
from dataclasses import dataclass, field
from typing import Literal

from shardwise.options.checks import Section, are_counts, is_amount, is_count
from shardwise.utils.files import expand_home

# Each level of GraphCast's mesh has four times the edges. This has 5 million, 30 km long, as a 0.25-degree grid.
MAX_MESH_SIZE = 8
# The edges from grid to mesh grow with its square. At this radius a grid node has about 60.
MAX_RADIUS_FRACTION = 4.0

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt")
_LARGEST_SMALL_IMAGE = 64


class _ModelOptions(Section):
    _prefix = "model"


@dataclass
class TFNOConfig(_ModelOptions):
    """Size and shape of a Fourier neural operator."""

    n_modes: list[int] = field(default_factory=lambda: [16, 16])
    """Fourier modes kept along each axis of the grid: one, two or three numbers."""
    hidden_channels: int = 32
    """Width of the Fourier layers."""
    n_layers: int = 4
    """Number of Fourier layers."""
    lifting_channel_ratio: float = 2
    """Width of the lifting MLP over hidden_channels; 0 makes the lifting linear."""
    projection_channel_ratio: float = 2
    """Width of the projection MLP over hidden_channels."""
    channel_mlp_expansion: float = 0.5
    """Width of each Fourier layer's MLP over hidden_channels."""
    channel_mlp_dropout: float = 0.0
    """Dropout probability in each Fourier layer's MLP."""
    factorization: str | None = "tucker"
    """Form of the spectral weights: tucker, or dense (also null) for a plain FNO."""
    rank: float = 0.42
    """Size of the Tucker form as a fraction of the dense weights."""
    domain_padding: float | list[float] | None = None
    """Zeros added at both ends of each axis, as a fraction of its length: one number, or one for each axis."""
    frequency_shift: Literal["never", "always", "odd_grids"] | None = field(default=None, metadata={"inherited": True})
    """For weights that learnt neuraloperator 2.0.0's shift on odd grids. Unset: as in the stored run, or else never."""

    def __post_init__(self) -> None:
        self._require("n_modes", are_counts(self.n_modes, 1, 2, 3), "one to three positive integers, such as [16, 16]")
        self.n_modes = list(self.n_modes)
        self._require_counts("hidden_channels", "n_layers")
        for name in ("lifting_channel_ratio", "projection_channel_ratio", "channel_mlp_expansion"):
            self._require(name, is_amount(getattr(self, name)), "a number that is not negative")
        leaves_a_channel = f"large enough to leave one channel at model.hidden_channels={self.hidden_channels}"
        self._require("projection_channel_ratio", self.projection_channels >= 1, leaves_a_channel)
        self._require("channel_mlp_expansion", self.mlp_channels >= 1, leaves_a_channel)
        self._require_probabilities("channel_mlp_dropout")

        factorization = "dense" if self.factorization is None else str(self.factorization).lower()
        self._require("factorization", factorization in ("tucker", "dense"), "tucker or dense")
        self.factorization = factorization
        self._require("rank", is_amount(self.rank) and 0 < self.rank <= 1, "a fraction up to 1, such as 0.42")
        self.rank = float(self.rank)  # TensorLy would read an integer as the rank of every axis

        self._require(
            "domain_padding",
            len(self.padding_fractions) == len(self.n_modes) and all(map(is_amount, self.padding_fractions)),
            f"a fraction that is not negative, or {len(self.n_modes)} of them to match model.n_modes",
        )
        shifts = (None, "never", "always", "odd_grids")
        self._require("frequency_shift", self.frequency_shift in shifts, "never, always or odd_grids")

    # The widths are rounded as neuraloperator rounds them.
    @property
    def lifting_channels(self) -> int:
        return int(self.lifting_channel_ratio * self.hidden_channels)

    @property
    def projection_channels(self) -> int:
        return int(self.projection_channel_ratio * self.hidden_channels)

    @property
    def mlp_channels(self) -> int:
        return round(self.channel_mlp_expansion * self.hidden_channels)

    @property
    def stored_modes(self) -> tuple[int, ...]:
        """Modes that have weights, by axis. A real field's spectrum is symmetric, so the last axis holds half."""
        return (*self.n_modes[:-1], self.n_modes[-1] // 2 + 1)

    @property
    def padding_fractions(self) -> list[float]:
        if isinstance(self.domain_padding, list | tuple):
            return list(self.domain_padding)
        return [self.domain_padding or 0.0] * len(self.n_modes)


@dataclass
class GraphCastConfig(_ModelOptions):
    """GraphCast's size. The published models have width 512, 16 steps, and mesh 5 (1 degree) or 6 (0.25 degrees)."""

    latent_size: int = 64
    """Width of every node, edge and hidden layer; at least 2."""
    gnn_msg_steps: int = 4
    """Message-passing steps on the mesh; at least 1."""
    mesh_size: int = 3
    """Times the icosahedron is refined, from 0 to 8. The mesh has 10 * 4**mesh_size + 2 nodes."""
    hidden_layers: int = 1
    """Hidden layers in each MLP; at least 1."""
    radius_query_fraction_edge_length: float = 0.6
    """A grid node sends to the mesh nodes within this many of the finest mesh's longest edge; above 0, at most 4."""
    mesh2grid_edge_normalization_factor: float | None = None
    """What the features of the edges from mesh to grid are divided by. Unset: the longest of those edges."""

    def __post_init__(self) -> None:
        self._require_range("latent_size", 2)
        self._require_range("gnn_msg_steps", 1)
        self._require_range("hidden_layers", 1)
        self._require_range("mesh_size", 0, MAX_MESH_SIZE)
        radius, factor = self.radius_query_fraction_edge_length, self.mesh2grid_edge_normalization_factor
        expected = f"above 0 and at most {MAX_RADIUS_FRACTION:g}"
        self._require("radius_query_fraction_edge_length", 0 < radius <= MAX_RADIUS_FRACTION, expected)
        is_factor = factor is None or 0 < factor < math.inf
        self._require("mesh2grid_edge_normalization_factor", is_factor, "above 0 or unset")


@dataclass
class LSTMConfig(_ModelOptions):
    """Size of an LSTM language model."""

    width: int = 32
    """Width of the embeddings and of every LSTM layer."""
    layers: int = 2
    """Number of LSTM layers."""
    dropout: float = 0.0
    """Dropout probability on the embeddings and after each LSTM layer."""
    fused_output: bool = True
    """Compute the loss and its gradients in tiles. False holds all logits, for log_softmax and nll_loss."""

    def __post_init__(self) -> None:
        self._require_counts("width", "layers")
        self._require_probabilities("dropout")
        self._require("fused_output", isinstance(self.fused_output, bool), "true or false")


@dataclass
class MNISTConfig(_ModelOptions):
    """Size of the MNIST network."""

    channels: list[int] = field(default_factory=lambda: [32, 64])
    """Output channels of the two convolutions."""
    hidden: int = 128
    """Width of the hidden linear layer."""
    conv_dropout: float = 0.25
    """Dropout probability after the max-pool."""
    linear_dropout: float = 0.5
    """Dropout probability after the hidden linear layer."""

    def __post_init__(self) -> None:
        self._require("channels", are_counts(self.channels, 2), "two positive integers")
        self._require_counts("hidden")
        self._require_probabilities("conv_dropout", "linear_dropout")


@dataclass
class ResNetConfig(_ModelOptions):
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
        self._require("layers", self.layers is None or are_counts(self.layers, 4), "four positive integers or null")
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
        """Return whether images of this many pixels a side get the small stem."""
        return self.stem == "small" or (self.stem == "auto" and size <= _LARGEST_SMALL_IMAGE and not self.weights)
