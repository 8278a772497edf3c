"""Weights to start from: a user's file, or torchvision's published ones."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import get_model_weights

from shardwise.errors import ShardwiseError
from shardwise.models.resnet.family import SizedResNet
from shardwise.options.resnet import WEIGHT_SUFFIXES

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
# The published DenseNets date from when a module's name could hold a dot.
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")


def load_given_weights(model: nn.Module, name: str, source: str) -> None:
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
