"""From a batch of uint8 images to a model's input, on the device."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from shardwise.data.images.augmentation import Augmentation
from shardwise.data.images.format import ImageFormat
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed


class Transform:
    """Gives normalised float32 [N,C,size,size], channels last.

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
        """What happens to an image depends on the seed, the epoch and its number alone."""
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
        """Before resizing, with which it commutes: the images are smaller then."""
        scale, shift = self._scale_and_shift(*images.shape[2:])
        shape = (len(images), *scale.shape[1:])
        inputs = torch.empty(shape, dtype=torch.float32, device=self._device, memory_format=torch.channels_last)
        return inputs.copy_(images).mul_(scale).add_(shift)

    def _make_scale_and_shift(self, height: int, width: int) -> tuple[Tensor, ...]:
        """As whole images: a CPU does not vectorise a broadcast along three channels."""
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
