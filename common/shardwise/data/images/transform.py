"""Turn a batch of uint8 images into a model's input, on the device: augment, normalise and resize it."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed

MAX_SIZE = 2048
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64)  # SplitMix64's, as int64


@dataclass(frozen=True)
class ImageFormat:
    """The images that a model expects. A run stores this, so that `predict` prepares them as training did."""

    channels: int
    """1 for grey, 3 for RGB."""
    size: int
    """The side of the square that the model sees."""
    mean: tuple[float, ...]
    """Of pixels from 0 to 1: one number, or one for each channel. So is `std`."""
    std: tuple[float, ...]
    whites: dict[str, float] = field(default_factory=dict, compare=False)
    """The value that is white in "integer" and "float" images of more than 8 bits. `load_images` fills this in."""

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ShardwiseError(f"Images must have 1 or 3 channels, not {self.channels}.")
        if not 1 <= self.size <= MAX_SIZE:
            raise ShardwiseError(f"The image size must be from 1 to {MAX_SIZE:,}, not {self.size:,}.")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise ShardwiseError(f"The images' {name} must be one finite number, or one a channel, not {values}.")
        if min(self.std) <= 0:
            raise ShardwiseError(f"The images' std must be above 0, not {self.std}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the format as JSON values."""
        values = {"channels": self.channels, "size": self.size, "mean": list(self.mean), "std": list(self.std)}
        return values | {"whites": dict(self.whites)} if self.whites else values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Rebuild a format from the result of `to_dict`."""
        whites = dict(values.get("whites", {}))
        return cls(values["channels"], values["size"], tuple(values["mean"]), tuple(values["std"]), whites)


class Transform:
    """Turns uint8 [N,C,H,W] into normalised float32 [N,C,size,size] on the device, channels last.

    `crop_padding` and `cutout` count pixels of the images as they come, before any resizing. The padding is a
    reflection, and the cutout a square of the mean colour.
    """

    def __init__(
        self,
        format: ImageFormat,
        device: torch.device | str,
        seed: int = 0,
        crop_padding: int = 0,
        flip: bool = False,
        cutout: int = 0,
    ) -> None:
        for name, value in (("crop_padding", crop_padding), ("cutout", cutout)):
            if not 0 <= value <= format.size:
                raise ShardwiseError(f"{name} must be from 0 to the image size, {format.size}, not {value}.")
        self._format, self._device, self._seed = format, torch.device(device), seed
        self._augments = bool(crop_padding or flip or cutout)
        self._scale_and_shift = lru_cache(maxsize=8)(self._make_scale_and_shift)
        self._augmentation = lru_cache(maxsize=8)(
            lambda height, width: Augmentation(height, width, crop_padding, flip, cutout, self._device)
        )

    def __call__(self, images: Tensor) -> Tensor:
        return self._resized(self._normalised(self._on_device(images)))

    def augmented(self, images: Tensor, numbers: Tensor, epoch: int) -> Tensor:
        """Augment and transform a batch. An image's result depends only on the seed, epoch and its number."""
        if not self._augments:
            return self(images)
        augmentation = self._augmentation(*images.shape[2:])
        choices = augmentation.choose(self._on_device(numbers), derive_seed("augmentation", self._seed, epoch))
        inputs = self._normalised(augmentation.move(self._on_device(images), choices))
        augmentation.cut(inputs, choices)
        return self._resized(inputs)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=tensor.is_cpu)

    def _normalised(self, images: Tensor) -> Tensor:
        """Convert and normalise. This commutes with resizing, and comes first while the images are small."""
        scale, shift = self._scale_and_shift(*images.shape[2:])
        shape = (len(images), *scale.shape[1:])
        inputs = torch.empty(shape, dtype=torch.float32, device=self._device, memory_format=torch.channels_last)
        return inputs.copy_(images).mul_(scale).add_(shift)

    def _make_scale_and_shift(self, height: int, width: int) -> tuple[Tensor, ...]:
        """Return both as whole images, since a CPU does not vectorise a broadcast along three channels."""
        mean, std = torch.tensor(self._format.mean), torch.tensor(self._format.std)
        return tuple(
            values.expand(1, height, width, self._format.channels).contiguous().permute(0, 3, 1, 2).to(self._device)
            for values in (1 / (255 * std), -mean / std)
        )

    def _resized(self, inputs: Tensor) -> Tensor:
        size, channels = self._format.size, self._format.channels
        if inputs.shape[2:] != (size, size):
            inputs = interpolate(inputs, (size, size), mode="bilinear", antialias=max(inputs.shape[2:]) > size)
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        # One channel is contiguous in both layouts, and convolutions tell which is meant from the strides alone.
        return inputs.as_strided(inputs.shape, (size * size * channels, 1, size * channels, channels))


class Augmentation:
    """Random crops, flips and cutouts for batches of one shape, by table look-ups that stay on the device."""

    def __init__(self, height: int, width: int, padding: int, flip: bool, cutout: int, device: torch.device) -> None:
        self._moves, self._cuts = bool(padding or flip), bool(cutout)
        self._rows = (_windows(height, padding) * width)[:, :, None].to(device)
        columns = _windows(width, padding)
        self._columns = (torch.cat([columns, columns.flip(1)]) if flip else columns)[:, None].to(device)
        self._cut_rows = _spans(height, cutout)[:, None, :, None].to(device)
        self._cut_columns = _spans(width, cutout)[:, None, None].to(device)
        options = [len(self._rows), len(self._columns), height, width]
        self._options = torch.tensor(options, device=device)[:, None]
        self._place_values = torch.tensor([1, *accumulate(options[:-1], mul)], device=device)[:, None]
        self._multipliers = [torch.tensor(multiplier, device=device) for multiplier in _MULTIPLIERS]

    def choose(self, numbers: Tensor, key: int) -> tuple[Tensor, ...]:
        """Hash each sample's number into its crop's top, its left with the flip, and its cutout's centre."""
        mixed = numbers ^ key  # the products below wrap around
        for multiplier in self._multipliers:
            mixed *= multiplier
            mixed += mixed >> 32
        return (mixed // self._place_values % self._options).unbind()

    def move(self, images: Tensor, choices: tuple[Tensor, ...]) -> Tensor:
        """Pad, crop and flip in one pass."""
        if not self._moves:
            return images
        places = self._rows.index_select(0, choices[0]) + self._columns.index_select(0, choices[1])
        pixels = images.flatten(2)
        return pixels.gather(2, places.flatten(1)[:, None].expand_as(pixels)).view(images.shape)

    def cut(self, images: Tensor, choices: tuple[Tensor, ...]) -> None:
        """Zero a square in place. Its centre is any pixel, so it may overhang the edge."""
        if self._cuts:
            rows, columns = self._cut_rows.index_select(0, choices[2]), self._cut_columns.index_select(0, choices[3])
            images.masked_fill_(rows & columns, 0)


def _windows(length: int, padding: int) -> Tensor:
    """Return, for each shift, the indices of the pixels that it shows. Those beyond an edge are reflected."""
    period = max(2 * length - 2, 1)
    places = (torch.arange(-padding, padding + 1)[:, None] + torch.arange(length)) % period
    return torch.minimum(places, period - places)


def _spans(length: int, side: int) -> Tensor:
    """Return, for each centre, a mask of the pixels that a span of `side` covers."""
    offsets = torch.arange(length) - torch.arange(length)[:, None] + side // 2
    return (offsets >= 0) & (offsets < side)
