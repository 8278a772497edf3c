"""model.safetensors: a run's best weights, whole and under their plain names, with what is needed to use them."""

import json
import struct
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from shardwise.checkpoints import MODEL_FILE
from shardwise.checkpoints.formats import FORMAT, migrate
from shardwise.checkpoints.store import Checkpoint
from shardwise.checkpoints.tensors import TensorReader
from shardwise.checkpoints.weights import in_first_model
from shardwise.errors import ShardwiseError
from shardwise.utils.files import replacing
from shardwise.utils.fingerprint import fingerprint

_DESCRIPTION, _CHECKSUM = "shardwise", "shardwise_checksum"

Weights = dict[str, tuple[torch.dtype, Sequence[int], Iterable[Tensor]]]
"""By name: a tensor's type, its shape, and its elements in flat pieces, which can be read once."""


def export_model(checkpoint: Checkpoint, path: Path, description: dict[str, Any]) -> None:
    """Copy a checkpoint's first model piece by piece. safetensors' own writer would need it whole in memory."""
    # Widest elements first, which keeps every tensor aligned.
    weights = sorted(_weights_of(checkpoint).items(), key=lambda item: (-item[1][0].itemsize, item[0]))
    header: dict[str, Any] = {"__metadata__": _metadata(_weights_of(checkpoint), description)}
    offset = 0
    for name, (dtype, shape, _) in weights:
        end = offset + prod(shape) * dtype.itemsize
        header[name] = {"dtype": _dtype_code(dtype), "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, (_, _, pieces) in weights:
            file.writelines(map(_bytes, pieces))


def model_bytes(weights: Mapping[str, Tensor], description: dict[str, Any]) -> bytes:
    """Serialise a model that is in memory as a model file."""
    whole: Weights = {name: (tensor.dtype, tensor.shape, [tensor.reshape(-1)]) for name, tensor in weights.items()}
    return save(dict(weights), _metadata(whole, description))


def read_description(path: Path) -> dict[str, Any]:
    """Read what is stored beside the weights; nothing if the file is absent, unreadable or not Shardwise's."""
    try:
        return migrate(json.loads(_read_metadata(path).get(_DESCRIPTION, "{}")), path)
    except (FileNotFoundError, SafetensorError, ValueError):
        return {}


def find_model_damage(path: Path) -> str | None:
    """Say what is wrong with a model file, if anything. One without a checksum is only checked for its layout."""
    try:
        metadata = _read_metadata(path)
        if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(
            _weights_of(path), metadata.get(_DESCRIPTION, "")
        ):
            return "has changed since it was written"
    except FileNotFoundError:
        return "is missing"
    except SafetensorError as error:
        return f"is not a whole safetensors file ({error})"
    return None


def same_weights(path: Path, checkpoint: Checkpoint) -> bool:
    """Return whether a model file holds exactly a checkpoint's weights."""
    return _checksum(_weights_of(path)) == _checksum(_weights_of(checkpoint))


def load_model(run: Path | str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Load a run's best weights and their description: `recipe`, `config`, `step`, `epoch` and the recipe's exports."""
    path = Path(run).expanduser() / MODEL_FILE
    if damage := find_model_damage(path):
        raise ShardwiseError(f"{path} {damage}. The run's own command exports it again from a checkpoint.")
    return load_file(path), read_description(path)


def _weights_of(source: Checkpoint | Path) -> Weights:
    tensors = TensorReader.of_model_file(source) if isinstance(source, Path) else source.exported_tensors
    names = (key.removeprefix("model/") for key in tensors.index if key.startswith("model/"))
    keys = {name: f"model/{name}" for name in names}
    if isinstance(source, Checkpoint):
        keys |= {alias: keys[name] for alias, name in source.manifest["aliases"].items()}
        keys = {name: key for name, key in keys.items() if in_first_model(name)}
    shapes = {key: tensors.index[key]["shape"] for key in keys.values()}
    return {name: (tensors.dtype(k), shapes[k], tensors.runs(k, 0, prod(shapes[k]))) for name, k in keys.items()}


def _metadata(weights: Weights, description: dict[str, Any]) -> dict[str, str]:
    text = json.dumps(description | {"format": FORMAT})
    return {"format": "pt", _DESCRIPTION: text, _CHECKSUM: _checksum(weights, text)}


def _read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _checksum(weights: Weights, description: str = "") -> str:
    """Hash the contents and not the file, so that another tool may lay the same tensors out anew."""

    def parts() -> Iterator[Buffer | str]:
        yield description
        for name, (dtype, shape, pieces) in sorted(weights.items()):
            yield f"\n{name} {_dtype_code(dtype)} {list(shape)}\n"
            yield from map(_bytes, pieces)

    return fingerprint(parts())


def _bytes(flat: Tensor) -> Buffer:
    return flat.view(torch.uint8).numpy().data


def _dtype_code(dtype: torch.dtype) -> str:
    if dtype in (special := {torch.bool: "BOOL", torch.bfloat16: "BF16", torch.complex64: "C64"}):
        return special[dtype]
    return f"{'F' if dtype.is_floating_point else 'I' if dtype.is_signed else 'U'}{8 * dtype.itemsize}"
